"""Pooling whose float32 result is the same on every device and in an exported model."""

import torch
import torch.nn.functional as F
from timm.layers import to_2tuple
from torch import Tensor, nn

from ..utils.values import one_of, parse_value
from .branches import mean_in_order
from .shapes import check_size


class Pool(nn.Module):
    """Take the maximum, minimum or mean of each window of an image, without padding. It is 1-Lipschitz in ℓ∞.

    In eval mode it sums in a fixed order, unlike `torch.nn.AvgPool2d`, so a certificate also holds for the exported
    model.

    Args:
        mode: `"max"`, `"min"` or `"mean"`.
        kernel_size: The side of a window, or its height and width.
        stride: The step between windows.

    Examples:
        >>> Pool("min", 2, stride=2)(torch.tensor([[[[4.0, 3.0], [1.0, 2.0]]]]))
        tensor([[[[1.]]]])
    """

    def __init__(self, mode: str, kernel_size: int | tuple[int, int], stride: int) -> None:
        super().__init__()
        self.mode = parse_value("mode", mode, one_of("max", "min", "mean"))
        self.kernel_size = tuple(check_size("kernel_size", side) for side in to_2tuple(kernel_size))
        self.stride = check_size("stride", stride)

    def output_size(self, img_size: tuple[int, ...]) -> tuple[int, ...]:
        """Return the height and width of the output for an input of the given height and width."""
        sides = zip(img_size, self.kernel_size, strict=True)
        return tuple((side - window) // self.stride + 1 for side, window in sides)

    def forward(self, x: Tensor) -> Tensor:
        if self.training and self.mode == "mean":
            return F.avg_pool2d(x, self.kernel_size, self.stride)  # faster, and training does not depend on rounding
        # There is one slice for each position in the window. Its end counts back from the edge of the image.
        rows, columns = (
            [slice(start, start + 1 - window or None, self.stride) for start in range(window)]
            for window in self.kernel_size
        )
        values = [x[:, :, row, column] for row in rows for column in columns]
        if self.mode == "mean":
            return mean_in_order(values)
        # Unlike `F.max_pool2d`, `amax` and `amin` give a gradient to all tied pixels, so an attack moves them all.
        windows = torch.stack(values)
        return windows.amax(0) if self.mode == "max" else windows.amin(0)

    def extra_repr(self) -> str:
        return f"{self.mode!r}, kernel_size={self.kernel_size}, stride={self.stride}"
