"""The defaults that depend on the model. They are written as presets are, and later ones win."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from ...certification import is_certifiable
from ...layers import Ensemble
from ...layers.sequential import has_relaxation
from ...models.baselines import GROUP_SORT, RELU
from ...models.containers import layers_of
from ...models.creation import architecture_of
from ...models.description import is_from_timm
from ...models.family import Family, family_of, get_family
from ...models.linf_dist import HYBRID, PLAIN
from ...models.normalized import bare_model, unwrap_model
from ...utils.options import Options, field_name
from .bounds import first_interval_layer
from .certified_config import CertifiedConfig

Defaults = list[Mapping[str, Any]]
Config = TypeVar("Config", bound=Options)

_NO_AUGMENTATION = {"train-crop-mode": "pad", "hflip": 0, "color-jitter": 0}
_CERTIFIED = {
    **_NO_AUGMENTATION,
    "eps": 0.1,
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


def is_meant_to_be_proved(model: str | nn.Module) -> bool:
    """A net of distance layers is, even if some other layer of it has no rule."""
    if isinstance(model, str):
        architecture = architecture_of(model)
        return bool(get_family(architecture)) or architecture.startswith("linf_ensemble")
    return is_certifiable(unwrap_model(model)) or has_relaxation(model)


def _nearest_family(model: nn.Module) -> Family | None:
    if isinstance(bare_model(model), Ensemble) or not is_certifiable(model):
        return None
    layers = layers_of(model)
    is_lipschitz = first_interval_layer(layers) == len(layers)
    if has_relaxation(model):
        return PLAIN if is_lipschitz else HYBRID
    return GROUP_SORT if is_lipschitz else RELU


def defaults_for(model: str | nn.Module) -> Defaults:
    if isinstance(model, str):
        family = get_family(architecture_of(model))
    else:
        family = family_of(bare_model(model)) or _nearest_family(unwrap_model(model))
    if family:
        return [_CERTIFIED, family.defaults]
    # timm's crops and flips are meant for photographs, and nothing says that a user's own module takes those.
    return [] if isinstance(model, str) or is_from_timm(bare_model(model)) else [_NO_AUGMENTATION]


def tuned(kind: type[Config], defaults: Defaults, given: Mapping[str, Any]) -> Config:
    """Settings for a task outside a run: those given, over the defaults and their section for the relaxation."""
    chosen = [each["relaxation"] for each in (*defaults, given) if "relaxation" in each]
    relaxation = chosen[-1] if chosen else CertifiedConfig.relaxation
    layers = [layer for each in defaults for layer in (each, each.get(relaxation, {}))]
    return kind.from_mapping({field_name(key): value for layer in (*layers, given) for key, value in layer.items()})
