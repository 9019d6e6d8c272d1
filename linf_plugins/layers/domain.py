"""The values that an input can take, and the radius around it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import UsageError
from .pixels import check_pixels

UNIT_RANGE = (0.0, 1.0)


def per_feature(name: str, value: Any, inputs: Tensor) -> Tensor:
    """One number, or one for each feature, as a float64 tensor on the CPU that broadcasts over `inputs`."""
    try:
        tensor = torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()
    except (TypeError, ValueError):
        raise UsageError(f"{name} must be a number, or one for each feature, but is {value!r}") from None
    if tensor.numel() == 1:
        return tensor.reshape(())
    shape = inputs.shape[1:]
    if tensor.ndim != len(shape) or any(own not in (1, full) for own, full in zip(tensor.shape, shape, strict=True)):
        raise UsageError(
            f"{name} must be a number, or have the shape of one input, {tuple(shape)}, but has {tuple(tensor.shape)}"
        )
    return tensor


@dataclass(frozen=True)
class Domain:
    """The least and greatest value of each feature. They are float64, on the CPU, and may be infinite."""

    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, ends: Any, inputs: Tensor, tolerance: float = 0.0) -> "Domain":
        """From a pair of ends, or None for no limits. It raises unless `inputs` lie inside."""
        if ends is None:
            ends = (-torch.inf, torch.inf)
        if not hasattr(ends, "__len__") or len(ends) != 2:
            raise UsageError(f"domain must be the least and the greatest value, or None, but is {ends!r}")
        domain = cls(*(per_feature("each end of domain", end, inputs) for end in ends))
        if not (domain.low <= domain.high).all():
            raise UsageError(f"domain must be the least and then the greatest value, but is {ends!r}")
        domain._check(inputs, tolerance)
        return domain

    @property
    def is_unit(self) -> bool:
        return bool((self.low == 0).all() and (self.high == 1).all())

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

    def radius(self, eps: Any, inputs: Tensor) -> Tensor:
        """`eps`, checked, as `per_feature` gives it."""
        radius = per_feature("eps", eps, inputs)
        if self.is_unit and not ((radius >= 0) & (radius <= 1)).all():
            raise UsageError(f"eps is in [0, 1] pixel units, such as 8 / 255, but is {eps}")
        if not ((radius >= 0) & radius.isfinite()).all():
            raise UsageError(f"eps must be finite and not negative, but is {eps}")
        return radius

    def ball(self, inputs: Tensor, radius: Tensor) -> tuple[Tensor, Tensor]:
        """The corners of what an attack may reach, in the inputs' own arithmetic."""
        low, high, radius = (tensor.to(inputs) for tensor in (self.low, self.high, radius))
        return (inputs - radius).maximum(low), (inputs + radius).minimum(high)
