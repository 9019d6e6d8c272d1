"""Presets, and how they combine with defaults and flags."""

from pathlib import Path
from typing import Any

import timm
import yaml

from ..errors import UsageError
from ..runs import architecture_of
from .settings import FIELDS, Settings, parse, suggestion

MAX_BYTES = 64 << 10
MAIN_JOB = "fashion-mnist-sample"
_HERE = Path(__file__).parent
_FAMILIES = {
    "linf_dist": ("certified", "distance"),
    "linf_dist_hybrid": ("certified", "distance", "hybrid"),
    "linf_sortnet": ("certified", "distance"),
    "linf_sortnet_hybrid": ("certified", "distance", "hybrid"),
    "relu_mlp": ("certified", "relu"),
    "groupsort_mlp": ("certified", "groupsort"),
}
"""The files of defaults for each family of models, by the start of its names. Later ones win."""

Values = dict[str, Any]


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{twice[0]} is set twice")
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few lines of aliases can stand for gigabytes
            raise yaml.YAMLError("aliases are not supported")
        return super().compose_node(parent, index)


def preset_names() -> list[str]:
    return sorted(path.stem for path in (_HERE / "presets").glob("*.yaml"))


def _locate(preset: str) -> Path:
    if preset in preset_names():
        return _HERE / "presets" / f"{preset}.yaml"
    if not (path := Path(preset).expanduser()).is_file():
        raise UsageError(f"{preset} is neither a preset nor a file{suggestion(preset, preset_names())}")
    return path


def _read(path: Path) -> list[tuple[str | None, Values]]:
    """A file's layers, lowest first: those of its `base`, its own keys, and its keys for one relaxation."""
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than the 64 KiB that a preset may have")
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UsageError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold lines such as 'epochs: 8'")
    layers = []
    if (base := content.pop("base", None)) is not None:
        if base not in preset_names():
            raise UsageError(f"{path}: base {base!r} is not a preset{suggestion(str(base), preset_names())}")
        layers = _read(_locate(base))
    sections = {
        name: content.pop(name)
        for name in FIELDS["relaxation"].metadata["parse"].choices
        if isinstance(content.get(name), dict)
    }
    return [*layers, *((name, parse(values, str(path))) for name, values in {None: content, **sections}.items())]


def _module_of(model: str) -> str | None:
    architecture = architecture_of(model)
    return timm.model_entrypoint(architecture).__module__ if timm.is_model(architecture) else None


def _merge(layers: list[tuple[str | None, Values]], relaxation: str | None) -> Values:
    merged: Values = {}
    for values in (dict(values) for only_for, values in layers if only_for in (None, relaxation)):
        if "model" in merged and "model" in values and _module_of(merged["model"]) != _module_of(values["model"]):
            merged.pop("model_kwargs", None)  # they were another architecture's
        if values.get("model_kwargs"):
            values["model_kwargs"] = {**(merged.get("model_kwargs") or {}), **values["model_kwargs"]}
        merged |= values
    return merged


def family_defaults(model: str) -> tuple[str, ...]:
    architecture = architecture_of(model)
    return _FAMILIES.get(max((start for start in _FAMILIES if architecture.startswith(start)), key=len, default=""), ())


def resolve(preset: str | None, flags: Values) -> Settings:
    """Flags win over the preset, and that over the defaults of the model's family.

    With no preset or model, it is the main job.
    """
    preset = preset or (None if "model" in flags else MAIN_JOB)
    layers = [*(_read(_locate(preset)) if preset else []), (None, flags)]
    model = _merge(layers, None).get("model", Settings.model)
    defaults = [layer for name in family_defaults(model) for layer in _read(_HERE / "defaults" / f"{name}.yaml")]
    relaxation = _merge(defaults + layers, None).get("relaxation", Settings.relaxation)
    return Settings(**_merge(defaults + layers, relaxation))
