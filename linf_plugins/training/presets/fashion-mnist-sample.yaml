# The default run: `linf train` with no preset, no model and no data.
expect: 72.90 certified (ours)
model: linf_dist_tiny
model-kwargs: {depth: 2, width: 256, stem: pooled}
epochs: 8
batch-size: 128
val-interval: 4
