"""The interface that the `reference`, `cpu` and `cuda` modules implement.

These conventions hold in every backend:

- `x` has shape (batch, inputs), and `weight` has shape (outputs, inputs).
- An *entry* is one of the (batch, outputs) distances. Its *terms* are the values |x − w|, one for each input.
- An `argmax` is an int32 index that also stores a sign. It is ±(i + 1) for input i, with the sign of x − w, or 0 if
  the distance is 0.
- Where a `mask` is False, x − w counts as 0.
"""

import math
from enum import IntEnum
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

MAX_LOG_FACTOR = 36.0
"""The logarithm of the largest log-sum-exp factor. Products of two such factors can be summed in float32."""
MIN_LOG_FACTOR = -87.0
"""A log-sum-exp factor with a smaller logarithm is set to 0, because it would be denormal."""
LOG2E = math.log2(math.e)


class Route(IntEnum):
    """How an ℓp forward pass was computed, which determines how it is differentiated."""

    INFINITY = 0
    """p was treated as infinite, so the backward pass needs only `argmax`."""
    PEAK_SCALED = 1
    """The terms of each entry were divided by that entry's largest term, its *peak*."""
    UNIFORM_SCALED = 2
    """All terms were divided by the same power of two."""
    REFERENCE = 3
    """The reference implementation ran, so it also runs the backward pass."""


class Saved(NamedTuple):
    """The state that an ℓp forward pass saves for its backward pass. Each tensor has one value per entry."""

    route: Route
    divisor: Tensor
    """The value that the terms were divided by."""
    total: Tensor
    """The sum of (|x − w| / divisor)^p."""


class NeedsGrad(NamedTuple):
    """Which operands need a gradient."""

    x: bool
    weight: bool


Gradients = tuple[Tensor | None, Tensor | None]
"""The gradients of `x` and `weight`. A gradient that is not needed may be None."""


class Backend(Protocol):
    """The functions that the operators are built from."""

    NAME: str
    REPAIRS_ON_DEVICE: bool
    """Whether the `lse_repair_*` functions find the underflowed entries without synchronising with the host."""

    def linf_forward(self, x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the bit-exact ℓ∞ distances and their argmax."""

    def linf_backward(self, grad: Tensor, argmax: Tensor, inputs: int, needs: NeedsGrad) -> Gradients:
        """Return the gradients of `linf_forward`."""

    def linf_bounds(self, lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the bit-exact minimum and maximum of the ℓ∞ distance over a box."""

    def lp_forward(self, x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
        """Return the ℓp distances for a finite p, and the state for `lp_backward`."""

    def lp_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, needs: NeedsGrad
    ) -> Gradients:
        """Return the gradients of `lp_forward`."""

    def decay_direction(self, weight: Tensor, p: float) -> Tensor:
        """Return (|w| / ‖w‖p)^(p − 2) · w for each row w."""

    def sorted_forward(self, high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Return a weighted sum of the k largest max(0, high − w, w − low), and their (batch, k, outputs) argmax."""

    def lse_factors(self, x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the log-sum-exp factors [e^(tx − s), e^(−tx − s)], and the shift s of each row."""

    def matmul(self, left: Tensor, right: Tensor) -> Tensor:
        """Return the matrix product in the dtype of `right`, ignoring autocast."""

    def lse_contract(self, factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
        """Multiply `factors` by `products` elementwise, and return scale · (left half − right half)."""

    def lse_repair_forward(
        self, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, distance: Tensor
    ) -> None:
        """Recompute `distance` in place, directly from x − w, at the entries where `underflowed` is True."""

    def lse_repair_backward(
        self, grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor,
        gradients: Gradients,
    ) -> None:  # fmt: skip
        """Add the gradients of the underflowed entries to `gradients` in place."""
