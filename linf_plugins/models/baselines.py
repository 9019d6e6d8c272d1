"""What ℓ∞-dist nets are compared with: a ReLU network for IBP and CROWN-IBP, and a GroupSort network."""

from typing import Any

from timm.models import generate_default_cfgs
from torch import nn

from ..errors import UsageError
from ..layers import Dense, GroupSort, Sequential, UnitDense
from .chain_net import ChainNet
from .family import default_cfg, register_family


class ReluNet(ChainNet):
    def __init__(self, *, init_std: float = 1.0, **kwargs: Any) -> None:
        self.init_std = init_std
        super().__init__(**kwargs)

    def new_block(self, inputs: int, outputs: int, first: bool) -> Sequential:
        return Sequential(Dense(inputs, outputs, self.init_std), nn.ReLU())

    def new_head(self, classes: int) -> nn.Module:
        return Dense(self.num_features, classes)


class GroupSortNet(ChainNet):
    def new_block(self, inputs: int, outputs: int, first: bool) -> Sequential:
        if outputs % 2:
            raise UsageError(f"GroupSort sorts pairs, so the width must be even, not {outputs}")
        return Sequential(UnitDense(inputs, outputs), GroupSort())

    def new_head(self, classes: int) -> nn.Module:
        return UnitDense(self.num_features, classes)


RELU = register_family(
    ReluNet, {"model-kwargs": {"init_std": 0.1}, "train-eps-factor": 1.1, "eps-warmup": 0.4, "kappa": 0.7, "lr": 0.05}
)
GROUP_SORT = register_family(GroupSortNet, {"train-eps-factor": 1.4, "lr": 0.1})

default_cfgs = generate_default_cfgs(
    {"relu_mlp_tiny.untrained": default_cfg((1, 28, 28)), "groupsort_mlp_tiny.untrained": default_cfg((1, 28, 28))}
)


@RELU.model
def relu_mlp_tiny(pretrained: bool = False, **kwargs: Any) -> ReluNet:
    return RELU.build("relu_mlp_tiny", pretrained, **{"depth": 3, "width": 1024, **kwargs})


@GROUP_SORT.model
def groupsort_mlp_tiny(pretrained: bool = False, **kwargs: Any) -> GroupSortNet:
    return GROUP_SORT.build("groupsort_mlp_tiny", pretrained, **{"depth": 3, "width": 1024, **kwargs})
