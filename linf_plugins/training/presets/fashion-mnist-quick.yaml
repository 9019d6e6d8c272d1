# All of Fashion-MNIST in a few minutes on two cores.
dataset: fashion-mnist
expect: 75.82 certified (ours)
model: linf_dist_tiny
input-size: [1, 28, 28]
mean: [0.286]
std: [0.352]
eps: 0.1
relaxation: lse
epochs: 12
val-interval: 4
lp: {epochs: 8}
