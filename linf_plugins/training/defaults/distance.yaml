# Short runs of ℓ∞-dist nets, tuned on held-out Fashion-MNIST images. They want a smoother start, a shallower
# identity and a smaller margin than the papers' long runs.
train-eps-factor: 1.7
lr: 0.07
model-kwargs: {diagonal: -3}
p-start: 4
p-end: 100
ce-start: 1
ce-end: 0.02
exact-fraction: 0.2
lse:
  lr: 0.06
  train-eps-factor: 1.8
  temperature-start: 2
  temperature-end: 30
  p-start: 2  # only the last layer's, which gains from a very smooth start
  p-end: 50
  exact-fraction: 0.1
