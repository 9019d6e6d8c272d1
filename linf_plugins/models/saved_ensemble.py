"""An ensemble as a timm model, so that it is saved and loaded like any other."""

from collections.abc import Mapping, Sequence
from typing import Any

import timm
from timm.models import generate_default_cfgs, register_model

from ..layers import Ensemble
from ..utils.errors import UsageError
from .family import build, default_cfg, family_named
from .pretrained import pretrained_cfg

_LOADING = {"pretrained", "checkpoint_path"}

default_cfgs = generate_default_cfgs(
    {
        "linf_ensemble.untrained": default_cfg((1, 28, 28), classifier=None),
        **pretrained_cfg("linf_ensemble_mini.e01_fmnist", "fashion-mnist", 0.1, classifier=None),
    }
)


def _ensemble(members: Sequence[Mapping[str, Any]] = ({"architecture": "linf_dist_tiny"},) * 2, **shared: Any) -> Any:
    """A member is its `architecture`, and its arguments for `create_model`. The `shared` ones go to every member."""
    nets: list[Any] = []
    for member in members:
        arguments = {**member, **shared}
        if not family_named(name := arguments.pop("architecture", "")) or arguments.keys() & _LOADING:
            raise UsageError(f"a member must be an untrained architecture of a certifiable family, but is {member}")
        nets.append(timm.create_model(name, **arguments))
    model: Any = Ensemble(nets)
    model.normalizes_input = True
    for name in ("input_shape", "in_chans", "img_size", "num_classes"):
        setattr(model, name, getattr(nets[0], name))
    model.num_features = model.num_classes
    return model


def _build(name: str, pretrained: bool, **kwargs: Any) -> Ensemble:
    return build(_ensemble, name, pretrained, **kwargs)


@register_model
def linf_ensemble(pretrained: bool = False, **kwargs: Any) -> Ensemble:
    return _build("linf_ensemble", pretrained, **kwargs)


@register_model
def linf_ensemble_mini(pretrained: bool = False, **kwargs: Any) -> Ensemble:
    members = [{"architecture": "linf_dist_mini", "width": 512}] * 4
    return _build("linf_ensemble_mini", pretrained, **{"members": members, **kwargs})
