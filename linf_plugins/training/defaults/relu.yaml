model-kwargs: {init_std: 0.1}
train-eps-factor: 1.1
eps-warmup: 0.4
kappa: 0.7
lr: 0.05
