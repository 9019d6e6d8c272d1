# Zhang et al., ICLR 2022: the scaled loss on MNIST at 0.3.
base: mnist
expect: 93.20 certified (Zhang et al., ICLR 2022)
pad-mode: edge
loss: scaled
train-eps: 0.45
ce-start: 0.05
ce-end: 0.0002
epochs: 450
relaxed-fraction: 25/450
exact-fraction: 50/450
lr: 0.03
lr-hold: 0
weight-decay: 0
