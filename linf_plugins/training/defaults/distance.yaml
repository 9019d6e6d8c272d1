# Short runs of ℓ∞-dist nets. They want a shallower identity and a smaller margin than the papers' long runs.
train-eps-factor: 1.4
lr: 0.05
model-kwargs: {diagonal: -6}
