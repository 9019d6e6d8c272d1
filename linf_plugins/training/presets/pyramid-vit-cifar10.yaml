# A ViT small enough for a CPU. As in the paper, the blocks are two patches, one patch and one pixel wide.
dataset: cifar10
model: vit_tiny_patch16_224
model-kwargs: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2, mlp_ratio: 2, proj_drop_rate: 0.1, pos_drop_rate: 0.1}
img-size: 32
drop-path: 0.1
epochs: 30
batch-size: 256
lr: 3e-3
weight-decay: 0.05
clip-grad: 1
train-crop-mode: pad
crop-pad: 2
color-jitter: 0
adversary: pyramid
pyramid-scales: [16, 8, 1]
pyramid-multipliers: [20, 10, 1]
pyramid-eps: 3/255
pixel-eps: 2/255
attack-alpha: 0.5/255
attack-steps: 5
attack-fraction: 1
