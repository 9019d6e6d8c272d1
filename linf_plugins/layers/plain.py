"""Inference-only copies of our layers, written in PyTorch's own operations so that they can be traced and exported."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.sparse import Terms, check_terms
from .dense import Dense, DenseConv
from .distance import Distance, DistanceConv, DistanceHead
from .mean_shift import VARIANCE_EPS, MeanShift, Standardize
from .sparse import SparseDistance, SparseDistanceHead

MAX_GROUP_TERMS = 4096
"""It limits the memory that a group needs for each input. Smaller groups were slower in onnxruntime."""
MIN_GROUP_FILL = 0.8


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(), requires_grad=False)


class PlainDistance(nn.Module):
    """A distance layer that computes a few neurons at a time, to avoid a batch × outputs × inputs tensor."""

    chunk_size = 16

    def __init__(self, layer: Distance) -> None:
        super().__init__()
        self.weight = _frozen(layer.weight)
        self.bias = _frozen(layer.bias) if isinstance(layer, DistanceHead) else None
        self.coefficients = _frozen(layer.weight.new_tensor(layer.coefficients)) if layer.keep < 1 else None
        self.ranks = len(layer.coefficients)
        self.patches = layer.patches if isinstance(layer, DistanceConv) else None
        self.out_features = layer.out_features

    def _reduce(self, differences: Tensor) -> Tensor:
        if self.coefficients is None:
            return differences.amax(-1)
        return (differences.topk(self.ranks)[0] * self.coefficients).sum(-1)

    def forward(self, x: Tensor) -> Tensor:
        rows = (self.patches(x) if self.patches else x).unsqueeze(-2)
        chunks = [slice(start, start + self.chunk_size) for start in range(0, self.out_features, self.chunk_size)]
        distances = torch.cat([self._reduce((rows - self.weight[chunk]).abs()) for chunk in chunks], -1)
        if self.patches:
            return distances.permute(0, 3, 1, 2)
        return distances if self.bias is None else -(distances + self.bias)


class TermGroup(NamedTuple):
    """Neurons with equally many terms, each of the form `cat([x, -x])[index] + offset`."""

    neurons: Tensor
    indices: Tensor
    """Shape (neurons, terms per neuron), like `offsets`."""
    offsets: Tensor


def group_terms(terms: Terms, inputs: int, min_fill: float = MIN_GROUP_FILL) -> list[TermGroup]:
    """Group the neurons of a sparse layer by size, so that each group is one gather, one sum and one maximum.

    A neuron repeats its last term to reach its group's size, of which it has at least the fraction `min_fill`. A neuron
    without terms gets an arbitrary one, so the caller must set its maximum to 0.
    """
    terms = Terms(*(tensor.detach().cpu() for tensor in terms))
    check_terms(terms, inputs)
    _, signs = terms.neurons_and_signs()
    indices = F.pad(terms.indices.long() + inputs * (signs < 0), (0, 1))
    offsets = F.pad(-signs * terms.weight, (0, 1))
    sizes = terms.counts.sum(1)
    starts = sizes.cumsum(0) - sizes
    sizes = sizes.clamp_min(1)
    remaining = sizes.argsort(descending=True, stable=True)
    groups = []
    while len(remaining):
        size = int(sizes[remaining[0]])
        candidates = remaining[: max(1, MAX_GROUP_TERMS // size)]
        neurons = candidates[sizes[candidates] >= min_fill * size]
        positions = starts[neurons, None] + torch.arange(size).minimum(sizes[neurons, None] - 1)
        groups.append(TermGroup(neurons, indices[positions], offsets[positions]))
        remaining = remaining[len(neurons) :]
    return groups


class _PlainGroup(nn.Module):
    indices: Tensor

    def __init__(self, group: TermGroup) -> None:
        super().__init__()
        self.shape = tuple(group.indices.shape)
        self.offsets = _frozen(group.offsets)
        self.register_buffer("indices", group.indices.flatten())

    def forward(self, signed: Tensor) -> Tensor:
        return (signed.index_select(1, self.indices).reshape(-1, *self.shape) + self.offsets).amax(2)


class PlainSparseDistance(nn.Module):
    """A sparse distance layer or head, computed one group of neurons at a time."""

    order: Tensor

    def __init__(self, layer: SparseDistance) -> None:
        super().__init__()
        groups = group_terms(layer.terms, layer.in_features)
        sign = -1.0 if isinstance(layer, SparseDistanceHead) else 1.0
        self.groups = nn.ModuleList(_PlainGroup(group) for group in groups)
        self.scale = _frozen(sign * layer.counts.any(1))
        self.bias = _frozen(sign * layer.bias)
        self.register_buffer("order", torch.cat([group.neurons for group in groups]).argsort())
        self.to(layer.bias.device)

    def forward(self, x: Tensor) -> Tensor:
        signed = torch.cat([x, -x], 1)
        maxima = torch.cat([group(signed) for group in self.groups], 1)
        return maxima.index_select(1, self.order).relu() * self.scale + self.bias


class PlainDense(nn.Module):
    """A dense or convolutional layer that sums in float64 and rounds once, as `Dense` does at inference."""

    def __init__(self, layer: Dense) -> None:
        super().__init__()
        weight, bias = layer.affine(torch.float64)
        self.weight = _frozen(weight)
        self.bias = _frozen(bias)
        self.patches = layer.patches if isinstance(layer, DenseConv) else None

    def forward(self, x: Tensor) -> Tensor:
        rows = self.patches(x) if self.patches else x
        sums = F.linear(rows.double(), self.weight, self.bias).float()
        return sums.permute(0, 3, 1, 2) if self.patches else sums


class PlainShift(nn.Module):
    """A `MeanShift` or `Standardize` layer with its running statistics."""

    def __init__(self, layer: MeanShift) -> None:
        super().__init__()
        self.mean = _frozen(layer.running_mean)
        self.scale = _frozen((layer.running_var + VARIANCE_EPS).rsqrt()) if isinstance(layer, Standardize) else None

    def forward(self, x: Tensor) -> Tensor:
        centred = x.transpose(1, -1) - self.mean  # With the channels last, this broadcasts over any shape.
        return (centred if self.scale is None else centred * self.scale).transpose(1, -1)


class PlainBranches(nn.Module):
    """Run each member on its own copy of the input, and combine their outputs."""

    def __init__(self, members: Iterable[nn.Module], combine: Callable[[list[Tensor]], Tensor]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.combine = combine

    def forward(self, x: Tensor) -> Tensor:
        return self.combine([member(x.clone()) for member in self.members])
