"""Linear and convolutional layers whose rounding error is known."""

import copy
import math

import torch
from timm.layers import to_2tuple
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.errors import UsageError
from ..utils.modules import has_float64
from ..utils.values import integer, number, parse_value
from .shapes import check_size, matrix_shape, patches_of
from .tracing import leaf, refuse_torchscript


class Dense(nn.Module):
    """A linear layer that can be certified. Use it in place of `nn.Linear`, whose rounding error is not specified.

    Its weights are scaled by 1/√in_features, so that it can share the distance layers' learning rate.
    Inference sums in float64 and rounds once. Autocast and TF32 do not affect float64, so the result stays within the
    error that the proofs allow for even when they are enabled.

    Args:
        in_features: The size of an input.
        out_features: The size of an output.
        init_std: The standard deviation of the initial weights, before they are scaled.

    Examples:
        >>> Dense(64, 10)(torch.randn(5, 64)).shape
        torch.Size([5, 10])
    """

    __prepare_scriptable__ = refuse_torchscript

    def __init__(self, in_features: int, out_features: int, init_std: float = 1.0) -> None:
        super().__init__()
        self.in_features, self.out_features = matrix_shape(in_features, out_features)
        std = parse_value("init_std", init_std, number())
        self.weight = nn.Parameter(std * torch.randn(self.out_features, self.in_features))
        self.bias = nn.Parameter(torch.zeros(self.out_features))

    def affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the matrix and the bias that the layer applies."""
        return self.weight.to(dtype) * self.in_features**-0.5, self.bias.to(dtype)

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.weight.shape[1]:
            raise UsageError(f"a Dense layer of {self.weight.shape[1]} inputs was given the shape {tuple(x.shape)}")
        if self.training:
            return F.linear(x, *self.affine(x.dtype))
        if not (x.is_cpu or x.is_cuda or has_float64(x.device)):
            return F.linear(x.cpu().double(), *copy.deepcopy(self).cpu().affine(torch.float64)).to(x.dtype).to(x.device)
        return F.linear(x.double(), *self.affine(torch.float64)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"


class DenseConv(Dense):
    """A convolution that can be certified, in place of `nn.Conv2d`. It applies `Dense` to each zero-padded patch.

    A row of weights is a flattened (C, H, W) filter. Inference multiplies patches by filters in float64, since a
    library's convolution may use an algorithm, such as Winograd's, whose rounding error is not specified.

    Args:
        in_channels: The channels of an input.
        out_channels: The number of filters.
        kernel_size: A patch's side, or its height and width.
        stride: The step between patches.
        padding: Zeros on each side.
        init_std: As for `Dense`.

    Examples:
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
        self.in_channels = check_size("in_channels", in_channels)
        self.kernel_size = tuple(check_size("kernel_size", side) for side in to_2tuple(kernel_size))
        self.stride = check_size("stride", stride)
        self.padding = parse_value("padding", padding, integer(0))
        super().__init__(self.in_channels * math.prod(self.kernel_size), out_channels, init_std)

    def filters(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias in the form that `F.conv2d` expects."""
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
