# Zhang et al., ICML 2021: the plain net on MNIST. The other presets for that paper are based on this one.
dataset: mnist
model: linf_dist_base
model-kwargs: {depth: 5, diagonal: -10}
input-size: [1, 28, 28]
mean: [0.1307]
std: [0.3081]
eps: 0.3
crop-pad: 1
pad-mode: zeros
loss: hinge
train-eps: 0.45
hinge-mix: 0.75
relaxation: lp
p-start: 8
p-end: 1000
epochs: 400
relaxed-fraction: 50/400
exact-fraction: 50/400
lr-hold: 50/400
val-interval: 25  # each validation certifies the test set and writes the weights
batch-size: 512
opt-betas: [0.9, 0.99]
lr: 0.02
weight-decay: 0.005
