# Zhang et al., ICML 2021: the net with an MLP head on Fashion-MNIST.
base: fashion-mnist
expect: 79.23 certified (Zhang et al., ICML 2021)
model: linf_dist_hybrid_base
model-kwargs: {depth: 4, head_width: 512, init_std: 1}
head-lr: 1
loss: interval
kappa: 0.5
train-eps: 0.11
eps-warmup: 50/400
