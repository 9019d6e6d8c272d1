"""Ensembles as timm models, so that they are saved and loaded like any other. `linf_plugins.ensemble` creates them."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import timm
import torch
from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from ..layers import Ensemble
from ..layers.shapes import check_weights
from ..layers.tracing import exact_if_traced
from ..utils.errors import UsageError
from .chain_net import ChainNet
from .description import Json, carry_description_in_state_dict
from .family import build, default_cfg, get_family, member_layer_names
from .pretrained import packaged_cfgs

MAX_LAYERS = 10_000
"""The limit for all members together."""
_LOADING_ARGS = {"pretrained", "checkpoint_path"}
_DEFAULT_MEMBERS = ({"architecture": "linf_dist_tiny"},) * 2


def _create_members(members: Sequence[Mapping[str, object]], shared: Mapping[str, object]) -> list[ChainNet]:
    nets = []
    num_layers = 0
    num_weights = 0
    for member in members:
        arguments: Json = {**member, **shared}
        architecture = str(arguments.pop("architecture", ""))
        if not get_family(architecture) or arguments.keys() & _LOADING_ARGS:
            raise UsageError(f"a member must be an untrained architecture of a certifiable family, but is {member}")
        net = cast(ChainNet, timm.create_model(architecture, **arguments))
        nets.append(net)
        num_layers += len(net.blocks) + 1
        num_weights += sum(parameter.numel() for parameter in net.parameters())
        check_weights(num_weights, f"the first {len(nets)} members")
        if num_layers > MAX_LAYERS:
            raise UsageError(f"an ensemble's members may have at most {MAX_LAYERS:,} layers in total")
    return nets


class EnsembleNet(Ensemble):
    """An `Ensemble` that timm can build from a config. Its features are those of its members, concatenated.

    Args:
        members: For each member, its `architecture` and its arguments for `timm.create_model`.
        median: Take the median of the members' logits in place of their mean.
        **shared: Arguments for every member.
    """

    normalizes_input = True
    members: Any  # a ModuleList of ChainNets

    def __init__(
        self, members: Sequence[Mapping[str, object]] = _DEFAULT_MEMBERS, median: bool = False, **shared: object
    ) -> None:
        nets = _create_members(members, shared)
        super().__init__(nets, median)
        self.input_shape = nets[0].input_shape
        self.in_chans = nets[0].in_chans
        self.img_size = nets[0].img_size
        self.num_classes = nets[0].num_classes
        self.num_features = self.head_hidden_size = sum(net.num_features for net in nets)
        carry_description_in_state_dict(self)

    def get_classifier(self) -> nn.Module:
        return nn.ModuleList(member.get_classifier() for member in self.members)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        for member in self.members:
            member.reset_classifier(num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        return torch.cat([member.forward_features(x) for member in self.members], 1)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        if pre_logits or not self.num_classes:
            return x
        features = x.split([member.num_features for member in self.members], 1)
        return self.combine([member.forward_head(features[n].contiguous()) for n, member in enumerate(self.members)])

    def forward(self, x: Tensor, **relaxation: float | Tensor) -> Tensor:
        x, relaxation = exact_if_traced(x, relaxation)
        return super().forward(x, **relaxation) if self.num_classes else self.forward_features(x)


default_cfgs = generate_default_cfgs(
    {"linf_ensemble.untrained": default_cfg((1, 28, 28), **member_layer_names(2)), **packaged_cfgs()}
)


def _members(architecture: str, widths: Sequence[int]) -> list[dict[str, object]]:
    return [{"architecture": architecture, "width": width} for width in widths]


@register_model
def linf_ensemble(pretrained: bool = False, **kwargs: object) -> nn.Module:
    return build(EnsembleNet, "linf_ensemble", pretrained, **kwargs)


@register_model
def linf_ensemble_mini(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"members": _members("linf_dist_mini", [512] * 4)}
    return build(EnsembleNet, "linf_ensemble_mini", pretrained, **model_args | kwargs)


@register_model
def linf_ensemble5_mini(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"members": _members("linf_dist_mini", [512] * 4 + [384]), "median": True}
    return build(EnsembleNet, "linf_ensemble5_mini", pretrained, **model_args | kwargs)


@register_model
def linf_ensemble7_mini(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"members": _members("linf_dist_mini", [1024] + [384] * 6), "median": True}
    return build(EnsembleNet, "linf_ensemble7_mini", pretrained, **model_args | kwargs)


@register_model
def linf_ensemble3_little(pretrained: bool = False, **kwargs: object) -> nn.Module:
    model_args = {"members": _members("linf_dist_little", [1280, 1024, 640]), "median": True}
    return build(EnsembleNet, "linf_ensemble3_little", pretrained, **model_args | kwargs)
