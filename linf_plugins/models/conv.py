"""Convolutional ℓ∞-dist nets (Zhang, Cai, Lu, He and Wang, ICML 2021)."""

from collections.abc import Iterator
from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from ..errors import UsageError
from ..layers import DistanceConv
from .chain import Stage, build, config
from .linf_dist import DistanceNet


class DistanceConvNet(DistanceNet):
    """`depth` distance layers: 3 × 3 convolutions, a fully connected layer of `head_width`, and the logits.

    The first half of the convolutions have `width` channels. The rest have twice as many, at half the resolution.
    """

    flattens_images = False

    def __init__(self, *, head_width: int = 1024, **kwargs: Any) -> None:
        if kwargs["depth"] < 3 or head_width < 1:
            raise UsageError(
                f"depth must be at least 3 and head_width positive: depth={kwargs['depth']}, {head_width=}"
            )
        if kwargs.get("keep", 1) != 1:
            raise UsageError("there is no convolutional SortNet: keep must be 1")
        self.head_width = head_width
        super().__init__(**kwargs)

    def stages(self, count: int, width: int) -> Iterator[Stage]:
        narrow, inputs = (count - 1) // 2, self.in_chans
        for n in range(count - 1):
            outputs, reduction = (width, 1) if n < narrow else (2 * width, 2)
            layer = DistanceConv(inputs, outputs, (3, 3), 2 if n == narrow else 1, 1, self.diagonal)
            yield Stage(nn.Sequential(layer, self.new_centring(outputs)), outputs, reduction)
            inputs = outputs
        whole_map = (self.img_size[0] + 1) // 2, (self.img_size[1] + 1) // 2
        connected = DistanceConv(inputs, self.head_width, whole_map, diagonal=0)
        block = nn.Sequential(connected, nn.Flatten(), self.new_centring(self.head_width))
        yield Stage(block, self.head_width, max(self.img_size))


default_cfgs = generate_default_cfgs(
    {
        "linf_dist_conv_tiny.untrained": config((1, 28, 28)),
        "linf_dist_conv_small.untrained": config((3, 32, 32)),
        "linf_dist_conv_base.untrained": config((3, 32, 32)),
    }
)


@register_model
def linf_dist_conv_tiny(pretrained: bool = False, **kwargs: Any) -> DistanceConvNet:
    sizes = {"depth": 4, "width": 16, "head_width": 256}
    return build(DistanceConvNet, "linf_dist_conv_tiny", pretrained, **sizes | kwargs)


@register_model
def linf_dist_conv_small(pretrained: bool = False, **kwargs: Any) -> DistanceConvNet:
    sizes = {"depth": 6, "width": 32, "head_width": 512}
    return build(DistanceConvNet, "linf_dist_conv_small", pretrained, **sizes | kwargs)


@register_model
def linf_dist_conv_base(pretrained: bool = False, **kwargs: Any) -> DistanceConvNet:
    return build(DistanceConvNet, "linf_dist_conv_base", pretrained, **{"depth": 7, "width": 96} | kwargs)
