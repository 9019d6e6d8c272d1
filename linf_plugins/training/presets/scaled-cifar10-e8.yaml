# Zhang et al., ICLR 2022: the scaled loss on CIFAR-10 at 8/255.
base: cifar10
expect: 40.06 certified (Zhang et al., ICLR 2022)
crop-pad: 3
pad-mode: edge
loss: scaled
train-eps: 0.09411
ce-start: 0.1
ce-end: 0.0005
epochs: 1300
relaxed-fraction: 100/1300
exact-fraction: 50/1300
lr: 0.03
lr-hold: 0
weight-decay: 0
