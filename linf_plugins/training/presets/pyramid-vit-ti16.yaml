# ViT-Ti/16 with light augmentation.
# The adversary is the paper's. Settings that differ from pyramid-vit-b16 are this project's choice, and were never run to the end.
base: pyramid-vit-b16
model: vit_tiny_patch16_224
batch-size: 512
grad-accum-steps: 1
aa: rand-m5-n2-p1
mixup: 0
