"""Layers of ℓ∞-dist neurons."""

import math

import torch
from torch import Tensor, nn

from ..ops import lp_distance, lse_distance


class Distance(nn.Module):
    """The distance from the input to each row of weights. It is 1-Lipschitz in ℓ∞ at p = ∞.

    Where there are outputs enough, row i starts with `diagonal` at input i. That term dominates the rest,
    so the layer starts as a shifted identity and a deep stack passes gradients. `diagonal=0` turns that off.
    """

    def __init__(self, in_features: int, out_features: int, diagonal: float = -10.0) -> None:
        super().__init__()
        self.in_features, self.out_features, self.diagonal = in_features, out_features, diagonal
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.normal_()
        if self.diagonal and self.in_features <= self.out_features:
            rows = torch.arange(self.out_features)
            self.weight[rows, rows % self.in_features] = self.diagonal

    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        """A temperature selects the log-sum-exp relaxation, whatever `p` is."""
        return lp_distance(x, self.weight, p) if temperature is None else lse_distance(x, self.weight, temperature)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class DistanceHead(Distance):
    """Logits: the nearest class wins."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features, diagonal=0)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        """Always ℓp: the layer is tiny, and trains worse under log-sum-exp."""
        return -(lp_distance(x, self.weight, p) + self.bias)
