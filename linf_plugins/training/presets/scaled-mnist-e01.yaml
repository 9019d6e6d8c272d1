# Zhang et al., ICLR 2022: the scaled loss on MNIST at 0.1.
base: scaled-mnist-e03
expect: 97.95 certified (Zhang et al., ICLR 2022)
eps: 0.1
train-eps: 0.3
