# A ViT that overfits 1,000 of CIFAR-10's training images, which is where the pyramid helps.
dataset: cifar10
expect: 42.91 clean (ours)
model: vit_tiny_patch16_224
model-kwargs: {patch_size: 8, embed_dim: 96, depth: 3, num_heads: 3, mlp_ratio: 2}
img-size: 32
drop-path: 0.1
train-subset: 1000
epochs: 200
val-interval: 200
batch-size: 100
validation-batch-size: 500
lr: 2e-3
weight-decay: 0.05
clip-grad: 1
train-crop-mode: pad
crop-pad: 3
color-jitter: 0
adversary: pyramid
pyramid-scales: [8, 4, 1]
pyramid-multipliers: [20, 10, 1]
# One attack step as large as the authors' five steps combined, at a quarter of their strength.
pyramid-eps: 2.5/255
pixel-eps: 4/255
attack-alpha: 2.5/255
attack-steps: 1
attack-fraction: 1
attack-strength: 0.25
attack-warmup: 0.3
