"""What goes in front of a network and behind it: the pixel range, normalisation, and a choice of classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..errors import UsageError


def check_pixels(images: Tensor, tolerance: float = 0.0) -> None:
    """Raise unless `images` is a floating-point batch in [0, 1]."""
    if not images.is_floating_point():
        raise UsageError(f"images must be floating-point and lie in [0, 1], but are {images.dtype}; divide by 255")
    if images.ndim != 4:
        raise UsageError(f"images must have the shape (batch, channels, height, width), but have {tuple(images.shape)}")
    if not images.numel():
        return
    low, high = (float(end) for end in images.detach().aminmax())
    if not -tolerance <= low <= high <= 1 + tolerance:
        raise UsageError(
            f"images must lie in [0, 1], but range over [{low:.8g}, {high:.8g}]; "
            "pass unnormalised images and wrap a timm model in with_normalization()"
        )


def _per_channel(name: str, values: float | Sequence[float], channels: int) -> Tensor:
    tensor = torch.tensor(values, dtype=torch.float64, device="cpu").reshape(-1, 1, 1)
    if len(tensor) not in (1, channels) or not tensor.isfinite().all():
        raise UsageError(f"{name} must be one finite number, or one for each of {channels} channel(s), but is {values}")
    return tensor.expand(channels, 1, 1)


class Normalize(nn.Module):
    """(x − mean) / std, as a product: back ends agree on a product to the last bit, but not on a quotient."""

    mean: Tensor
    scale: Tensor

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float], channels: int) -> None:
        super().__init__()
        spread = _per_channel("std", std, channels)
        if not (spread > 0).all():
            raise UsageError(f"std must be positive, but is {std}")
        self.register_buffer("mean", torch.empty(channels, 1, 1).copy_(_per_channel("mean", mean, channels)))
        self.register_buffer("scale", torch.empty(channels, 1, 1).copy_(1 / spread))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.scale


class ClassSubset(nn.Module):
    """Keep the logits of some classes, in the given order."""

    classes: Tensor

    def __init__(self, classes: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("classes", torch.tensor(classes))

    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, self.classes]
