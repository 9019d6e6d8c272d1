# Zhang et al., ICLR 2022: the scaled loss on CIFAR-10 at 16/255.
base: scaled-cifar10-e8
expect: 29.04 certified (Zhang et al., ICLR 2022)
eps: 16/255
train-eps: 0.15685
ce-start: 0.1
ce-end: 0.0002
