"""A linear layer whose rounding error is known."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..utils.errors import UsageError
from ..utils.values import number, parsed
from .borrowing import has_float64
from .sizes import matrix_shape
from .tracing import leaf, refuse_torchscript


class Dense(nn.Module):
    """The linear layer to use in place of `nn.Linear`, whose rounding a proof cannot know.

    Its weights are scaled by 1/√in_features, so that it can share the distance layers' learning rate.
    Inference sums in float64 and rounds once. Neither autocast nor TF32 touches float64, so whatever the user has
    switched on, the result stays within the error that the proofs allow for.

    Args:
        in_features: The size of an input.
        out_features: The size of an output.
        init_std: The spread of the first weights, before they are scaled.

    Example:
        >>> Dense(64, 10)(torch.randn(5, 64)).shape
        torch.Size([5, 10])
    """

    __prepare_scriptable__ = refuse_torchscript

    def __init__(self, in_features: int, out_features: int, init_std: float = 1.0) -> None:
        super().__init__()
        self.in_features, self.out_features = matrix_shape(in_features, out_features)
        spread = parsed("init_std", init_std, number())
        self.weight = nn.Parameter(spread * torch.randn(self.out_features, self.in_features))
        self.bias = nn.Parameter(torch.zeros(self.out_features))

    def affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The matrix and the bias that the layer applies."""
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
