# Every certifiable model. The papers' optimiser, and no augmentation.
eps: 0.1
attacks: [pgd]
epochs: 8
batch-size: 256
opt: adamw
opt-betas: [0.9, 0.99]
opt-eps: 1e-10
weight-decay: 0
warmup-fraction: 0
train-crop-mode: pad
hflip: 0
color-jitter: 0
smoothing: 0
