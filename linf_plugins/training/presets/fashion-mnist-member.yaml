# Fashion-MNIST at 0.1: a small net, for a median ensemble of runs with different seeds.
base: fashion-mnist-long
expect: 77.55 certified (ours)
model-kwargs: {width: 384}
epochs: 80
