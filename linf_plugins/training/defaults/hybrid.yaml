# Large first weights would give intervals that saturate the tanh, and a short run has no time to shrink them.
model-kwargs: {init_std: 0.05}
train-eps-factor: 1.1
eps-warmup: 0.4
lr: 0.1
lr-hold: 0
opt-betas: [0.9, 0.99]
weight-decay: 0
