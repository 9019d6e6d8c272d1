# MNIST at 0.3: a member of a median ensemble, trained on smoothly warped images.
base: mnist-member
expect: 91.90 certified (ours)
model-kwargs: {width: 512}
train-eps: 0.37
crop-pad: 0
crop-prob: 1
warp: 0.9
epochs: 140
