"""Presets, and how they combine with defaults and flags."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

import timm
from torch import nn

from ..errors import UsageError
from ..options import Options, check_radius, read_yaml
from ..runs import architecture_of
from ..runs.record import is_stand_in, stand_in
from ..values import suggestion
from .defaults import Defaults, defaults_for
from .settings import RELAXATIONS, Model, Settings

MAIN_JOB = "fashion-mnist-sample"
_FOLDER = Path(__file__).parent / "presets"
_BEFORE_THEIR_FLAGS = {"head_lr": 1.0}
"""What a run did if its `args.yaml` is older than the flag, where a family's default now says otherwise."""

Values = dict[str, Any]
Group = TypeVar("Group", bound=Options)


@dataclass(frozen=True)
class _Layer:
    values: Values
    origin: str
    only_for: str | None = None
    """A relaxation, if the values apply under that alone."""


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def _locate(preset: str) -> Path:
    if preset in preset_names():
        return _FOLDER / f"{preset}.yaml"
    if not (path := Path(preset).expanduser()).is_file():
        raise UsageError(f"{preset} is neither a preset nor a file{suggestion(preset, preset_names())}")
    return path


def _layers(content: Mapping[Any, Any], origin: str) -> list[_Layer]:
    """Lowest first: those of the `base`, the keys at the top, and the keys for one relaxation."""
    content, layers = dict(content), []
    if (base := content.pop("base", None)) is not None:
        if base not in preset_names():
            raise UsageError(f"{origin}: base {base!r} is not a preset{suggestion(str(base), preset_names())}")
        layers = _read(base)
    sections = {name: content.pop(name) for name in RELAXATIONS if isinstance(content.get(name), dict)}
    layers.append(_Layer(Settings.parse(content, origin), origin))
    return layers + [_Layer(Settings.parse(values, origin), origin, name) for name, values in sections.items()]


def _read(preset: str) -> list[_Layer]:
    path = _locate(preset)
    unwritten = _BEFORE_THEIR_FLAGS if path.name == "args.yaml" else {}
    return _layers(unwritten | read_yaml(path), str(path))


def _module_of(model: str) -> str | None:
    architecture = architecture_of(model)
    return timm.model_entrypoint(architecture).__module__ if timm.is_model(architecture) else None


def _merge(layers: list[_Layer], relaxation: str | None = None) -> Values:
    merged: Values = {}
    for values in (dict(layer.values) for layer in layers if layer.only_for in (None, relaxation)):
        if "model" in merged and "model" in values and _module_of(merged["model"]) != _module_of(values["model"]):
            merged.pop("model_kwargs", None)  # they were another architecture's
        if values.get("model_kwargs"):
            values["model_kwargs"] = {**(merged.get("model_kwargs") or {}), **values["model_kwargs"]}
        if "lr" in values:  # it wins over an lr_base beside it or beneath it
            values["lr_base"] = None
        merged |= values
    return merged


def _over(defaults: Defaults, layers: list[_Layer]) -> Values:
    layers = [layer for content in defaults for layer in _layers(content, "the family's defaults")] + layers
    general = _merge(layers)
    for layer in layers:
        for name in layer.values.keys() & {"eps", "train_eps"}:
            check_radius(f"{layer.origin}: {name}", layer.values[name], general.get("domain", Settings.domain))
    return _merge(layers, general.get("relaxation", Settings.relaxation))


def tuned(group: type[Group], defaults: Defaults, given: Values) -> Group:
    """One group of settings, for a task outside a run. The task checks the radii, since it knows the domain."""
    values = _over(defaults, [_Layer({**given, "domain": None}, "the keywords")])
    return group(**{entry.name: values[entry.name] for entry in fields(group) if entry.name in values})


def resolve(preset: str | os.PathLike | None, flags: Values, module: nn.Module | None = None) -> Settings:
    """Flags win over the preset, and that over the defaults of the model's family.

    With no preset or model, it is the main job. A `module` takes the place of all that a preset says about its model.
    """
    typed = _Layer(Settings.parse(flags, "train"), "train")
    if module is not None:
        values = _over(defaults_for(module), [*(_read(os.fspath(preset)) if preset else []), typed])
        of_model = {entry.name for entry in fields(Model)} - typed.values.keys()
        kept = {key: values[key] for key in values.keys() - of_model}
        kept["model"] = stand_in(module)
        return Settings(**kept)
    preset = preset or (None if "model" in flags else MAIN_JOB)
    layers = [*(_read(os.fspath(preset)) if preset else []), typed]
    model = _merge(layers).get("model", Settings.model)
    if is_stand_in(model):
        raise UsageError(f"the model {model} was given as a Python object; pass it to linf_plugins.train again")
    return Settings(**_over(defaults_for(model), layers))


def typed_by_user(preset: str | os.PathLike | None, flags: Values) -> Values:
    """The flags, and the keys of the user's own file. A run's `args.yaml` has every key, and so says nothing."""
    name = os.fspath(preset or "")
    own = _read(name) if name and name not in preset_names() and Path(name).name != "args.yaml" else []
    written = _merge([layer for layer in own if not Path(layer.origin).is_relative_to(_FOLDER)])
    return written | Settings.parse(flags, "train")
