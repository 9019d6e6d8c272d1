"""What ℓ∞-dist nets are compared with: a ReLU network for IBP and CROWN-IBP, and a GroupSort network."""

from typing import Any

from timm.models import generate_default_cfgs, register_model
from torch import nn

from ..errors import UsageError
from ..layers import Dense, GroupSort, UnitDense
from .chain import ChainNet, build, config


class ReluNet(ChainNet):
    def __init__(self, *, init_std: float = 1.0, **kwargs: Any) -> None:
        self.init_std = init_std
        super().__init__(**kwargs)

    def new_block(self, inputs: int, outputs: int, first: bool) -> nn.Sequential:
        return nn.Sequential(Dense(inputs, outputs, self.init_std), nn.ReLU())

    def new_head(self, classes: int) -> nn.Module:
        return Dense(self.num_features, classes)


class GroupSortNet(ChainNet):
    def new_block(self, inputs: int, outputs: int, first: bool) -> nn.Sequential:
        if outputs % 2:
            raise UsageError(f"GroupSort sorts pairs, so the width must be even, not {outputs}")
        return nn.Sequential(UnitDense(inputs, outputs), GroupSort())

    def new_head(self, classes: int) -> nn.Module:
        return UnitDense(self.num_features, classes)


default_cfgs = generate_default_cfgs(
    {"relu_mlp_tiny.untrained": config((1, 28, 28)), "groupsort_mlp_tiny.untrained": config((1, 28, 28))}
)


@register_model
def relu_mlp_tiny(pretrained: bool = False, **kwargs: Any) -> ReluNet:
    return build(ReluNet, "relu_mlp_tiny", pretrained, **{"depth": 3, "width": 1024, **kwargs})


@register_model
def groupsort_mlp_tiny(pretrained: bool = False, **kwargs: Any) -> GroupSortNet:
    return build(GroupSortNet, "groupsort_mlp_tiny", pretrained, **{"depth": 3, "width": 1024, **kwargs})
