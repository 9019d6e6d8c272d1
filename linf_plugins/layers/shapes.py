"""Validate layer sizes, and extract the patches of a convolution."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from ..utils.errors import UsageError
from ..utils.values import integer, parse_value

MAX_WEIGHTS = 2**31
MAX_DEPTH = 1000


def check_size(name: str, value: Any, least: int = 1) -> int:
    return parse_value(name, value, integer(least, MAX_WEIGHTS))


def check_weights(count: int, cause: str) -> None:
    if count > MAX_WEIGHTS:
        raise UsageError(f"{cause} would need {count:,} weights, and the limit is {MAX_WEIGHTS:,}")


def matrix_shape(in_features: Any, out_features: Any) -> tuple[int, int]:
    inputs, outputs = check_size("in_features", in_features), check_size("out_features", out_features)
    check_weights(inputs * outputs, f"a layer of {inputs:,} inputs and a width of {outputs:,}")
    return inputs, outputs


def patches_of(x: Tensor, kernel_size: Sequence[int], stride: int, padding: int) -> Tensor:
    """(B, C, H, W) → (B, H', W', C · kernel height · kernel width), padded with zeros."""
    height, width = kernel_size
    rows = (x.shape[2] + 2 * padding - height) // stride + 1
    return F.unfold(x, (height, width), padding=padding, stride=stride).mT.unflatten(1, (rows, -1))
