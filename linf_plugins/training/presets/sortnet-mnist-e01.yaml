# Zhang et al., NeurIPS 2022: SortNet on MNIST at 0.1.
base: sortnet-mnist-e03
expect: 98.14 certified (SortNet authors' logs)
model-kwargs: {keep: 0.7}
eps: 0.1
train-eps: 0.3
ce-start: 0.1
ce-end: 0.001
