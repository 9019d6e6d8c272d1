# MNIST at 0.3: a small net, for a median ensemble of runs with different seeds.
dataset: mnist
expect: 90.98 certified (ours)
model: linf_dist_mini
model-kwargs: {width: 384, diagonal: -10}
input-size: [1, 28, 28]
mean: [0.1307]
std: [0.3081]
eps: 0.3
train-eps: 0.45
crop-pad: 1
crop-prob: 0.5
loss: hinge
hinge-mix: 0.75
relaxation: lp
p-start: 8
p-end: 500
relaxed-fraction: 0.05
exact-fraction: 0.1
epochs: 80
val-interval: 1000  # only at the end
batch-size: 512
lr: 0.06
lr-hold: 0.4
opt-betas: [0.8, 0.95]
weight-decay: 0.01
