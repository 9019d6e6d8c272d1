"""Layers of ℓ∞-dist neurons, ‖x − w‖∞ (Zhang, Cai, Lu, He and Wang, ICML 2021), and of SortNet's."""

import math

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn

from ..ops import lp_distance, lse_distance, sorted_distance
from ..utils.values import number, parse_value
from .shapes import matrix_shape, patches_of
from .tracing import leaf, refuse_torchscript

_SORTED_TERMS = 10
_INPUTS_PER_MASK = 32


def _random_mask(x: Tensor, keep: float) -> Tensor:
    groups = (x.shape[0] + _INPUTS_PER_MASK - 1) // _INPUTS_PER_MASK
    draws = torch.rand(groups, *x.shape[1:], device=x.device)
    return (draws < keep).repeat_interleave(_INPUTS_PER_MASK, 0)[: x.shape[0]]


class Distance(nn.Module):
    """Compute the ℓ∞ distance from the input to each row of weights. It is 1-Lipschitz, and needs no activation.

    `layer(x)` is exact. For training, `layer(x, p=8)` computes the ℓp distance, and `layer(x, temperature=2)`
    the log-sum-exp relaxation.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons.
        diagonal: If there are at least as many outputs as inputs, row i is initialised with this value at input i.
            That term dominates, so the layer starts as a shifted identity, and gradients reach every layer of a deep
            network. 0 turns this off.
        keep: Below 1, the layer is SortNet's; see `SortedDistance`.

    Examples:
        >>> Distance(30, 64)(torch.randn(5, 30)).shape
        torch.Size([5, 64])
    """

    relaxable = True
    __prepare_scriptable__ = refuse_torchscript

    def __init__(self, in_features: int, out_features: int, diagonal: float = -10.0, keep: float = 1.0) -> None:
        super().__init__()
        self.in_features, self.out_features = matrix_shape(in_features, out_features)
        self.diagonal = parse_value("diagonal", diagonal, number(-math.inf))
        self.keep = parse_value("keep", keep, number(1e-6, 1, ", the chance that an input is kept"))
        self.weight = nn.Parameter(torch.empty(self.out_features, self.in_features))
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
        """SortNet's weights for the largest term, the second largest, and so on. They sum to 1."""
        weights = [(1 - self.keep) ** rank for rank in range(min(_SORTED_TERMS, self.in_features))]
        return [weight / sum(weights) for weight in weights]

    def distances(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        """Return the distances along the last axis. A temperature selects log-sum-exp, and `p` is then ignored."""
        if self.keep < 1 and not self.training and temperature is None and p == math.inf:
            return sorted_distance(x, self.weight, self.coefficients)
        mask = _random_mask(x, self.keep) if self.keep < 1 and self.training else None
        if temperature is None:
            return lp_distance(x, self.weight, p, mask=mask)
        return lse_distance(x, self.weight, temperature, mask=mask)

    @leaf
    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        return self.distances(x, p, temperature)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}" + (f", keep={self.keep}" if self.keep < 1 else "")


class SortedDistance(Distance):
    """SortNet's layer (Zhang, Jiang, He and Wang, NeurIPS 2022). It is a `Distance` with `keep` below 1.

    Training keeps each input with probability `keep`. Inference computes the expected value of that, as a weighted
    mean of the ten largest |x − w|.

    Args:
        in_features: The size of an input.
        out_features: The number of neurons.
        diagonal: As for `Distance`.
        keep: The paper's q, above 0 and at most 1.

    Examples:
        >>> SortedDistance(30, 64, keep=0.85).eval()(torch.randn(5, 30)).shape
        torch.Size([5, 64])
    """

    def __init__(self, in_features: int, out_features: int, diagonal: float = -10.0, keep: float = 0.85) -> None:
        super().__init__(in_features, out_features, diagonal, keep)


class DistanceHead(Distance):
    """A classifier head whose logits are −(distance + bias), so that the nearest class wins.

    Args:
        in_features: The size of an input.
        out_features: The number of classes.
        keep: As for `Distance`.

    Examples:
        >>> DistanceHead(64, 10)(torch.randn(5, 64)).shape
        torch.Size([5, 10])
    """

    def __init__(self, in_features: int, out_features: int, keep: float = 1.0) -> None:
        super().__init__(in_features, out_features, diagonal=0, keep=keep)
        self.bias = nn.Parameter(torch.zeros(self.out_features))

    @leaf
    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        # The temperature is ignored, because this small layer trains better under ℓp than under log-sum-exp.
        return -(self.distances(x, p) + self.bias)


class SortedDistanceHead(DistanceHead):
    """SortNet's last layer: a `DistanceHead` over the distances of a `SortedDistance`.

    Args:
        in_features: The size of an input.
        out_features: The number of classes.
        keep: As for `SortedDistance`.

    Examples:
        >>> SortedDistanceHead(64, 10).eval()(torch.randn(5, 64)).shape
        torch.Size([5, 10])
    """

    def __init__(self, in_features: int, out_features: int, keep: float = 0.85) -> None:
        super().__init__(in_features, out_features, keep)


class DistanceConv(Distance):
    """Compute the ℓ∞ distance from each zero-padded patch to each filter.

    A row of weights is a flattened (C, H, W) filter.

    Args:
        in_channels: The channels of an input.
        out_channels: The number of filters.
        kernel_size: A patch's side, or its height and width.
        stride: The step between patches.
        padding: Zeros on each side.
        diagonal: As for `Distance`. The value is placed at the centre of the patch.

    Examples:
        >>> DistanceConv(3, 16, 3, padding=1)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 16, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int = 1,
        padding: int = 0,
        diagonal: float = -10.0,
    ) -> None:
        self.kernel_size = to_2tuple(kernel_size)
        self.stride = stride
        self.padding = padding
        super().__init__(in_channels * math.prod(self.kernel_size), out_channels, diagonal)

    def _identity_inputs(self) -> Tensor:
        height, width = self.kernel_size
        return torch.arange(height // 2 * width + width // 2, self.in_features, height * width)

    def patches(self, x: Tensor) -> Tensor:
        return patches_of(x, self.kernel_size, self.stride, self.padding)

    @leaf
    def forward(self, x: Tensor, p: float | Tensor = math.inf, temperature: float | Tensor | None = None) -> Tensor:
        return self.distances(self.patches(x), p, temperature).movedim(-1, 1)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
