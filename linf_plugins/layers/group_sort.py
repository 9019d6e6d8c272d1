"""The layers of a GroupSort network, which are 1-Lipschitz in ℓ∞."""

import torch
from torch import Tensor, nn

from .dense import Dense


class UnitDense(Dense):
    """A linear layer whose rows have ℓ1 norm 1.

    Such a row preserves the size of a signal only if it is nearly sparse. Each weight is therefore the cube of its
    parameter, which keeps small weights small under Adam, and each row starts with two thirds of its norm at one input.

    Args:
        in_features: The size of an input.
        out_features: The size of an output.

    Examples:
        >>> UnitDense(64, 10)(torch.randn(5, 64)).shape
        torch.Size([5, 10])
    """

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        inputs = self.in_features
        rows = torch.arange(self.out_features)
        chosen = torch.randperm(max(inputs, self.out_features))[rows] % inputs
        rest = 1.6 * inputs  # the mean of |N(0, 1)|³ is 1.6
        with torch.no_grad():
            self.weight[rows, chosen] = (2 * rest) ** (1 / 3)

    def affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return nn.functional.normalize(self.weight.to(dtype) ** 3, p=1, dim=1), self.bias.to(dtype)


class GroupSort(nn.Module):
    """Pair each feature in the first half of the input with one in the second half, and sort each pair.

    Examples:
        >>> GroupSort()(torch.tensor([[1.0, 5.0, 3.0, 2.0]]))
        tensor([[3., 5., 1., 2.]])
    """

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, 1)
        return torch.cat([first.maximum(second), first.minimum(second)], 1)
