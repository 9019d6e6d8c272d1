"""Presets, and how they combine with defaults and flags into the settings of one run."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from torch import nn

from ..data import DATASETS
from ..loading import saved_path
from ..models.creation import architecture_of
from ..models.pretrained import SAMPLE_NAME
from ..runs.run import read_settings
from ..utils.errors import UsageError
from ..utils.options import as_flag, check_radius, parse_settings
from ..utils.values import did_you_mean
from .config import StartConfig, TrainConfig
from .methods import ADVERSARIES, METHODS, AdversaryConfig, CertifiedConfig, ClassificationConfig
from .methods.certified_config import RELAXATIONS
from .methods.defaults import defaults_for, is_meant_to_be_proved

DEFAULT_PRESET = "fashion-mnist-sample"
FLAGS = TrainConfig.flags() | ClassificationConfig.flags() | CertifiedConfig.flags() | AdversaryConfig.flags()
_FOLDER = Path(__file__).parent / "presets"
_CHOICES_OF_PARTS = {"model", "method", "adversary", "loss", "relaxation"}

Values = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    """All the settings of one run."""

    config: TrainConfig
    of_method: Values
    chosen: frozenset[str] = frozenset()
    """Those that a flag or a preset set. The others are defaults, which may follow the data and the model."""
    typed: Values = field(default_factory=dict)
    """Those that the user wrote, each of which must have a use."""

    @classmethod
    def of(cls, values: Values, module: nn.Module | None = None) -> "Settings":
        """Values for another method are left out."""
        config = TrainConfig.from_mapping(values)
        method = _method_for(config, str(config.model) if module is None else module)
        config = replace(config, method=method, adversary=method if method in ADVERSARIES else "none")
        names = [name for name in METHODS[method].settings if name not in TrainConfig.flags()]
        return cls(config, {name: values.get(name, FLAGS[name].default) for name in names}, frozenset(FLAGS))

    def as_dict(self) -> Values:
        return asdict(self.config) | self.of_method

    def changed(self, **values: Any) -> "Settings":
        own = {name: values.pop(name) for name in values.keys() & self.of_method.keys()}
        return replace(self, config=replace(self.config, **values), of_method=self.of_method | own)

    def with_defaults(self, **values: Any) -> "Settings":
        """Change those of the values that nobody chose."""
        return self.changed(**{name: value for name, value in values.items() if name not in self.chosen})


def _method_for(config: TrainConfig, model: str | nn.Module) -> str:
    """`--method`, or else certified training for a model that is meant to be proved, and `--adversary` for others."""
    adversary = None if config.adversary == "none" else config.adversary
    if adversary and config.method not in (None, adversary):
        raise UsageError(f"--adversary {adversary} and --method {config.method} are two methods; choose one")
    if config.method:
        return config.method
    if not is_meant_to_be_proved(model):
        return adversary or "standard"
    if adversary:
        raise UsageError("--adversary is for ordinary models, and this one is trained for certificates")
    return "certified"


@dataclass(frozen=True)
class _Layer:
    values: Values
    origin: str
    only_for: str | None = None
    """A relaxation, if the values apply under that alone."""
    is_users: bool = False


def preset_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def _layers(content: Mapping[Any, Any], origin: str, is_users: bool = False) -> list[_Layer]:
    """Lowest first: those of the `base`, the keys at the top, and the keys for one relaxation."""
    content, layers = {key: value for key, value in content.items() if key != "expect"}, []
    if (base := content.pop("base", None)) is not None:
        if base not in preset_names():
            raise UsageError(f"{origin}: base {base!r} is not a preset{did_you_mean(str(base), preset_names())}")
        layers = _read(base)
    sections = {name: content.pop(name) for name in RELAXATIONS if isinstance(content.get(name), dict)}
    layers.append(_Layer(parse_settings(FLAGS, content, origin), origin, is_users=is_users))
    return layers + [_Layer(parse_settings(FLAGS, values, origin), origin, name) for name, values in sections.items()]


def _read(preset: str | os.PathLike) -> list[_Layer]:
    is_ours = (name := os.fspath(preset)) in preset_names()
    if not (path := _FOLDER / f"{name}.yaml" if is_ours else Path(name).expanduser()).is_file():
        raise UsageError(f"{name} is neither a preset nor a file{did_you_mean(name, preset_names())}")
    content, record = read_settings(path)
    return _layers(content, str(path), is_users=not is_ours and record is None)  # a run's args.yaml has every key


def _module_of(model: str) -> str | None:
    architecture = architecture_of(model)
    return timm.model_entrypoint(architecture).__module__ if timm.is_model(architecture) else None


def _with_saved_model(values: Values) -> Values:
    """A run folder, however it is spelled, is a model to start from."""
    if not (path := saved_path(values.get("model"))):  # type: ignore[arg-type]
        return values
    if path.is_file():
        raise UsageError(f"{path} is a file; name its model, and give the file as --initial-checkpoint")
    return {"pretrained": True, **values, "model": f"local-dir:{path}"}


def _merge(layers: list[_Layer], relaxation: str | None = None) -> Values:
    merged: Values = {}
    for values in (dict(_with_saved_model(layer.values)) for layer in layers if layer.only_for in (None, relaxation)):
        if merged.get("model") and values.get("model") and _module_of(merged["model"]) != _module_of(values["model"]):
            merged.pop("model_kwargs", None)  # they were another architecture's
        if values.get("model_kwargs"):
            values["model_kwargs"] = {**(merged.get("model_kwargs") or {}), **values["model_kwargs"]}
        if "lr" in values:  # it wins over an lr_base beside it or beneath it
            values["lr_base"] = None
        if "train_eps_factor" in values:
            merged.pop("train_eps", None)
        if values.keys() & {"method", "adversary"}:
            merged |= {"method": None, "adversary": "none"}
        if values.get("data_dir") and merged.get("dataset") in DATASETS:  # the folder may hold any data
            del merged["dataset"]
        if values.get("val_split") or values.get("val_data_dir"):
            merged.pop("holdout", None)
        merged |= values
    return merged


def requested(preset: str | os.PathLike | None, flags: Values, relaxation: str | None = None) -> Values:
    """What a preset and the flags over it say, without any default."""
    layers = [*(_read(preset) if preset else []), _Layer(parse_settings(FLAGS, flags, "train"), "train")]
    return _merge(layers, _merge(layers).get("relaxation", relaxation))


def resolve(preset: str | os.PathLike | None, flags: Values, module: nn.Module | None = None) -> Settings:
    """Flags win over the preset, and that over the defaults of the model's family.

    With no model, it is the main job. A `module` takes the place of all that a preset says about its model.
    """
    typed, from_file = parse_settings(FLAGS, flags, "train"), _read(preset) if preset else []
    if module is not None:
        of_model = StartConfig.flags()
        from_file = [
            replace(each, values={k: v for k, v in each.values.items() if k not in of_model}) for each in from_file
        ]
    layers = [*from_file, _Layer(typed, "train")]
    name = _merge(layers).get("model")
    if module is None and not name and preset and "model" in _merge(layers):
        raise UsageError(f"the model of {preset} was given as a Python object; pass it to linf_plugins.train again")
    defaults = defaults_for((name or "linf_dist_tiny") if module is None else module)
    below = [layer for content in defaults for layer in _layers(content, "the family's defaults")]
    if module is None and not name:
        below += [_Layer({"model": "linf_dist_tiny"}, "train")] if preset else _read(DEFAULT_PRESET)
    general = _merge(below + layers)
    relaxation = general.get("relaxation", CertifiedConfig.relaxation)
    values = _merge(below + layers, relaxation)
    if module is not None:
        values["model_kwargs"] = typed.get("model_kwargs")
    for layer in from_file:
        check_radius(f"{layer.origin}: eps", layer.values.get("eps"), values.get("domain", TrainConfig.domain))
    settings = Settings.of(values, module)

    written = _merge([layer for layer in from_file if layer.is_users])
    if not written.keys() & typed.keys() & _CHOICES_OF_PARTS:  # or else the file is for a part that a flag has replaced
        typed = {key: value for key, value in written.items() if value is not None} | typed
    for key in typed.keys() - settings.as_dict().keys():
        if typed[key]:  # asking for none of something is never in vain
            raise UsageError(f"the {settings.config.method} method takes no {as_flag(key)}")
    typed = {key: value for key, value in typed.items() if key in settings.as_dict()}
    return replace(settings, chosen=frozenset(_merge(layers, relaxation)), typed=typed)


def presets() -> list[dict[str, Any]]:
    """Every preset, as `linf presets` lists them.

    Returns:
        For each, its `name`, `dataset`, `model`, `eps`, `epochs`, and under `expect` the figure to expect and whose it
        is, or None where nobody has reported one.

    Example:
        >>> next(preset for preset in linf_plugins.presets() if preset["name"] == "mnist-hybrid")["expect"]
        '93.09 certified (Zhang et al., ICML 2021)'
    """
    rows = []
    for name in preset_names():
        config, expect = resolve(name, {}).config, read_settings(_FOLDER / f"{name}.yaml")[0].get("expect")
        row = {"name": name, "dataset": config.dataset or SAMPLE_NAME, "model": config.model, "eps": config.eps}
        rows.append({**row, "epochs": config.epochs, "expect": expect})
    return rows
