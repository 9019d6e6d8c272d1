"""Convolutional ℓ∞-dist nets (Zhang, Cai, Lu, He and Wang, ICML 2021)."""

from typing import Any

from timm.models import generate_default_cfgs
from torch import nn

from ..layers import DistanceConv, Sequential
from ..utils.errors import UsageError
from .conv_layout import ConvNet
from .family import default_cfg, register_family
from .linf_dist import PLAIN, DistanceNet


class DistanceConvNet(ConvNet, DistanceNet):
    """Distance layers in the layout of `ConvNet`."""

    def __init__(self, *, head_width: int = 1024, **kwargs: Any) -> None:
        if kwargs.get("keep", 1) != 1:
            raise UsageError("there is no convolutional SortNet: keep must be 1")
        super().__init__(head_width=head_width, **kwargs)

    def new_convolution(self, inputs: int, outputs: int, stride: int) -> Sequential:
        return Sequential(DistanceConv(inputs, outputs, (3, 3), stride, 1, self.diagonal), self.new_centring(outputs))

    def new_connected(self, channels: int, whole_map: tuple[int, int]) -> Sequential:
        connected = DistanceConv(channels, self.head_width, whole_map, diagonal=0)
        return Sequential(connected, nn.Flatten(), self.new_centring(self.head_width))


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
