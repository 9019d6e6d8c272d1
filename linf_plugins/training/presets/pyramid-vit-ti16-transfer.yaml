# A pretrained ViT-Ti/16, fine-tuned on 2,000 of CIFAR-10's training images. The baseline is --adversary none.
expect: 80.38 clean (ours)
dataset: cifar10
model: vit_tiny_patch16_224.augreg_in21k_ft_in1k
pretrained: true
img-size: 64
train-subset: 2000
epochs: 8
val-interval: 1000  # only at the end
batch-size: 50
validation-batch-size: 250
lr: 1e-3
layer-decay: 0.75
opt-kwargs: {fused: true}
warmup-fraction: 0.1
train-crop-mode: pad
crop-pad: 4
color-jitter: 0
aa: rand-m6-n2-inc1
adversary: pyramid
adversarial-weight: 0.3
attack-fraction: 0.5
# The blocks are the whole image, one patch, and one pixel of the image before it was enlarged.
pyramid-scales: [64, 16, 2]
pyramid-multipliers: [12, 4, 16]
pyramid-eps: 1/255
attack-steps: 1
