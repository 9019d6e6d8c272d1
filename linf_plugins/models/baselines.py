"""Baselines for ℓ∞-dist nets: ReLU networks for IBP and CROWN-IBP, and a GroupSort network."""

import math
from typing import Unpack

from timm.models import generate_default_cfgs
from torch import nn

from ..layers import Dense, DenseConv, GroupSort, Sequential, UnitDense
from ..utils.errors import UsageError
from .chain_net import ChainArgs, ChainNet, ConvNet
from .family import default_cfg, register_family


class ReluNet(ChainNet):
    """A fully connected ReLU network."""

    def __init__(self, *, init_std: float = 0.1, **kwargs: Unpack[ChainArgs]) -> None:
        self.init_std = init_std
        super().__init__(**kwargs)

    def new_block(self, inputs: int, outputs: int, first: bool) -> Sequential:
        return Sequential(Dense(inputs, outputs, self.init_std), nn.ReLU())

    def new_head(self, classes: int) -> nn.Module:
        return Dense(self.num_features, classes)


class ReluConvNet(ConvNet, ReluNet):
    """A `ConvNet` made of linear layers and ReLUs."""

    def __init__(self, *, head_width: int = 512, **kwargs: Unpack[ChainArgs]) -> None:
        super().__init__(head_width=head_width, **kwargs)

    def new_convolution(self, inputs: int, outputs: int, stride: int) -> Sequential:
        return Sequential(DenseConv(inputs, outputs, 3, stride, 1, self.init_std), nn.ReLU())

    def new_fc_block(self, channels: int, map_size: tuple[int, int]) -> Sequential:
        connected = Dense(channels * math.prod(map_size), self.head_width, self.init_std)
        return Sequential(nn.Flatten(), connected, nn.ReLU())


class GroupSortNet(ChainNet):
    """A 1-Lipschitz network of GroupSort activations and linear layers whose rows have an ℓ1 norm of 1."""

    def new_block(self, inputs: int, outputs: int, first: bool) -> Sequential:
        if outputs % 2:
            raise UsageError(f"GroupSort sorts pairs, so the width must be even, not {outputs}")
        return Sequential(UnitDense(inputs, outputs), GroupSort())

    def new_head(self, classes: int) -> nn.Module:
        return UnitDense(self.num_features, classes)


RELU = register_family(ReluNet, {"train-eps-factor": 1.1, "eps-warmup": 0.4, "kappa": 0.7, "lr": 0.05})
RELU_CONV = register_family(ReluConvNet, {**RELU.defaults, "eps-warmup": 0.6, "lr-hold": 0.4})
GROUP_SORT = register_family(GroupSortNet, {"train-eps-factor": 1.4, "lr": 0.1})

default_cfgs = generate_default_cfgs(
    {
        "relu_mlp_tiny.untrained": default_cfg((1, 28, 28)),
        "relu_conv_tiny.untrained": default_cfg((1, 28, 28)),
        "relu_conv_base.untrained": default_cfg((3, 32, 32)),
        "groupsort_mlp_tiny.untrained": default_cfg((1, 28, 28)),
    }
)


@RELU.model
def relu_mlp_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 3, "width": 1024}
    return RELU.build("relu_mlp_tiny", pretrained, **model_args | kwargs)


@RELU_CONV.model
def relu_conv_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 4, "width": 8, "head_width": 256}
    return RELU_CONV.build("relu_conv_tiny", pretrained, **model_args | kwargs)


@RELU_CONV.model
def relu_conv_base(pretrained: bool = False, **kwargs: object) -> nn.Module:
    """Build the large network of the IBP paper: 64, 64, 128, 128 and 128 channels, followed by 512 units."""
    model_args = {"depth": 7, "width": 64}
    return RELU_CONV.build("relu_conv_base", pretrained, **model_args | kwargs)


@GROUP_SORT.model
def groupsort_mlp_tiny(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"depth": 3, "width": 1024}
    return GROUP_SORT.build("groupsort_mlp_tiny", pretrained, **model_args | kwargs)
