# Zhang et al., NeurIPS 2022: SortNet on CIFAR-10 at 8/255.
base: scaled-cifar10-e8
expect: 39.96 certified (SortNet authors' logs, mean of eight)
model: linf_sortnet_base
model-kwargs: {depth: 6, diagonal: 0, keep: 0.85}
ce-start: 0.2
ce-end: 0.002
epochs: 3000
relaxed-fraction: 200/3000
exact-fraction: 50/3000
lr: 0.02
scale-lr: 1
# The authors apply weight decay to the loss's scale and to any MLP head, but not to distance weights.
weight-decay: 0.02
scale-decay: 0.02
lp-decay: 0
