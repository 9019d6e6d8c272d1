"""Layers of ℓ∞-dist neurons, and of SortNet's."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import UsageError
from ..ops import lp_distance, lse_distance, sorted_distance

_SORTED_TERMS = 10
_ROWS_FOR_EACH_MASK = 32


class Distance(nn.Module):
    """The distance from the input to each row of weights. It is 1-Lipschitz in ℓ∞ at p = ∞.

    Where there are outputs enough, row i starts with `diagonal` at input i. That term dominates the rest,
    so the layer starts as a shifted identity and a deep stack passes gradients. `diagonal=0` turns that off.

    With `keep` below 1 it is a SortNet layer. Training keeps each input with that probability. Inference takes
    what that gives on average: a weighted mean of the largest |x − w|.
    """

    def __init__(self, in_features: int, out_features: int, diagonal: float = -10.0, keep: float = 1.0) -> None:
        super().__init__()
        if not 0 < keep <= 1:
            raise UsageError(f"keep is the chance that an input is kept, above 0 and at most 1, but is {keep}")
        self.in_features, self.out_features, self.diagonal, self.keep = in_features, out_features, diagonal, keep
        self.weight = nn.Parameter(torch.empty(out_features, in_features))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.weight.normal_()
        sources = self._identity_inputs()
        if self.diagonal and len(sources) <= self.out_features:
            rows = torch.arange(self.out_features)
            self.weight[rows, sources[rows % len(sources)]] = self.diagonal

    def _identity_inputs(self) -> Tensor:
        return torch.arange(self.in_features)

    @property
    def coefficients(self) -> list[float]:
        """The weight of the largest term, of the second largest, and so on. They add up to 1."""
        terms = 1 if self.keep == 1 else min(_SORTED_TERMS, self.in_features)
        shares = [(1 - self.keep) ** rank for rank in range(terms)]
        return [share / sum(shares) for share in shares]

    def distances(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        """A temperature selects the log-sum-exp relaxation, whatever `p` is."""
        mask = None
        if self.keep < 1 and self.training:
            groups = (x.shape[0] + _ROWS_FOR_EACH_MASK - 1) // _ROWS_FOR_EACH_MASK
            draws = torch.rand(groups, *x.shape[1:], device=x.device)
            mask = (draws < self.keep).repeat_interleave(_ROWS_FOR_EACH_MASK, 0)[: x.shape[0]]
        elif self.keep < 1 and temperature is None and p == math.inf:
            return sorted_distance(x, self.weight, self.coefficients)
        if temperature is None:
            return lp_distance(x, self.weight, p, mask=mask)
        return lse_distance(x, self.weight, temperature, mask=mask)

    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        return self.distances(x, p, temperature)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}" + f", keep={self.keep}" * (self.keep < 1)


class DistanceHead(Distance):
    """Logits: the nearest class wins."""

    def __init__(self, in_features: int, out_features: int, keep: float = 1.0) -> None:
        super().__init__(in_features, out_features, diagonal=0, keep=keep)
        self.bias = nn.Parameter(torch.zeros(out_features))

    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        """Always ℓp: the layer is tiny, and trains worse under log-sum-exp."""
        return -(self.distances(x, p) + self.bias)


class DistanceConv(Distance):
    """The distance from each zero-padded patch to each filter. A row of weights is a flattened (C, H, W) filter.

    The identity initialisation goes to the centre of the patch.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: tuple[int, int],
        stride: int = 1,
        padding: int = 0,
        diagonal: float = -10.0,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        super().__init__(in_channels * math.prod(kernel_size), out_channels, diagonal)

    def _identity_inputs(self) -> Tensor:
        height, width = self.kernel_size
        return torch.arange(height // 2 * width + width // 2, self.in_features, height * width)

    def patches(self, x: Tensor) -> Tensor:
        """(B, C, H, W) → (B, H', W', in_features)."""
        rows = (x.shape[2] + 2 * self.padding - self.kernel_size[0]) // self.stride + 1
        return F.unfold(x, self.kernel_size, padding=self.padding, stride=self.stride).mT.unflatten(1, (rows, -1))

    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        return self.distances(self.patches(x), p, temperature).movedim(-1, 1)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
