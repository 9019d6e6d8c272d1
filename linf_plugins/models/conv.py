"""Convolutional ℓ∞-dist nets (Zhang, Cai, Lu, He and Wang, ICML 2021)."""

import math
from collections.abc import Iterator
from typing import Any

from timm.models import generate_default_cfgs
from torch import nn

from ..errors import UsageError
from ..layers import DistanceConv, Sequential
from ..layers.sizes import size
from .chain_net import Stage
from .family import default_cfg, register_family
from .linf_dist import PLAIN, DistanceNet


class DistanceConvNet(DistanceNet):
    """`depth` distance layers: 3 × 3 convolutions, a fully connected layer of `head_width`, and the logits.

    The first half of the convolutions have `width` channels. The rest have twice as many, at half the resolution.
    """

    flattens_images = False

    def __init__(self, *, head_width: int = 1024, **kwargs: Any) -> None:
        if kwargs.get("keep", 1) != 1:
            raise UsageError("there is no convolutional SortNet: keep must be 1")
        self.head_width = size("head_width", head_width)
        super().__init__(**kwargs)

    def count_weights(self, count: int, width: int) -> int:
        return count * 9 * (2 * width) ** 2 + math.prod(self.img_size) * width // 2 * self.head_width

    def stages(self, count: int, width: int) -> Iterator[Stage]:
        if count < 2:
            raise UsageError(f"depth must be at least 3, but is {count + self.head_depth}")
        narrow, inputs = (count - 1) // 2, self.in_chans
        for n in range(count - 1):
            outputs, reduction = (width, 1) if n < narrow else (2 * width, 2)
            layer = DistanceConv(inputs, outputs, (3, 3), 2 if n == narrow else 1, 1, self.diagonal)
            yield Stage(Sequential(layer, self.new_centring(outputs)), outputs, reduction)
            inputs = outputs
        whole_map = (self.img_size[0] + 1) // 2, (self.img_size[1] + 1) // 2
        connected = DistanceConv(inputs, self.head_width, whole_map, diagonal=0)
        block = Sequential(connected, nn.Flatten(), self.new_centring(self.head_width))
        yield Stage(block, self.head_width, max(self.img_size))


CONVOLUTIONAL = register_family(DistanceConvNet, PLAIN.defaults)

default_cfgs = generate_default_cfgs(
    {
        "linf_dist_conv_tiny.untrained": default_cfg((1, 28, 28)),
        "linf_dist_conv_small.untrained": default_cfg((3, 32, 32)),
        "linf_dist_conv_base.untrained": default_cfg((3, 32, 32)),
    }
)


@CONVOLUTIONAL.model
def linf_dist_conv_tiny(pretrained: bool = False, **kwargs: Any) -> DistanceConvNet:
    sizes = {"depth": 4, "width": 16, "head_width": 256}
    return CONVOLUTIONAL.build("linf_dist_conv_tiny", pretrained, **sizes | kwargs)


@CONVOLUTIONAL.model
def linf_dist_conv_small(pretrained: bool = False, **kwargs: Any) -> DistanceConvNet:
    sizes = {"depth": 6, "width": 32, "head_width": 512}
    return CONVOLUTIONAL.build("linf_dist_conv_small", pretrained, **sizes | kwargs)


@CONVOLUTIONAL.model
def linf_dist_conv_base(pretrained: bool = False, **kwargs: Any) -> DistanceConvNet:
    return CONVOLUTIONAL.build("linf_dist_conv_base", pretrained, **{"depth": 7, "width": 96} | kwargs)
