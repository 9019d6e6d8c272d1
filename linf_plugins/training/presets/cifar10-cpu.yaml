# CIFAR-10 at 8/255, for two cores. Give --data-dir.
model: linf_dist_tiny
model-kwargs: {depth: 5, width: 1280, diagonal: -4}
input-size: [3, 32, 32]
eps: 8/255
train-eps-factor: 3
crop-pad: 2
hflip: 0.5
relaxation: lse
epochs: 170
val-interval: 1000  # only at the end
batch-size: 512
lr: 0.03
lr-hold: 0.4
opt-betas: [0.8, 0.95]
weight-decay: 0.03
temperature-end: 24
ce-start: 0.3
ce-end: 0.003
exact-fraction: 0.15
