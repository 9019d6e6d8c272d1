train-eps-factor: 1.4
lr: 0.1
