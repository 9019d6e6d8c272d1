"""What turns a fully connected layer into a convolution."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F


def patches_of(x: Tensor, kernel_size: Sequence[int], stride: int, padding: int) -> Tensor:
    """(B, C, H, W) → (B, H', W', C · kernel height · kernel width), padded with zeros."""
    height, width = kernel_size
    rows = (x.shape[2] + 2 * padding - height) // stride + 1
    return F.unfold(x, (height, width), padding=padding, stride=stride).mT.unflatten(1, (rows, -1))
