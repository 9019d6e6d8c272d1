# The default preset, for `linf train` with no preset and no model.
expect: 71.75 certified (ours)
model: linf_dist_tiny
model-kwargs: {depth: 2, width: 256}
epochs: 20
val-interval: 5
