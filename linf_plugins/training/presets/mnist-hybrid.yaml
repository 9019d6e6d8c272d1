# Zhang et al., ICML 2021: the net with an MLP head on MNIST.
base: mnist
expect: 93.09 certified (Zhang et al., ICML 2021)
model: linf_dist_hybrid_base
model-kwargs: {depth: 4, head_width: 256, init_std: 1}
head-lr: 1
loss: interval
kappa: 0.5
train-eps: 0.35
eps-warmup: 50/400
