# MNIST at 0.3, for two cores. Give --data-dir.
model: linf_dist_mini
model-kwargs: {diagonal: -6}
input-size: [1, 28, 28]
mean: [0.1307]
std: [0.3081]
eps: 0.3
train-eps: 0.43
crop-pad: 1
loss: hinge
hinge-mix: 0.75
relaxation: lp
p-start: 5
p-end: 106.4
relaxed-fraction: 0.0776
exact-fraction: 0.2
epochs: 85
val-interval: 1000  # only at the end
lr: 0.035
lr-hold: 0.42
opt-betas: [0.8, 0.95]
weight-decay: 0.01
