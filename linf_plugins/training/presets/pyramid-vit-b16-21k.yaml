# Pre-training on ImageNet-21K.
# The adversary is the paper's. Settings that differ from pyramid-vit-b16 are this project's choice, and were never run to the end.
base: pyramid-vit-b16
dataset: imagenet-21k
epochs: 90
warmup-fraction: 0.035
aa: rand-m10-n2-p1
head-init-bias: -10  # about −log of the number of classes
mixup: 0.2
holdout: 0.005  # the dataset has no validation images
