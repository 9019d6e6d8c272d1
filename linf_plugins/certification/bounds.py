"""The two kinds of bound, `Interval` and `Drift`, and the float32 rounding errors that they account for."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layers.domain import Domain

UNIT = 2.0**-24
"""The unit roundoff of float32: the largest relative error of one rounding."""
TINY = 2.0**-125
"""The largest absolute error of rounding a subnormal number, even where those are flushed to zero."""
SAFE_SIZE = 2.0**100
"""Nothing is proved where a value could be larger. Below it, even a sum of 2^27 values cannot overflow."""


def round_up(value: Tensor) -> Tensor:
    """Return the smallest float32 that is not below `value`."""
    nearest = value.float()
    return nearest.where(nearest >= value, nearest.nextafter(nearest.new_tensor(torch.inf)))


def round_down(value: Tensor) -> Tensor:
    """Return the largest float32 that is not above `value`."""
    return -round_up(-value)


def weighted_mean_roundings(terms: int) -> int:
    """Return how often one term of a weighted sum can be rounded: in its weight, its product and each addition.

    If no term is negative, the relative error is at most that many times `UNIT`, in any order, with or without fusion.
    """
    return terms + 1


def sum_error(terms: int) -> float:
    """Bound the relative error of two float64 dot products in any order: one in the layer, and one in its bound."""
    return 4 * (terms + 4) * 2.0**-53


def largest_in_row(value: Tensor) -> Tensor:
    """Return the largest absolute value of each input in the batch, in float64."""
    return value.flatten(1).abs().amax(1).double()


class Interval(NamedTuple):
    """A box: the set of tensors whose elements lie between a lower and an upper bound.

    Args:
        lower: The lower bounds, with the batch first.
        upper: The upper bounds.

    Examples:
        >>> def doubled(layer, box):
        ...     return Interval(2 * box.lower, 2 * box.upper)
    """

    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, images: Tensor, eps: float | Tensor, domain: Domain | None = None) -> "Interval":
        """Return the box of float32 inputs that lie within `eps` and in the domain, which by default is [0, 1].

        `eps` is one number, one for each image, or a tensor with as many axes as `images` that broadcasts over it.
        The box is rounded outward, and `eps` is first widened by one float32 step, so it also contains the images
        that an attack builds, or accepts, with float32 arithmetic.
        """
        radius = round_up(torch.as_tensor(eps, dtype=torch.float64, device=images.device))
        radius = radius.nextafter(2 * radius).double()
        if radius.ndim < images.ndim:
            radius = radius.reshape(-1, *[1] * (images.ndim - 1))
        lower = round_down(images.double() - radius)
        upper = round_up(images.double() + radius)
        if domain is None:
            return cls(lower.clamp_(0, 1), upper.clamp_(0, 1))
        return cls(lower.maximum(round_down(domain.low).to(lower)), upper.minimum(round_up(domain.high).to(upper)))

    def centre_and_radius(self) -> tuple[Tensor, Tensor]:
        """Return the centre and the half-width of the box, in float64."""
        lower = self.lower.double()
        upper = self.upper.double()
        return (upper + lower) / 2, (upper - lower) / 2

    def magnitude(self) -> Tensor:
        """Return the largest absolute value that each element can have."""
        return self.lower.abs().maximum(self.upper.abs())

    def clone(self) -> "Interval":
        """Return a copy, for a layer that may work in place."""
        return Interval(self.lower.clone(), self.upper.clone())


class Drift(NamedTuple):
    """A layer's output, with a Lipschitz bound that includes rounding errors.

    If the network's input moves by r in ℓ∞, no element of the output moves by more than `slope * r + offset`.

    Args:
        value: The output at the input itself, as the layer computes it.
        slope: The product of the Lipschitz constants so far.
        offset: The accumulated rounding error, for each input of the batch.
        reach: The r up to which nothing so far can overflow, for each input. Beyond it the bound does not hold.

    Examples:
        >>> def halved(layer, drift):
        ...     return drift.rounded(layer(drift.value), gain=0.5)
    """

    value: Tensor
    slope: float
    offset: Tensor
    reach: Tensor

    @classmethod
    def at(cls, inputs: Tensor) -> "Drift":
        """Return the drift of the network's input itself."""
        zeros = inputs.new_zeros(len(inputs), dtype=torch.float64)
        return cls(inputs, 1.0, zeros, zeros + torch.inf).exact(inputs)

    def exact(self, value: Tensor) -> "Drift":
        """Return the drift after an operation that is 1-Lipschitz in ℓ∞ and does not round, such as a maximum."""
        return self._with_value(value, largest_in_row(value))

    def _with_value(self, value: Tensor, size: Tensor) -> "Drift":
        reach = (SAFE_SIZE - size - self.offset) / self.slope
        return self._replace(value=value, reach=self.reach.minimum(reach))

    def rounded(self, value: Tensor, gain: float = 1.0, times: int = 1) -> "Drift":
        """Return the drift after an operation that is `gain`-Lipschitz in ℓ∞ and rounds its result `times` times.

        Let the operand move by d, so that the true result moves by at most gain · d. With u = times · UNIT, the
        computed result is off by at most u · size here, and by u · (size + gain · d) at the moved input, each plus
        times · TINY. So it moves by at most

            gain · d · (1 + u) + 2 · (u · size + times · TINY).

        Here `size` is the magnitude of the true result. Only the computed one is known, which may be smaller by a
        factor of 1 − u, and repeated roundings add higher-order terms. A factor of 1 + 4u covers both while u < 1/4.
        """
        relative_error = times * UNIT
        size = largest_in_row(value)
        error = 2 * (relative_error * size + times * TINY)
        growth = 1 + 4 * relative_error
        moved = self._replace(slope=self.slope * gain * growth, offset=(self.offset * gain + error) * growth)
        return moved._with_value(value, size)
