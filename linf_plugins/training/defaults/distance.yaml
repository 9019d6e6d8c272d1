# Short runs of ℓ∞-dist nets, tuned on held-out Fashion-MNIST images. They want a smoother start, a shallower
# identity, more decay and a smaller margin than the papers' long runs.
train-eps-factor: 1.7
lr: 0.05
lr-hold: 0.5
opt-betas: [0.7, 0.93]
weight-decay: 0.03
model-kwargs: {diagonal: -3}
p-start: 4
p-end: 100
ce-start: 0.5
ce-end: 0.01
exact-fraction: 0.2
lse:
  temperature-start: 2
  temperature-end: 20
  p-start: 2  # only the last layer's, which gains from a very smooth start
  exact-fraction: 0.25
