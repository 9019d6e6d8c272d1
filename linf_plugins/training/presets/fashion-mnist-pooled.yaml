# Fashion-MNIST at 0.1: a member of a median ensemble, whose first layer also reads pooled copies of the image.
base: fashion-mnist-member
expect: 77.37 certified (ours)
model-kwargs: {width: 256, stem: pooled}
train-eps-factor: 1.5
crop-prob: 0.25
epochs: 40
