# Zhang et al., ICML 2021: the net with an MLP head on CIFAR-10.
base: cifar10
expect: 35.42 certified (Zhang et al., ICML 2021)
model: linf_dist_hybrid_base
model-kwargs: {depth: 5, head_width: 512, init_std: 1}
head-lr: 1
loss: interval
kappa: 1
train-eps: 0.03451
eps-warmup: 100/800
