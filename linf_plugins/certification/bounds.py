"""The two kinds of bound, `Interval` and `Drift`, and the float32 rounding errors that they account for."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layers.domain import Domain

UNIT = 2.0**-24
"""One float32 rounding changes a value by at most this share of it..."""
TINY = 2.0**-125
"""...plus this, which covers denormals even where they are flushed to zero."""
SAFE_SIZE = 2.0**100
"""Nothing is proved where a value could be larger. Below it, even a sum of 2^27 values cannot overflow."""


def round_up(value: Tensor) -> Tensor:
    """The least float32 that is not below `value`."""
    nearest = value.float()
    return nearest.where(nearest >= value, nearest.nextafter(nearest.new_tensor(torch.inf)))


def round_down(value: Tensor) -> Tensor:
    return -round_up(-value)


def weighted_mean_roundings(terms: int) -> int:
    """The most float32 roundings that one term of a weighted sum meets: its weight's, its product's and the sums'.

    With no negative terms, that many `UNIT`s of the result bound its error, in any order, fused or not.
    """
    return terms + 1


def sum_error(terms: int) -> float:
    """Twice the relative error of a float64 dot product in any order: once for the layer, once for its bound."""
    return 4 * (terms + 4) * 2.0**-53


def largest_in_row(value: Tensor) -> Tensor:
    """The largest absolute value that each input of the batch has, in float64."""
    return value.flatten(1).abs().amax(1).double()


class Interval(NamedTuple):
    """Every tensor whose elements lie between those of two others.

    Args:
        lower: The least values, with the batch first.
        upper: The greatest.

    Example:
        >>> def doubled(layer, box):
        ...     return Interval(2 * box.lower, 2 * box.upper)
    """

    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, images: Tensor, eps: float | Tensor, domain: Domain | None = None) -> "Interval":
        """Every float32 input within `eps`, and in the domain, which by default is [0, 1].

        `eps` is one number, one for each image, or a tensor with as many axes as `images` that broadcasts over it.
        The box is rounded outward, and `eps` is first widened by one float32 step, so it also holds the images
        that an attack builds, or accepts, with float32 arithmetic.
        """
        radius = round_up(torch.as_tensor(eps, dtype=torch.float64, device=images.device))
        radius = radius.nextafter(2 * radius).double()
        if radius.ndim < images.ndim:
            radius = radius.reshape(-1, *[1] * (images.ndim - 1))
        lower, upper = round_down(images.double() - radius), round_up(images.double() + radius)
        if domain is None:
            return cls(lower.clamp_(0, 1), upper.clamp_(0, 1))
        return cls(lower.maximum(round_down(domain.low).to(lower)), upper.minimum(round_up(domain.high).to(upper)))

    def centre_and_radius(self) -> tuple[Tensor, Tensor]:
        """In float64, for the layers that sum."""
        lower, upper = self.lower.double(), self.upper.double()
        return (upper + lower) / 2, (upper - lower) / 2

    def magnitude(self) -> Tensor:
        """The largest absolute value of each element."""
        return self.lower.abs().maximum(self.upper.abs())


class Drift(NamedTuple):
    """A layer's output. If the network's input moves by r, none of it moves by more than slope · r + offset.

    Args:
        value: The output at the input itself, as the layer computes it.
        slope: The product of the Lipschitz constants so far.
        offset: What rounding adds, for each input of the batch.
        reach: The r up to which nothing so far can overflow, for each input. Beyond it the bound does not hold.

    Example:
        >>> def halved(layer, drift):
        ...     return drift.rounded(layer(drift.value), gain=0.5)
    """

    value: Tensor
    slope: float
    offset: Tensor
    reach: Tensor

    @classmethod
    def at(cls, inputs: Tensor) -> "Drift":
        zeros = inputs.new_zeros(len(inputs), dtype=torch.float64)
        return cls(inputs, 1.0, zeros, zeros + torch.inf).exact(inputs)

    def exact(self, value: Tensor) -> "Drift":
        """After an operation that is 1-Lipschitz in ℓ∞ and does not round, such as a maximum."""
        return self._holding(value, largest_in_row(value))

    def _holding(self, value: Tensor, size: Tensor) -> "Drift":
        room = (SAFE_SIZE - size - self.offset) / self.slope
        return self._replace(value=value, reach=self.reach.minimum(room))

    def rounded(self, value: Tensor, gain: float = 1.0, times: int = 1) -> "Drift":
        """After an operation that is `gain`-Lipschitz in ℓ∞, and whose result is rounded so many times.

        Let the operand move by d, so that the true result moves by at most gain · d. With u = times · UNIT, the
        computed result is off by at most u · size here, and by u · (size + gain · d) at the moved input, each plus
        times · TINY. So it moves by at most

            gain · d · (1 + u) + 2 · (u · size + times · TINY).

        That `size` is the true result's. We know the computed one, which may be smaller by a factor of 1 − u, and
        (1 + u)^times exceeds its first-order term. A factor of 1 + 4u on everything covers both while u is below 1/4.
        """
        share, size = times * UNIT, largest_in_row(value)
        error = 2 * (share * size + times * TINY)
        growth = 1 + 4 * share
        moved = self._replace(slope=self.slope * gain * growth, offset=(self.offset * gain + error) * growth)
        return moved._holding(value, size)
