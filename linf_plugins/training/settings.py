"""The resolver, which decides the settings of a run. `train`, `--resume`, sweeps and the tasks all call `resolve`.

Settings come in layers, and a later layer overrides an earlier one:

1. the default of each field, in `config.py` or in the method's config class;
2. the tuned defaults of the model's family, or those for fine-tuning an ordinary model;
3. the description that came with the initial weights;
4. the preset, after its own `base`;
5. the user's flags or keywords.

A resumed run has one layer instead, its saved `args.yaml`, which the preset and the flags must agree with.
"""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Generic

import timm
import torch
from timm.optim import get_optimizer_info
from torch import nn

from ..certification import is_certifiable
from ..data import DATASETS, locate_class_map
from ..layers import Ensemble
from ..layers.sequential import has_relaxation
from ..loading import read_description, saved_path
from ..models.baselines import GROUP_SORT, RELU
from ..models.containers import layers_of
from ..models.creation import architecture_of, create_model
from ..models.description import Description, is_from_timm
from ..models.family import family_of, get_family
from ..models.linf_dist import HYBRID, PLAIN
from ..models.normalized import bare_model, unwrap_model
from ..models.pretrained import SAMPLE_NAME
from ..runs.run import Run, read_settings
from ..utils.errors import UsageError, as_usage_error
from ..utils.options import COMPONENT_FLAGS, Values, as_flag, check_needs, check_radius, parse_settings
from ..utils.values import did_you_mean
from .config import DEFAULT_RELAXATION, RELAXATIONS, ClassificationConfig, LoggingConfig, StartConfig, TrainConfig
from .methods.margin_losses import first_interval_layer
from .methods.task import ADVERSARIES, FLAGS, METHODS, Config, Method

__all__ = ["FLAGS", "Settings", "presets", "resolve", "resolve_task"]

Preset = str | os.PathLike | None

DEFAULT_PRESET = "fashion-mnist-sample"
DEFAULT_MODEL = "linf_dist_tiny"
PATH_FLAGS = ("data_dir", "val_data_dir", "class_map")
_PRESET_FOLDER = Path(__file__).parent / "presets"
_ALTERNATIVES = {"lr_base": "lr", "train_eps_factor": "train_eps", "warmup_fraction": "warmup_epochs"}
"""Pairs of settings that say the same thing in two ways. Within one layer, the second takes precedence."""
CHANGEABLE_ON_RESUME = {
    *PATH_FLAGS,
    *(LoggingConfig.flags().keys() - {"eval_metric", "checkpoint_hist"}),
    *("check_class_order", "dataset_download", "device", "experiment", "output", "recovery_interval", "workers"),
}

_NO_AUGMENTATION = {"train-crop-mode": "pad", "hflip": 0, "color-jitter": 0}
_CERTIFIED_DEFAULTS = {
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
_SMALL_NET_DEFAULTS = {
    "model": DEFAULT_MODEL,
    "model-kwargs": {"depth": 2, "width": 256},
    "epochs": 20,
    "val-interval": 5,
}
"""The defaults of a run that has data or a checkpoint but no model.

They do not set `stem`, because the data may be tabular, and a checkpoint records its own.
"""
_FINE_TUNING_DEFAULTS = {"epochs": 10, "warmup-fraction": 0.1, "adversarial-weight": 0.1}
"""The defaults of an ordinary model that starts from trained weights. `fine_tuning_rate` gives its learning rate."""


@dataclass(frozen=True)
class Settings(Generic[Config]):
    """All the settings of one run.

    Attributes:
        config: The settings that every method has.
        method: The method's own settings, such as a `CertifiedConfig`.
        classification: The loss and the mixup of a method that uses timm's criterion.
        explicit: The values that a flag or a preset set. The others are defaults, which `prepare` may adapt.
        typed: The values that the user wrote, as flags or in a file of their own. Each must have an effect.
        is_saved: Whether they come from an `args.yaml`, and so were completed and checked when that run started.
    """

    config: TrainConfig
    method: Config
    classification: ClassificationConfig
    explicit: Values = field(default_factory=dict)
    typed: Values = field(default_factory=dict)
    is_saved: bool = False

    def as_dict(self) -> Values:
        """Return the settings that the run reads, as `args.yaml` records them."""
        method = METHODS[str(self.config.method)]
        own = {name: value for name, value in asdict(self.method).items() if name in (method.flags or [name])}
        shared = asdict(self.classification) if method.uses_criterion else {}
        return own | shared | asdict(self.config)

    def adjusted_requests(self) -> Values:
        """Return the explicit values that had to be adjusted, such as a batch size that exceeds the data."""
        values = self.as_dict()
        return {name: value for name, value in self.explicit.items() if not _agrees(value, values.get(name, value))}


def resolve(
    preset: Preset,
    flags: Mapping[str, object],
    module: nn.Module | None = None,
    *,
    saved: Run | None = None,
    new_seed: bool = False,
    origin: str = "train",
) -> Settings:
    """Merge and validate the settings of a run. It reads no data; see `preparation.prepare` for the step that does.

    Args:
        preset: A preset's name, or the path of a YAML file.
        flags: The user's settings, by field name.
        module: The model, if it was given as an object. It replaces everything that the preset says about its model.
        saved: A run whose recorded settings are to be used.
        new_seed: Whether this is a new run with `saved`'s settings and another seed.
        origin: The function that received `flags`, for error messages.
    """
    preset_layers = _read_preset(preset) if preset else []
    if module is not None:
        preset_layers = [layer.without(StartConfig.flags()) for layer in preset_layers]
    flag_layer = _Layer(parse_settings(FLAGS, flags, origin), origin)
    explicit_layers = [*preset_layers, flag_layer]
    if saved:
        return _resolve_saved(saved, explicit_layers, module, new_seed)

    layers = _default_layers(preset, _merge(explicit_layers), module) + explicit_layers
    relaxation = _merge(layers).get("relaxation", DEFAULT_RELAXATION)
    values = _merge(layers, relaxation)
    if module is not None:
        values["model_kwargs"] = flag_layer.values.get("model_kwargs")
    radius_origin = next((layer.origin for layer in reversed(layers) if "eps" in layer.values), origin)
    check_radius(f"{radius_origin}: eps", values.get("eps"), values.get("domain", TrainConfig.domain))

    settings = _create_settings(values | absolute_paths(values), module)
    typed = _keep_method_flags(_typed_values(preset_layers, flag_layer.values), settings)
    return replace(settings, explicit=_merge(explicit_layers, relaxation), typed=typed)


def resolve_task(
    method: Method[Config], model: nn.Module, flags: Mapping[str, object], origin: str
) -> Settings[Config]:
    """Return the settings of a task in the user's own loop. They are resolved and checked as in `train`."""
    settings = complete_method(resolve(None, {**flags, "method": method.name}, model, origin=origin), model, None)
    check_settings(settings, model)
    return settings


def complete_method(
    settings: Settings[Config], model: nn.Module, input_size: tuple[int, ...] | None
) -> Settings[Config]:
    """Fill in the method's defaults that depend on the model, or on the size of its input."""
    return replace(settings, method=settings.method.complete(model, input_size))


def check_settings(settings: Settings, model: nn.Module) -> None:
    """Raise if a setting that the user wrote has no effect, or if the method cannot learn under the settings."""
    config = settings.config
    values = settings.as_dict()
    for name, value in settings.typed.items():
        if name in settings.method.flags() and name not in config.flags() and value not in (None, values[name]):
            raise UsageError(f"{as_flag(name)} {value} does not suit this model, which requires {values[name]}")
    check_needs(FLAGS, settings.typed, values)
    if settings.is_saved:
        return
    warmup = config.warmup_fraction if config.warmup_epochs is None else config.warmup_epochs
    if "warmup_lr" in settings.typed and config.warmup_lr != TrainConfig.warmup_lr and not warmup:
        raise UsageError("--warmup-lr has no effect without a warm-up; give --warmup-fraction or --warmup-epochs")
    settings.method.check(config, settings.typed, model)
    if config.method_kwargs and not METHODS[str(config.method)].accepts_kwargs:
        raise UsageError(f"--method-kwargs is for a plugin's method, and the {config.method} method does not accept it")
    with as_usage_error(f"cannot create --opt {config.opt}"):
        info = get_optimizer_info(config.opt.lower().split("_")[-1])
    for name, is_used in (("momentum", info.has_momentum), ("opt_betas", info.has_betas), ("opt_eps", info.has_eps)):
        if name in settings.typed and not is_used:
            raise UsageError(f"--opt {config.opt} does not accept {as_flag(name)}")


def requested_values(preset: Preset, flags: Mapping[str, object]) -> Values:
    """Return what the preset and the flags set, without any defaults. It locates a run before it is resolved."""
    layers = _read_preset(preset) if preset else []
    return _merge([*layers, _Layer(parse_settings(FLAGS, flags, "train"), "train")])


def absolute_paths(values: Values) -> Values:
    """Return the settings that are paths, made absolute, so that a run can be resumed from any directory."""
    paths = {name: Path(values[name]).expanduser() for name in PATH_FLAGS if values.get(name)}
    if "class_map" in paths:
        paths["class_map"] = locate_class_map(values["class_map"], values.get("data_dir"))
    return {name: str(path.resolve()) for name, path in paths.items()}


def initial_description(values: Mapping[str, object], module: nn.Module | None) -> Description:
    """Return the description of the weights that a run starts from. It is empty for a model trained from scratch."""
    checkpoint = values.get("initial_checkpoint")
    if module is None and not (checkpoint or values.get("pretrained")):
        return Description()
    source = str(values.get("model") or DEFAULT_MODEL) if module is None else module
    return read_description(source, str(checkpoint) if checkpoint else None)


def _create_settings(values: Values, module: nn.Module | None) -> Settings:
    """Convert merged values to config objects. Values that belong to another method are dropped."""
    name = _choose_method(values, str(values.get("model")) if module is None else module)
    method = METHODS[name]
    adversary = name if name in ADVERSARIES else "none"
    config = TrainConfig.from_mapping({**values, "method": name, "adversary": adversary})
    own = {key: values[key] for key in method.flags or method.config.flags() if key in values}
    classification = ClassificationConfig.from_mapping(values if method.uses_criterion else {})
    return Settings(config, method.config(**own), classification)


def _choose_method(values: Values, model: str | nn.Module) -> str:
    """Return `--method` if it is set. Otherwise, certifiable models are trained for certificates."""
    method = values.get("method")
    adversary = None if values.get("adversary") == "none" else values.get("adversary")
    if adversary and method not in (None, adversary):
        raise UsageError(f"--adversary {adversary} and --method {method} are two different methods; choose one")
    if method:
        return method
    if not _is_meant_for_certification(model):
        return adversary or "standard"
    if adversary:
        raise UsageError("--adversary is for ordinary models, but this model is trained for certificates")
    return "certified"


def _is_meant_for_certification(model: str | nn.Module) -> bool:
    """Return True for certifiable models, and for any net with distance layers, even if another layer has no rule."""
    if isinstance(model, str):
        architecture = architecture_of(model)
        return bool(get_family(architecture)) or architecture.startswith("linf_ensemble")
    return is_certifiable(unwrap_model(model)) or has_relaxation(model)


def _keep_method_flags(typed: Values, settings: Settings) -> Values:
    """Return the values that the run's method reads, and refuse those of other methods.

    A false or zero value is allowed for a feature of another kind of method, since that feature is indeed off. Among
    the variants of one method, such as the adversaries, it would select a behaviour, so it is refused too.
    """
    accepted = settings.as_dict()
    for name, value in typed.items():
        is_request = value or (value is not None and name in settings.method.flags())
        if is_request and name not in accepted:
            raise UsageError(f"the {settings.config.method} method does not accept {as_flag(name)}")
    return {name: value for name, value in typed.items() if name in accepted}


# Layers


@dataclass(frozen=True)
class _Layer:
    """Parsed settings from one source.

    Attributes:
        values: The settings, by field name.
        origin: The source, for error messages.
        relaxation: If set, the values apply only under this relaxation.
        is_user_file: Whether the source is a YAML file that the user wrote.
    """

    values: Values
    origin: str
    relaxation: str | None = None
    is_user_file: bool = False

    def without(self, names: Mapping[str, object]) -> "_Layer":
        return replace(self, values={name: value for name, value in self.values.items() if name not in names})


def _parse_layers(content: Mapping[str, object], origin: str, is_user_file: bool = False) -> list[_Layer]:
    """Return a preset's layers, lowest first: its `base`, its top-level keys, and a section for each relaxation."""
    values = {key: value for key, value in content.items() if key not in ("base", "expect")}
    base = content.get("base")
    if base is not None and base not in preset_names():
        raise UsageError(f"{origin}: base {base!r} is not a preset{did_you_mean(str(base), preset_names())}")
    sections = []
    for relaxation in RELAXATIONS:
        section = values.get(relaxation)
        if isinstance(section, dict):
            sections.append(_Layer(parse_settings(FLAGS, section, origin), origin, relaxation))
            del values[relaxation]
    top_level = _Layer(parse_settings(FLAGS, values, origin), origin, is_user_file=is_user_file)
    return [*(_read_preset(str(base)) if base else []), top_level, *sections]


def _read_preset(preset: str | os.PathLike) -> list[_Layer]:
    name = os.fspath(preset)
    is_packaged = name in preset_names()
    path = _PRESET_FOLDER / f"{name}.yaml" if is_packaged else Path(name).expanduser()
    if not path.is_file():
        raise UsageError(f"{name} is neither a preset nor a file{did_you_mean(name, preset_names())}")
    content, record = read_settings(path)
    # A run's args.yaml lists every setting, including those that have no effect.
    return _parse_layers(content, str(path), is_user_file=not is_packaged and record is None)


def _merge(layers: list[_Layer], relaxation: str | None = None) -> Values:
    """Merge layers, lowest first. A setting also overrides the alternatives to it in lower layers."""
    merged: Values = {}
    for layer in layers:
        if layer.relaxation not in (None, relaxation):
            continue
        values = _expand_run_folder(layer.values)
        if (
            merged.get("model")
            and values.get("model")
            and _source_file(merged["model"]) != _source_file(values["model"])
        ):
            merged.pop("model_kwargs", None)  # they were meant for another architecture
        if values.get("model_kwargs"):
            values["model_kwargs"] = {**(merged.get("model_kwargs") or {}), **values["model_kwargs"]}
        if "lr" in values:  # lr always has a value, so it takes precedence only by clearing lr_base
            values["lr_base"] = None
        for name, alternative in _ALTERNATIVES.items():
            if values.get(name) is not None:
                merged.pop(alternative, None)
        if values.keys() & {"method", "adversary"}:
            merged.pop("method", None)
            merged.pop("adversary", None)
        if values.get("data_dir") and merged.get("dataset") in DATASETS:  # the folder may hold any data
            del merged["dataset"]
        if values.get("val_split") or values.get("val_data_dir"):
            merged.pop("holdout", None)
        merged |= values
    return merged


def _expand_run_folder(values: Values) -> Values:
    """Return a copy in which a run folder given as the model is spelled as timm expects, and loads its weights."""
    path = saved_path(values["model"]) if values.get("model") else None
    if path is None:
        return dict(values)
    if path.is_file():
        raise UsageError(f"{path} is a file; name its model, and give the file as --initial-checkpoint")
    return {"pretrained": True, **values, "model": f"local-dir:{path}"}


def _source_file(model: str) -> str | None:
    """Return the Python module that defines a timm model. Models from one module accept the same arguments."""
    architecture = architecture_of(model)
    return timm.model_entrypoint(architecture).__module__ if timm.is_model(architecture) else None


def _typed_values(preset_layers: list[_Layer], flags: Values) -> Values:
    """Return the settings that the user wrote: the flags, and the keys of their own YAML file."""
    files = [layer for layer in preset_layers if layer.is_user_file]
    for values in (flags, *(layer.values for layer in files)):
        for name, alternative in _ALTERNATIVES.items():
            has_both = values.get(name) is not None and values.get(alternative) is not None
            if has_both and name != "lr_base":  # timm documents that --lr overrides --lr-base
                raise UsageError(f"{as_flag(alternative)} and {as_flag(name)} are alternatives; give only one")
    written = _merge(files)
    if written.keys() & flags.keys() & set(COMPONENT_FLAGS):  # a flag replaced the component that the file is for
        return flags
    return {name: value for name, value in written.items() if value is not None} | flags


# Defaults


def _default_layers(preset: Preset, explicit: Values, module: nn.Module | None) -> list[_Layer]:
    """Return the layers below the preset: the family's defaults, and the description of the initial weights."""
    name = explicit.get("model")
    if module is None and not name and preset and "model" in explicit:
        raise UsageError(f"the model of {preset} was given as a Python object; pass it to linf_plugins.train again")
    if name and "pretrained" not in explicit and not explicit.get("initial_checkpoint") and _has_weights_tag(name):
        raise UsageError(
            f"{name} names trained weights; add --pretrained (pretrained=True) to start from them, "
            "or --no-pretrained to train from scratch"
        )

    if module is None:
        defaults = _defaults_for_name(name or DEFAULT_MODEL, explicit.get("model_kwargs") or {})
    else:
        defaults = _defaults_for_module(module)
    layers = [layer for content in defaults for layer in _parse_layers(content, "the family's defaults")]
    has_weights = explicit.get("pretrained") or explicit.get("initial_checkpoint")
    if has_weights and _CERTIFIED_DEFAULTS not in defaults:
        layers += _parse_layers(_FINE_TUNING_DEFAULTS, "the defaults for fine-tuning")
    if module is None and not name:
        layers += _default_model_layers(preset, explicit)

    description = initial_description(explicit, module)
    if description.is_recorded:
        known = {"eps": description.eps, "pixel_max": description.pixel_max}
        values = {key: value for key, value in known.items() if value is not None}
        layers.append(_Layer({**values, "domain": description.domain}, "the model's description"))
    return layers


def _default_model_layers(preset: Preset, explicit: Values) -> list[_Layer]:
    """Return the layers that choose a model for a run that names none."""
    if preset or explicit.get("pretrained"):
        return [_Layer({"model": DEFAULT_MODEL}, "train")]
    has_data = "dataset" in explicit or "data_dir" in explicit  # data given as an object sets both to None
    if has_data or explicit.get("initial_checkpoint"):
        return _parse_layers(_SMALL_NET_DEFAULTS, "the default model")
    return _read_preset(DEFAULT_PRESET)


def _has_weights_tag(name: str) -> bool:
    """Return True if a model's name includes a tag or a repository that has weights."""
    if name.startswith("hf-hub:"):
        return True
    if "." not in name or not timm.is_model(name):
        return False
    with as_usage_error(f"cannot create {name}"):
        config = timm.get_pretrained_cfg(name)
    return bool(config and config.has_weights)


def _defaults_for_name(name: str, model_kwargs: Values) -> list[Mapping[str, object]]:
    architecture = architecture_of(name)
    family = get_family(architecture)
    if family is None:
        return []
    if _is_packaged(family.net):
        return [_CERTIFIED_DEFAULTS, family.defaults]
    with torch.random.fork_rng(devices=[]):  # only its layers can tell which packaged family is nearest
        return _defaults_for_module(create_model(architecture, **model_kwargs))


def _defaults_for_module(module: nn.Module) -> list[Mapping[str, object]]:
    """Return the tuned defaults, lowest first. A plugin's family overrides those of the nearest packaged family."""
    family = family_of(bare_model(module))
    if family and _is_packaged(family.net):
        return [_CERTIFIED_DEFAULTS, family.defaults]
    nearest = _nearest_family_defaults(unwrap_model(module))
    if family or nearest:
        return [_CERTIFIED_DEFAULTS, nearest, family.defaults if family else {}]
    # timm's crops and flips are meant for photographs, and a user's own module may take anything.
    return [] if is_from_timm(bare_model(module)) else [_NO_AUGMENTATION]


def _is_packaged(net: type) -> bool:
    return net.__module__.startswith("linf_plugins.models.")


def _nearest_family_defaults(model: nn.Module) -> Mapping[str, object]:
    """Return the defaults of the packaged family that is trained most like this model, or none if there is none."""
    if isinstance(bare_model(model), Ensemble) or not is_certifiable(model):
        return {}
    layers = layers_of(model)
    is_lipschitz = first_interval_layer(layers) == len(layers)
    if has_relaxation(model):
        return PLAIN.defaults if is_lipschitz else HYBRID.defaults
    return GROUP_SORT.defaults if is_lipschitz else RELU.defaults


# Saved runs


def _resolve_saved(run: Run, explicit_layers: list[_Layer], module: nn.Module | None, new_seed: bool) -> Settings:
    """Return the settings that a run started with, and refuse a flag or a preset that contradicts them."""
    record = run.record()
    saved = _create_settings(parse_settings(FLAGS, run.args(), str(run.folder / "args.yaml")), module)
    values = saved.as_dict()
    wanted = _merge(explicit_layers, values.get("relaxation"))
    flags = _keep_method_flags(explicit_layers[-1].values, saved)
    if values["data_dir"] or record.in_python:  # that data replaced the preset's
        wanted.pop("dataset", None)
    changeable = CHANGEABLE_ON_RESUME | ({"seed"} if new_seed else set())
    for name, value in wanted.items():
        is_fixed = name in values and name not in changeable
        if is_fixed and not _agrees(value, values[name]) and value != record.requested.get(name):
            raise UsageError(
                f"{as_flag(name)} was {values[name]} when {run.folder} started, and cannot become {value}; "
                "leave it out, or start a new --experiment"
            )
    changes = {name: value for name, value in wanted.items() if name in changeable}
    if new_seed:
        changes.setdefault("wandb_resume_id", None)
    config = replace(saved.config, **changes | absolute_paths(changes))
    typed = {name: value for name, value in flags.items() if name in changes}
    return replace(saved, config=config, explicit=values | record.requested, typed=typed, is_saved=True)


def _agrees(value: object, saved: object) -> bool:
    """Return True if a requested value is compatible with the saved one. None is compatible with any value."""
    if isinstance(value, dict):
        return value.items() <= (saved if isinstance(saved, dict) else {}).items()
    return value is None or value == saved


# Presets


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESET_FOLDER.glob("*.yaml"))


def presets() -> list[Values]:
    """Return a summary of every preset, as `linf presets` lists them.

    Returns:
        A dict for each preset, with its `name`, `dataset`, `model`, `eps` and `epochs`. `expect` is the accuracy to
        expect and its source, or None if nobody has reported one.

    Examples:
        >>> next(preset for preset in linf_plugins.presets() if preset["name"] == "mnist-hybrid")["expect"]
        '93.09 certified (Zhang et al., ICML 2021)'
    """
    rows = []
    for name in preset_names():
        config = resolve(name, {}).config
        content, _ = read_settings(_PRESET_FOLDER / f"{name}.yaml")
        row = {"name": name, "dataset": config.dataset or SAMPLE_NAME, "model": config.model, "eps": config.eps}
        rows.append({**row, "epochs": config.epochs, "expect": content.get("expect")})
    return rows
