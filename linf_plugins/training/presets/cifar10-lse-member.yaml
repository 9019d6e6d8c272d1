# CIFAR-10 at 8/255: a member of a median ensemble, trained under log-sum-exp.
base: cifar10-long
expect: 34.82 certified (ours)
model-kwargs: {width: 1024, diagonal: 4}
fading-gain: 1
temperature-end: 14
epochs: 300
opt-eps: 1e-18
