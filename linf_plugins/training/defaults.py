"""The defaults that depend on the model. They are written as presets are, and later ones win."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..certification import is_certifiable
from ..layers.sequential import has_relaxation
from ..models.baselines import GROUP_SORT, RELU
from ..models.containers import layers_of
from ..models.family import Family, family_named, family_of
from ..models.linf_dist import HYBRID, PLAIN
from ..models.normalized import bare_model
from ..runs import architecture_of
from .bounds import first_interval_layer

Defaults = list[Mapping[str, Any]]

_NO_AUGMENTATION = {"train-crop-mode": "pad", "hflip": 0, "color-jitter": 0}
_CERTIFIED = {
    **_NO_AUGMENTATION,
    "eps": 0.1,
    "attacks": ["pgd"],
    "epochs": 8,
    "batch-size": 256,
    # The papers' optimiser.
    "opt": "adamw",
    "opt-betas": [0.9, 0.99],
    "opt-eps": 1e-10,
    "weight-decay": 0,
    "warmup-fraction": 0,
    "smoothing": 0,
}


def family_behind(name: str) -> Family | None:
    """None for an ordinary timm model."""
    return family_named(architecture_of(name))


def _nearest_family(model: nn.Module) -> Family:
    layers = layers_of(model)
    is_lipschitz = first_interval_layer(layers) == len(layers)
    if has_relaxation(model):
        return PLAIN if is_lipschitz else HYBRID
    return GROUP_SORT if is_lipschitz else RELU


def defaults_for(model: str | nn.Module) -> Defaults:
    if isinstance(model, str):
        family = family_behind(model)
    else:
        family = (family_of(bare_model(model)) or _nearest_family(model)) if is_certifiable(model) else None
    if family:
        return [_CERTIFIED, family.defaults]
    # timm's crops and flips are meant for photographs, and nothing says that a user's own module takes those.
    return [] if isinstance(model, str) or hasattr(bare_model(model), "pretrained_cfg") else [_NO_AUGMENTATION]
