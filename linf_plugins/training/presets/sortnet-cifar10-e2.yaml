# Zhang et al., NeurIPS 2022: SortNet on CIFAR-10 at 2/255.
base: sortnet-cifar10-e8
expect: 56.65 certified (SortNet authors' logs)
model-kwargs: {keep: 0.75}
eps: 2/255
train-eps: 0.03137
ce-start: 1
ce-end: 0.01
