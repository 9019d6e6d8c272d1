# Fashion-MNIST at 0.1: one member of linf_ensemble_mini. Run it with --seed 0 to 3, and join the
# four runs with linf ensemble.
dataset: fashion-mnist
expect: 77.33 certified (ours)
model: linf_dist_mini
model-kwargs: {width: 512, diagonal: -3}
input-size: [1, 28, 28]
mean: [0.286]
std: [0.352]
eps: 0.1
train-eps-factor: 1.8
crop-pad: 1
crop-prob: 0.5
relaxation: lp
p-start: 4
p-end: 150
ce-start: 0.3
ce-end: 0.003
exact-fraction: 0.12
epochs: 100
val-interval: 1000  # only at the end
batch-size: 256
lr: 0.03
lr-hold: 0.5
opt-betas: [0.7, 0.93]
weight-decay: 0.02
# Tuned at a width of 256, for up to 65 epochs.
lse: {p-start: 2, p-end: 100, exact-fraction: 0.15, batch-size: 512, lr: 0.08, weight-decay: 0.015}
