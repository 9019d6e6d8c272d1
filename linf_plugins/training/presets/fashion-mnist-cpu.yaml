# Fashion-MNIST at 0.1, for two cores. Give --data-dir.
model: linf_dist_mini
model-kwargs: {diagonal: -4}
input-size: [1, 28, 28]
mean: [0.286]
std: [0.352]
eps: 0.1
train-eps-factor: 2.25
crop-pad: 1
crop-prob: 0.5
relaxation: lp
p-end: 74.3
ce-end: 0.0269
relaxed-fraction: 0.075
exact-fraction: 0.1875
epochs: 96
val-interval: 1000  # only at the end
lr: 0.04
lr-hold: 0.5
opt-betas: [0.8, 0.95]
weight-decay: 0.02
