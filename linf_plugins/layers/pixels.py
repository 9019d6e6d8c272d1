"""The input and output stages of a network: a check of the pixel range, normalisation, and a subset of classes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..utils.errors import UsageError
from ..utils.values import ListOf, number, parse_value


def check_pixels(images: Tensor, tolerance: float = 0.0) -> None:
    """Raise unless `images` is a floating-point batch in [0, 1].

    Args:
        images: A batch, of shape (B, C, H, W).
        tolerance: How far a pixel may lie outside that range.

    Examples:
        >>> check_pixels(torch.rand(2, 3, 8, 8))
    """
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
            "pass unnormalised images and wrap a timm model in with_normalization(), or for integers give --pixel-max"
        )


def _per_channel(name: str, values: float | Sequence[float], channels: int) -> Tensor:
    numbers = parse_value(name, values, ListOf(number(-math.inf)))
    if len(numbers) not in (1, channels):
        raise UsageError(f"{name} must be one finite number, or one for each of {channels} channel(s), but is {values}")
    return torch.tensor(numbers, dtype=torch.float64, device="cpu").expand(channels)


class Normalize(nn.Module):
    """Compute (x − mean) / std. It multiplies by 1 / std, because division rounds differently on some devices.

    Args:
        mean: One number, or one for each channel.
        std: One positive number, or one for each channel.
        channels: The number of channels of an image, or of features of a tabular input.
        rows: Whether the inputs are tabular, with the shape (batch, features), rather than images.

    Examples:
        >>> Normalize(mean=[1, 10], std=[2, 5], channels=2, rows=True)(torch.tensor([[3.0, 0.0]]))
        tensor([[ 1., -2.]])
    """

    mean: Tensor
    scale: Tensor

    def __init__(
        self, mean: float | Sequence[float], std: float | Sequence[float], channels: int, rows: bool = False
    ) -> None:
        super().__init__()
        stds = _per_channel("std", std, channels)
        if not (stds > 0).all():
            raise UsageError(f"std must be positive, but is {std}")
        shape = (channels,) if rows else (channels, 1, 1)
        self.register_buffer("mean", torch.empty(shape).copy_(_per_channel("mean", mean, channels).reshape(shape)))
        self.register_buffer("scale", torch.empty(shape).copy_(1 / stds.reshape(shape)))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) * self.scale


class ClassSubset(nn.Module):
    """Keep the logits of some classes, in the given order.

    Args:
        classes: Their indices.

    Examples:
        >>> ClassSubset([2, 0])(torch.tensor([[10.0, 11.0, 12.0]]))
        tensor([[12., 10.]])
    """

    classes: Tensor

    def __init__(self, classes: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("classes", torch.tensor(classes))

    def forward(self, logits: Tensor) -> Tensor:
        return logits[:, self.classes]
