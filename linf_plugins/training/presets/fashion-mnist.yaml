# Zhang et al., ICML 2021: the plain net on Fashion-MNIST.
base: mnist
dataset: fashion-mnist
model-kwargs: {depth: 5}
input-size: [1, 28, 28]
mean: [0.286]
std: [0.352]
eps: 0.1
crop-pad: 1
pad-mode: zeros
train-eps: 0.225
hinge-mix: 1
