"""A convolution whose rounding error is known."""

import math

import torch
from timm.layers import to_2tuple
from torch import Tensor
from torch.nn import functional as F

from ..utils.errors import UsageError
from ..utils.values import parsed, whole
from .dense import Dense
from .patches import patches_of
from .sizes import size
from .tracing import leaf


class DenseConv(Dense):
    """The convolution to use in place of `nn.Conv2d`: a `Dense` layer over each zero-padded patch.

    A row of weights is a flattened (C, H, W) filter. Inference multiplies the patches by them in float64, since a
    library's convolution may take a route, such as Winograd's, whose rounding a proof cannot know.

    Args:
        in_channels: The channels of an input.
        out_channels: The number of filters.
        kernel_size: A patch's side, or its height and width.
        stride: The step between patches.
        padding: Zeros on each side.
        init_std: As for `Dense`.

    Example:
        >>> DenseConv(3, 16, 3, stride=2, padding=1)(torch.rand(2, 3, 8, 8)).shape
        torch.Size([2, 16, 4, 4])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: int = 1,
        padding: int = 0,
        init_std: float = 1.0,
    ) -> None:
        self.in_channels = size("in_channels", in_channels)
        self.kernel_size = tuple(size("kernel_size", side) for side in to_2tuple(kernel_size))
        self.stride, self.padding = size("stride", stride), parsed("padding", padding, whole(0))
        super().__init__(self.in_channels * math.prod(self.kernel_size), out_channels, init_std)

    def filters(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The weight and the bias, as `F.conv2d` takes them."""
        weight, bias = self.affine(dtype)
        return weight.unflatten(1, (self.in_channels, *self.kernel_size)), bias

    def patches(self, x: Tensor) -> Tensor:
        return patches_of(x, self.kernel_size, self.stride, self.padding)

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 4 or x.shape[1] != self.in_channels:
            raise UsageError(f"a DenseConv layer of {self.in_channels} channels was given the shape {tuple(x.shape)}")
        if self.training:
            return F.conv2d(x, *self.filters(x.dtype), self.stride, self.padding)
        return super().forward(self.patches(x)).movedim(-1, 1)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel_size={self.kernel_size}, stride={self.stride}, padding={self.padding}"
