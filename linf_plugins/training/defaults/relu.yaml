train-eps-factor: 1.1
eps-warmup: 0.4
kappa: 0.8
lr: 0.03
