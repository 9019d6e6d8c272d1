"""Validate layer sizes, and extract the patches of a convolution."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional as F

from ..utils.errors import UsageError
from ..utils.values import integer, parse_value

MAX_WEIGHTS = 2**31
MAX_DEPTH = 1000


def check_size(name: str, value: object, least: int = 1) -> int:
    """Return `value` as an integer, or raise if it is not a valid size."""
    return parse_value(name, value, integer(least, MAX_WEIGHTS))


def check_weights(count: int, cause: str) -> None:
    """Refuse a mistyped size before it exhausts the memory."""
    if count > MAX_WEIGHTS:
        raise UsageError(f"{cause} would need {count:,} weights, and the limit is {MAX_WEIGHTS:,}")


def matrix_shape(in_features: int, out_features: int) -> tuple[int, int]:
    """Validate and return the numbers of inputs and outputs of a layer."""
    inputs = check_size("in_features", in_features)
    outputs = check_size("out_features", out_features)
    check_weights(inputs * outputs, f"a layer of {inputs:,} inputs and a width of {outputs:,}")
    return inputs, outputs


def patches_of(x: Tensor, kernel_size: Sequence[int], stride: int, padding: int) -> Tensor:
    """Return the zero-padded patches of a (B, C, H, W) tensor, as (B, H', W', C · kernel height · kernel width)."""
    height, width = kernel_size
    rows = (x.shape[2] + 2 * padding - height) // stride + 1
    if isinstance(x, Tensor) and not x.is_cpu and len(x) > 1:  # torch.fx passes a proxy, which has no device
        # On a GPU, F.unfold launches one kernel per image, so treat the batch as the channels of a single image.
        columns = F.unfold(x.flatten(0, 1)[None], (height, width), padding=padding, stride=stride)
        columns = columns[0].unflatten(0, (len(x), -1))
    else:
        columns = F.unfold(x, (height, width), padding=padding, stride=stride)
    return columns.mT.unflatten(1, (rows, -1))
