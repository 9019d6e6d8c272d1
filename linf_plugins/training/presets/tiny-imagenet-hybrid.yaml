# Zhang et al., ICML 2021: the net with an MLP head on Tiny-ImageNet, on 56 × 56 crops.
base: cifar10-hybrid
dataset: tiny-imagenet
expect: 16.31 certified (Zhang et al., ICML 2021)
input-size: [3, 56, 56]
crop-pct: 56/64
crop-pad: 0
mean: [0.4802, 0.4481, 0.3975]
std: [0.2276]
eps: 1/255
train-eps: 0.005
eps-warmup: 200/500
epochs: 500
relaxed-fraction: 100/500
exact-fraction: 50/500
lr-hold: 100/500
lr: 0.04
