# Tiny-ImageNet at 1/255: a hybrid net for a CPU. Its first layer averages the image down to 16 × 16.
dataset: tiny-imagenet
expect: 11.62 certified (ours)
model: linf_dist_hybrid_tiny
model-kwargs: {width: 1024, head_width: 512, downsample: 4}
input-size: [3, 64, 64]
mean: [0.4802, 0.4481, 0.3975]
std: [0.2276]
eps: 1/255
train-eps-factor: 0.8
crop-pad: 3
hflip: 0.5
relaxation: lse
kappa: 1
head-lr: 1
weight-decay: 0.005
epochs: 100
val-interval: 1000  # only at the end
batch-size: 512
