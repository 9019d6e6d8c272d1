"""The fixed, 1-Lipschitz layers that turn an image into the input of a fully connected net."""

import math

from torch import nn

from ..layers import Concat, Pool, Sequential
from ..layers.shapes import check_size
from ..utils.errors import UsageError
from ..utils.values import one_of, parse_value

POOLED_COPIES: list[tuple[str, int | tuple[int, int]]] = [
    ("max", (3, 1)),
    ("min", (3, 1)),
    ("max", (1, 3)),
    ("min", (1, 3)),
    ("max", 3),
    ("min", 3),
    ("mean", 2),
    ("mean", 3),
]
"""The mode and window of each copy in the `pooled` stem. All have stride 2."""


def _pooled_size(pool: Pool, img_size: tuple[int, ...]) -> tuple[int, ...]:
    output_size = pool.output_size(img_size)
    if min(output_size) < 1:
        raise UsageError(f"the stem pools windows of {pool.kernel_size}, which do not fit in an image of {img_size}")
    return output_size


def create_stem(input_shape: tuple[int, ...], stem: str, downsample: int, flatten: bool) -> tuple[nn.Module, int]:
    """Return the stem and the number of values that it outputs for one input. See `ChainNet` for the arguments."""
    stem = parse_value("stem", stem, one_of("pixels", "pooled"))
    downsample = check_size("downsample", downsample)
    if stem == "pixels" and downsample == 1:
        return nn.Identity(), math.prod(input_shape)
    if len(input_shape) != 3 or not flatten:
        raise UsageError("stem and downsample apply only to fully connected nets whose inputs are images")

    channels = input_shape[0]
    img_size: tuple[int, ...] = input_shape[1:]
    layers = Sequential()
    if downsample > 1:
        average = Pool("mean", downsample, stride=downsample)
        img_size = _pooled_size(average, img_size)
        layers.append(average)
    values_per_channel = math.prod(img_size)
    if stem == "pooled":
        pools = [Pool(mode, window, stride=2) for mode, window in POOLED_COPIES]
        values_per_channel += sum(math.prod(_pooled_size(pool, img_size)) for pool in pools)
        layers.append(Concat(nn.Flatten(), *(Sequential(pool, nn.Flatten()) for pool in pools)))
    return layers, channels * values_per_channel
