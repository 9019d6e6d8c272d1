# Zhang et al., ICML 2021: the plain net on CIFAR-10.
base: mnist
dataset: cifar10
expect: 33.30 certified (arXiv 2110.06850)
model-kwargs: {depth: 6}
input-size: [3, 32, 32]
mean: [0.4914, 0.4822, 0.4465]
std: [0.2009]
eps: 8/255
crop-pad: 4
pad-mode: zeros
hflip: 0.5
train-eps: 0.1568
hinge-mix: 0.75
epochs: 800
relaxed-fraction: 100/800
exact-fraction: 50/800
lr-hold: 100/800
