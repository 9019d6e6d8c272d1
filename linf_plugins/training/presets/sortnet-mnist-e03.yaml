# Zhang et al., NeurIPS 2022: SortNet on MNIST at 0.3.
base: scaled-mnist-e03
expect: 93.39 certified (SortNet authors' logs)
model: linf_sortnet_base
model-kwargs: {depth: 5, diagonal: -10, keep: 0.75}
ce-start: 0.02
ce-end: 0.0002
epochs: 1500
relaxed-fraction: 100/1500
exact-fraction: 50/1500
lr: 0.02
scale-lr: 1
# The authors apply weight decay to the loss's scale and to any MLP head, but not to distance weights.
weight-decay: 0.02
scale-decay: 0.02
lp-decay: 0
