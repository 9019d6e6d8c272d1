"""The layout that the convolutional families share."""

import math
from collections.abc import Iterator
from typing import Any

from torch import nn

from ..layers.shapes import check_size
from ..utils.errors import UsageError
from .chain_net import ChainNet, Stage


class ConvNet(ChainNet):
    """`depth` layers: 3 × 3 convolutions, a fully connected layer of `head_width`, and the logits.

    The first half of the convolutions have `width` channels. The rest have twice as many, at half the resolution.
    A subclass supplies `new_convolution` and `new_connected`.
    """

    flattens_images = False

    def __init__(self, *, head_width: int, **kwargs: Any) -> None:
        self.head_width = check_size("head_width", head_width)
        super().__init__(**kwargs)

    def count_weights(self, count: int, width: int) -> int:
        return count * 9 * (2 * width) ** 2 + math.prod(self.img_size) * width // 2 * self.head_width

    def stages(self, count: int, width: int) -> Iterator[Stage]:
        if count < 2:
            raise UsageError(f"depth must be at least 3, but is {count + self.head_depth}")
        narrow, inputs = (count - 1) // 2, self.in_chans
        for n in range(count - 1):
            outputs, reduction = (width, 1) if n < narrow else (2 * width, 2)
            yield Stage(self.new_convolution(inputs, outputs, stride=2 if n == narrow else 1), outputs, reduction)
            inputs = outputs
        whole_map = (self.img_size[0] + 1) // 2, (self.img_size[1] + 1) // 2
        yield Stage(self.new_connected(inputs, whole_map), self.head_width, max(self.img_size))

    def new_convolution(self, inputs: int, outputs: int, stride: int) -> nn.Module:
        """A block over 3 × 3 patches, padded by one pixel."""
        raise NotImplementedError

    def new_connected(self, channels: int, whole_map: tuple[int, int]) -> nn.Module:
        """The block from the last feature map to rows of `head_width`."""
        raise NotImplementedError
