# ResNet-50, with separate BatchNorm statistics for the adversarial branch.
# The adversary is the paper's. Settings that differ from pyramid-vit-b16 are this project's choice, and were never run to the end.
base: pyramid-vit-b16
model: resnet50
drop-path: null
epochs: 90
grad-accum-steps: 1
opt: sgd
lr: 0.4
weight-decay: 1e-4
warmup-fraction: 5/90
clip-grad: null
aa: null
color-jitter: 0
mixup: 0
smoothing: 0.1
