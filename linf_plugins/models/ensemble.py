"""An ensemble as a timm model, so that it is saved and loaded like any other."""

from collections.abc import Mapping, Sequence
from typing import Any

import timm
import torch
from timm.models import generate_default_cfgs, register_model
from torch import Tensor, nn

from ..layers import Ensemble
from ..utils.errors import UsageError
from .family import build, default_cfg, get_family
from .pretrained import pretrained_cfg

_LOADING = {"pretrained", "checkpoint_path"}


def _first_and_last_layers(members: int) -> dict[str, Any]:
    layers = {"first_conv": "blocks.0.0", "classifier": "head"}
    return {key: tuple(f"members.{n}.{name}" for n in range(members)) for key, name in layers.items()}


default_cfgs = generate_default_cfgs(
    {
        "linf_ensemble.untrained": default_cfg((1, 28, 28), **_first_and_last_layers(2)),
        **pretrained_cfg("linf_ensemble_mini.e01_fmnist", "fashion-mnist", 0.1, **_first_and_last_layers(4)),
        **pretrained_cfg("linf_ensemble5_mini.e01_fmnist_median", "fashion-mnist", 0.1, **_first_and_last_layers(5)),
        **pretrained_cfg("linf_ensemble7_mini.e03_mnist_median", "mnist", 0.3, **_first_and_last_layers(7)),
        **pretrained_cfg("linf_ensemble3_little.e8_cifar10_median", "cifar10", 8 / 255, **_first_and_last_layers(3)),
    }
)


class EnsembleNet(Ensemble):
    """A member is its `architecture`, and its arguments for `create_model`. The `shared` ones go to every member."""

    normalizes_input = True
    members: Any

    def __init__(self, members: Sequence[Mapping[str, Any]], median: bool = False, **shared: Any) -> None:
        nets: list[Any] = []
        for member in members:
            arguments = {**member, **shared}
            if not get_family(name := arguments.pop("architecture", "")) or arguments.keys() & _LOADING:
                raise UsageError(f"a member must be an untrained architecture of a certifiable family, but is {member}")
            nets.append(timm.create_model(name, **arguments))
        super().__init__(nets, median)
        for name in ("input_shape", "in_chans", "img_size", "num_classes", "num_features", "head_hidden_size"):
            setattr(self, name, getattr(nets[0], name))

    def get_classifier(self) -> nn.Module:
        return nn.ModuleList(member.get_classifier() for member in self.members)

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        for member in self.members:
            member.reset_classifier(num_classes)

    def forward_features(self, x: Tensor) -> Tensor:
        """(batch, members, features), for members of one width."""
        return torch.stack([member.forward_features(x) for member in self.members], 1)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        return self.combine([member.forward_head(x[:, n], pre_logits) for n, member in enumerate(self.members)])


@register_model
def linf_ensemble(pretrained: bool = False, **kwargs: Any) -> EnsembleNet:
    return build(
        EnsembleNet, "linf_ensemble", pretrained, **{"members": [{"architecture": "linf_dist_tiny"}] * 2, **kwargs}
    )


def _of_widths(name: str, pretrained: bool, architecture: str, widths: Sequence[int], **kwargs: Any) -> EnsembleNet:
    members = [{"architecture": architecture, "width": width} for width in widths]
    return build(EnsembleNet, name, pretrained, **{"members": members, **kwargs})


@register_model
def linf_ensemble_mini(pretrained: bool = False, **kwargs: Any) -> EnsembleNet:
    return _of_widths("linf_ensemble_mini", pretrained, "linf_dist_mini", [512] * 4, **kwargs)


@register_model
def linf_ensemble5_mini(pretrained: bool = False, median: bool = True, **kwargs: Any) -> EnsembleNet:
    return _of_widths("linf_ensemble5_mini", pretrained, "linf_dist_mini", [512] * 4 + [384], median=median, **kwargs)


@register_model
def linf_ensemble7_mini(pretrained: bool = False, median: bool = True, **kwargs: Any) -> EnsembleNet:
    return _of_widths("linf_ensemble7_mini", pretrained, "linf_dist_mini", [1024] + [384] * 6, median=median, **kwargs)


@register_model
def linf_ensemble3_little(pretrained: bool = False, median: bool = True, **kwargs: Any) -> EnsembleNet:
    widths = [1280, 1024, 640]
    return _of_widths("linf_ensemble3_little", pretrained, "linf_dist_little", widths, median=median, **kwargs)
