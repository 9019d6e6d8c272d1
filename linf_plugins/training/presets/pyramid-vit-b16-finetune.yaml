# Fine-tuning on ImageNet-1K at 384 × 384. Add --model local-dir:RUN to start from a pyramid-vit-b16-21k run.
# The adversary is the paper's. Settings that differ from pyramid-vit-b16 are this project's choice, and were never run to the end.
base: pyramid-vit-b16
pretrained: true
img-size: 384
crop-pct: 1
epochs: 8
batch-size: 32
grad-accum-steps: 2
opt: momentum
lr: 0.01
weight-decay: 0
warmup-fraction: 0.025
aa: null
color-jitter: 0
mixup: 0
adversarial-weight: 1
