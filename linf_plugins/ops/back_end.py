"""What a back end provides. `reference`, `cpu` and `cuda` are the modules that do.

`x` is (batch, inputs) and `weight` is (outputs, inputs). An entry is one of the (batch, outputs) distances. An argmax
is ±(i + 1) for input i, with the sign of x − w, or 0 where the distance is 0. Where a mask is False, x − w counts as 0.
"""

from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Route(IntEnum):
    """How a forward pass at a given p was computed, which decides how it is differentiated."""

    LARGEST = 0
    """p is as good as infinite, and only `argmax` matters."""
    OWN_PEAK = 1
    """Each entry's differences were divided by their largest."""
    SHARED_UNIT = 2
    """All differences were divided by one power of two."""
    REFERENCE = 3
    """The reference ran, so it also takes the backward pass."""


class Saved(NamedTuple):
    """What a forward pass keeps for its backward pass. Each tensor has a value for each entry."""

    route: Route
    divisor: Tensor
    """What the differences were divided by."""
    total: Tensor
    """The sum of (|x − w| / divisor)^p."""
    argmax: Tensor
    """int64: those of the largest terms, where the route has a use for them."""


class Wanted(NamedTuple):
    """Which gradients are asked for."""

    x: bool
    weight: bool


Gradients = tuple[Tensor | None, Tensor | None]
"""For `x` and for `weight`. One that is not wanted may be None."""


class BackEnd(Protocol):
    def largest(self, x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The ℓ∞ distances, bit for bit, and their int32 argmax."""

    def scatter(self, grad: Tensor, argmax: Tensor, inputs: int, wanted: Wanted) -> Gradients:
        """The gradients of `largest`."""

    def forward(self, x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
        """The distances at a finite p."""

    def backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
    ) -> Gradients:
        """The gradients of `forward`."""

    def bounds(self, lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """The least and greatest ℓ∞ distance over a box, bit for bit."""

    def ranked(self, high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """A weighted sum of the k largest of max(0, high − w, w − low), and their argmax, as (batch, k, outputs)."""

    def exponentials(self, x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Log-sum-exp's factors, [e^(tx − s), e^(−tx − s)], and each row's s."""

    def product(self, left: Tensor, right: Tensor) -> Tensor:
        """A matrix product in the type of `right`, which autocast does not reach."""

    def contract(self, factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
        """scale · (the left half of factors · products, less the right half)."""

    def smooth_entries(
        self, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, distance: Tensor
    ) -> None:
        """Set the log-sum-exp distance from the differences themselves, at the entries where `lost` is True."""

    def smooth_slopes(
        self, grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, into: Gradients
    ) -> None:
        """Add the gradients of those entries."""

    def decay_direction(self, weight: Tensor, p: float) -> Tensor:
        """(|w| / ‖w‖p)^(p − 2) · w for each row."""
