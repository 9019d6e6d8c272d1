"""A linear layer whose rounding error is known."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class Dense(nn.Module):
    """A linear layer whose weights are scaled by 1/√fan_in so that it can share the distance layers' learning rate.

    Inference sums in float64 and rounds once. Neither autocast nor TF32 touches float64, so whatever the user has
    switched on, the result stays within the error that the proofs allow for.
    """

    def __init__(self, in_features: int, out_features: int, init_std: float = 1.0) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = nn.Parameter(init_std * torch.randn(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features))

    def affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The matrix and the bias that the layer applies."""
        return self.weight.to(dtype) * self.in_features**-0.5, self.bias.to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        if self.training:
            return F.linear(x, *self.affine(x.dtype))
        return F.linear(x.double(), *self.affine(torch.float64)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}"
