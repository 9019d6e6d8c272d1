# Herrmann et al., CVPR 2022: ViT-B/16 on ImageNet-1K. Never run to the end by this project.
# The paper's batch is 4096: keep processes × batch-size × grad-accum-steps at that. These numbers suit 8 GPUs.
dataset: imagenet
expect: 81.71 clean (Herrmann et al., CVPR 2022)
model: vit_base_patch16_224
model-kwargs: {proj_drop_rate: 0.1, pos_drop_rate: 0.1}
drop-path: 0.1
epochs: 300
batch-size: 128
grad-accum-steps: 4
opt: adamw
lr: 1e-3
weight-decay: 0.1
warmup-fraction: 10000/93600  # 10,000 updates out of 300 epochs × 312 updates
clip-grad: 1
aa: rand-m15-n2-mmax30-p1  # timm would apply each operation only half of the time
mixup: 0.5
smoothing: 0
bce-loss: true
bce-sum: true
head-init-bias: -6.9
crop-pct: 0.875
amp: true
amp-dtype: bfloat16
adversary: pyramid
pyramid-scales: [32, 16, 1]
pyramid-multipliers: [20, 10, 1]
# The authors' images lie in [−1, 1], so their 6/255, 4/255 and 1/255 are half that in pixel units.
pyramid-eps: 3/255
pixel-eps: 2/255
attack-alpha: 0.5/255
attack-steps: 5
