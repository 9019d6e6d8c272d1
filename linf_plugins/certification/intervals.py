"""A box of values."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layers.domain import Domain
from .rounding import round_down, round_up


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
