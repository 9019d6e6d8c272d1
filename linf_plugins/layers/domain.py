"""The range of values that an input can have, and the validation of radii within it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..utils.errors import UsageError
from .pixels import check_pixels

UNIT_RANGE = (0.0, 1.0)

PerFeature = float | Tensor | ArrayLike
"""One number, or an array in the shape of one input."""
DomainLike = Sequence[PerFeature] | Tensor | None
"""The lowest and the highest value of an input, or None for no limits."""


def per_feature(name: str, value: PerFeature, inputs: Tensor) -> Tensor:
    """Convert one number, or one for each feature, to a float64 CPU tensor that broadcasts over `inputs`."""
    try:
        tensor = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a number, or one for each feature, but is {value!r}") from None
    if tensor.numel() == 1:
        return tensor.reshape(())
    shape = inputs.shape[1:]
    if tensor.ndim != len(shape) or any(size not in (1, full) for size, full in zip(tensor.shape, shape, strict=True)):
        raise UsageError(
            f"{name} must be a number, or have the shape of one input, {tuple(shape)}, but has {tuple(tensor.shape)}"
        )
    return tensor


@dataclass(frozen=True)
class Domain:
    """The lowest and highest value of each feature, as float64 CPU tensors. They may be infinite."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, limits: DomainLike, inputs: Tensor, tolerance: float = 0.0) -> "Domain":
        """Build the domain from its limits, and raise unless `inputs` lie inside it."""
        if limits is None:
            limits = (-torch.inf, torch.inf)
        if not hasattr(limits, "__len__") or len(limits) != 2:
            raise UsageError(f"domain must be the lowest and the highest value, or None, but is {limits!r}")
        domain = cls(*(per_feature("each end of domain", limit, inputs) for limit in limits))
        if not (domain.low <= domain.high).all():
            raise UsageError(f"domain must be the lowest and then the highest value, but is {limits!r}")
        domain._check(inputs, tolerance)
        return domain

    @property
    def is_unit(self) -> bool:
        """Whether the domain is [0, 1] for every feature."""
        return bool((self.low == 0).all() and (self.high == 1).all())

    @property
    def width(self) -> float:
        """The largest range of any feature."""
        return float((self.high - self.low).max())

    def _check(self, inputs: Tensor, tolerance: float) -> None:
        if self.is_unit and inputs.ndim == 4:
            check_pixels(inputs, tolerance)
            return
        if inputs.ndim < 2 or not inputs.is_floating_point():
            raise UsageError(
                f"inputs must be floating-point, with the shape (batch, features) or (batch, channels, ...), "
                f"but are {inputs.dtype} {tuple(inputs.shape)}"
            )
        if not inputs.isfinite().all():
            raise UsageError("inputs must be finite, but some are NaN or infinite")
        if ((inputs < self.low.to(inputs) - tolerance) | (inputs > self.high.to(inputs) + tolerance)).any():
            raise UsageError(
                f"inputs must lie in the domain [{self.low.min():g}, {self.high.max():g}], but range over "
                f"[{inputs.min():.8g}, {inputs.max():.8g}]; give their limits as domain=, or domain=None"
            )

    def radius(self, eps: PerFeature, inputs: Tensor) -> Tensor:
        """Validate `eps`, and return it as a float64 CPU tensor that broadcasts over `inputs`."""
        radius = per_feature("eps", eps, inputs)
        if self.is_unit and not ((radius >= 0) & (radius <= 1)).all():
            raise UsageError(f"eps is in [0, 1] pixel units, such as 8 / 255, but is {eps!r}")
        if not ((radius >= 0) & radius.isfinite()).all():
            raise UsageError(f"eps must be finite and not negative, but is {eps!r}")
        return radius

    def ball(self, inputs: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and highest values that an attack may reach, computed in the dtype of `inputs`."""
        radius = radius.to(inputs)
        return (inputs - radius).maximum(self.low.to(inputs)), (inputs + radius).minimum(self.high.to(inputs))
