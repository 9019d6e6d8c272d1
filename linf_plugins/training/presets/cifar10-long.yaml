# CIFAR-10 at 8/255: the best settings found for two hours on two cores.
dataset: cifar10
expect: 34.90 certified (ours)
model: linf_dist_little
model-kwargs: {diagonal: -4}
input-size: [3, 32, 32]
eps: 8/255
train-eps-factor: 3
crop-pad: 2
hflip: 0.5
relaxation: lse
temperature-start: 1.5
temperature-end: 18
p-end: 50
ce-start: 0.5
ce-end: 0.01
exact-fraction: 0.15
epochs: 170
val-interval: 1000  # only at the end
batch-size: 512
lr: 0.03
lr-hold: 0.4
opt-betas: [0.8, 0.95]
weight-decay: 0.03
lp: {p-start: 4, p-end: 150}
