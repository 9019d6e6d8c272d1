train-eps-factor: 1.1
eps-warmup: 0.2
