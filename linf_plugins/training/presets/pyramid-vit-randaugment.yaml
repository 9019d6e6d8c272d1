# A ViT that overfits 1,000 of CIFAR-10's training images in spite of RandAugment. The baseline is --adversary none.
expect: 52.62 clean (ours)
dataset: cifar10
model: vit_tiny_patch16_224
model-kwargs: {patch_size: 8, embed_dim: 64, depth: 3, num_heads: 2, mlp_ratio: 2}
img-size: 32
train-subset: 1000
epochs: 200
val-interval: 1000  # only at the end
batch-size: 100
validation-batch-size: 500
opt: muon  # AdamW does not fit the training images in the same number of steps
lr: 6e-3
weight-decay: 0.5
clip-grad: 1
train-crop-mode: pad
crop-pad: 3
color-jitter: 0
aa: rand-m6-n2-inc1
adversary: pyramid
# These are also the defaults for small images. The blocks are the whole image, one patch and one pixel.
pyramid-scales: [32, 8, 1]
pyramid-multipliers: [4, 1.6, 1.6]
pyramid-eps: 3/255
attack-steps: 1
attack-fraction: 0.5
