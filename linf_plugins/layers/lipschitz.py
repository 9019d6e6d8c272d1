"""The layers of a GroupSort network, which are 1-Lipschitz in ℓ∞."""

import torch
from torch import Tensor, nn

from .dense import Dense


class UnitDense(Dense):
    """A linear layer whose rows have ℓ1 norm 1.

    Such a row passes a signal only if it is nearly sparse. So a weight is the cube of its parameter, which lets
    small ones stay small under Adam's even steps, and each row starts with two thirds of its norm at one input.
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        with torch.no_grad():
            rows = torch.arange(out_features)
            self.weight[rows, torch.randperm(max(in_features, out_features))[rows] % in_features] = (
                3.2 * in_features
            ) ** (1 / 3)

    def affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return nn.functional.normalize(self.weight.to(dtype) ** 3, p=1, dim=1), self.bias.to(dtype)


class GroupSort(nn.Module):
    """Sort each pair of features, i and i + half."""

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return torch.cat([first.maximum(second), first.minimum(second)], 1)
