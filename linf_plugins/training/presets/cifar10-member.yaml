# CIFAR-10 at 8/255 with the ℓp relaxation, which outperforms log-sum-exp in a long run.
# It trains a member of a median ensemble.
base: cifar10-long
expect: 36.22 certified (ours)
model-kwargs: {width: 640, diagonal: 4}
relaxation: lp
p-start: 8
p-end: 300
ce-start: 0.2
ce-end: 0.002
exact-fraction: 0.08
epochs: 200
opt-eps: 1e-18
weight-decay: 0.01
