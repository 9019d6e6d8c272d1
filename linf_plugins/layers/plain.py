"""Each of our layers at inference, in torch's own operations. They exist to be traced."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .dense import Dense, DenseConv
from .distance import Distance, DistanceConv, DistanceHead
from .mean_shift import MeanShift, Standardize


def _kept(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().clone(), requires_grad=False)


class PlainDistance(nn.Module):
    """All differences at once would take batch × outputs × inputs numbers, so the neurons take turns."""

    neurons_at_once = 16

    def __init__(self, layer: Distance) -> None:
        super().__init__()
        self.weight = _kept(layer.weight)
        self.bias = _kept(layer.bias) if isinstance(layer, DistanceHead) else None
        self.shares = _kept(layer.weight.new_tensor(layer.coefficients)) if layer.keep < 1 else None
        self.terms = 0 if self.shares is None else len(self.shares)
        self.patches = layer.patches if isinstance(layer, DistanceConv) else None
        self.neurons = layer.out_features

    def _reduced(self, terms: Tensor) -> Tensor:
        return terms.amax(-1) if self.shares is None else (terms.topk(self.terms)[0] * self.shares).sum(-1)

    def forward(self, x: Tensor) -> Tensor:
        rows = (self.patches(x) if self.patches else x).unsqueeze(-2)
        turns = [slice(n, n + self.neurons_at_once) for n in range(0, self.neurons, self.neurons_at_once)]
        distances = torch.cat([self._reduced((rows - self.weight[turn]).abs()) for turn in turns], -1)
        if self.patches:
            return distances.permute(0, 3, 1, 2)
        return distances if self.bias is None else -(distances + self.bias)


class PlainDense(nn.Module):
    def __init__(self, layer: Dense) -> None:
        super().__init__()
        self.weight, self.bias = map(_kept, layer.affine(torch.float64))
        self.patches = layer.patches if isinstance(layer, DenseConv) else None

    def forward(self, x: Tensor) -> Tensor:
        rows = self.patches(x) if self.patches else x
        sums = F.linear(rows.double(), self.weight, self.bias).float()
        return sums.permute(0, 3, 1, 2) if self.patches else sums


class PlainShift(nn.Module):
    def __init__(self, layer: MeanShift) -> None:
        super().__init__()
        self.mean = _kept(layer.running_mean)
        self.scale = _kept((layer.running_var + 1e-5).rsqrt()) if isinstance(layer, Standardize) else None

    def forward(self, x: Tensor) -> Tensor:
        centred = x.transpose(1, -1) - self.mean  # with the channels last, one line serves every shape
        return (centred if self.scale is None else centred * self.scale).transpose(1, -1)


class PlainBranches(nn.Module):
    def __init__(self, members: Iterable[nn.Module], combine: Callable[[list[Tensor]], Tensor]) -> None:
        super().__init__()
        self.members, self.combine = nn.ModuleList(members), combine

    def forward(self, x: Tensor) -> Tensor:
        return self.combine([member(x.clone()) for member in self.members])
