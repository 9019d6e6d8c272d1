# Zhang et al., ICLR 2022: the scaled loss on CIFAR-10 at 2/255.
base: scaled-cifar10-e8
expect: 54.12 certified (Zhang et al., ICLR 2022)
eps: 2/255
train-eps: 0.03922
ce-start: 0.05
ce-end: 0.002
