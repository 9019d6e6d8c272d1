# MNIST at 0.3: the best settings found for two hours on two cores.
dataset: mnist
expect: 91.62 certified (ours)
model: linf_dist_mini
model-kwargs: {diagonal: -10}
input-size: [1, 28, 28]
mean: [0.1307]
std: [0.3081]
eps: 0.3
train-eps: 0.45
crop-pad: 1
crop-prob: 0.5
loss: scaled
ce-start: 0.1
ce-end: 0.001
relaxation: lp
p-start: 8
p-end: 500
relaxed-fraction: 0.05
exact-fraction: 0.1
epochs: 170
val-interval: 1000  # only at the end
batch-size: 512
lr: 0.04
lr-hold: 0.4
opt-betas: [0.8, 0.95]
weight-decay: 0.01
# Tuned at a width of 256, for up to 55 epochs.
lse:
  model-kwargs: {diagonal: 4}
  fading-gain: 2
  temperature-start: 2
  temperature-end: 12
  p-start: 2
  p-end: 300
  lr: 0.08
  weight-decay: 0.015
  opt-eps: 1e-18
