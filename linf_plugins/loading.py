"""Turn a timm name, a folder, a weights file, a factory or a module into a model with its description.

`open_model` is the only path from a user's argument to a model. It has four steps:

1. `_read_saved` reads the config and the weights that the argument refers to.
2. `_build` creates the module.
3. `_load_and_describe` loads the weights, and attaches the description that came with them.
4. `_apply_overrides` applies the user's flags to that description.
"""

import hashlib
import math
import os
import re
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Self, Unpack

import timm
import torch
from timm.data import resolve_input_data_config
from torch import Tensor, nn

from .certification.propagation import why_not_certifiable
from .data import Split, legacy_record, native_shape
from .data.records import without_holdouts
from .layers import MeanShift
from .models.creation import architecture_of, check_registered, create_model, has_fixed_size, read_hub_config
from .models.description import (
    Description,
    Json,
    add_normalization,
    adopt_description,
    find_unapplied_normalization,
    get_description,
    get_pretrained_cfg,
    is_from_timm,
    note_other_weights,
    revise_training_records,
    set_description,
)
from .models.normalized import Normalized, bare_model, normalizes_input, unwrap_model
from .models.recognition import has_changed_weights, recognize_weights, remember_weights, with_records_of_fine_tunes
from .runs import Run
from .runs.saved_model import check_config_matches_weights, config_description, config_from_args, read_config
from .runs.weights import Weights
from .utils.errors import UsageError, as_usage_error
from .utils.keywords import ModelSettings
from .utils.logits import ClassLogits, count_classes
from .utils.modules import choose_device, device_of
from .utils.options import Options, as_flag, flag
from .utils.system import import_user_module, search_working_directory
from .utils.values import ListOf, integer, is_path, keywords, number, one_of, side

Model = str | os.PathLike | nn.Module
_FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


@dataclass(frozen=True)
class ModelConfig(Options):
    """How a model is built and how its input is preprocessed. Each setting overrides the model's description."""

    model_kwargs: dict[str, Any] | None = flag(None, keywords, "KEY=VALUE arguments of the model, such as depth=3")
    num_classes: int | None = flag(None, integer(2, 10**7), "number of classes (default: from the weights or the data)")
    img_size: int | None = flag(
        None, side, "image side (default: from the model, or for a new certifiable model from the data)"
    )
    in_chans: int | None = flag(None, integer(1, 8192), "image channels: 1 or 3, or any number for tensors")
    input_size: list[int] | None = flag(None, ListOf(side, 3), "image channels, height and width")
    mean: list[float] | None = flag(
        None, ListOf(number(-math.inf)), "normalisation mean (default: from the model, or measured for a new one)"
    )
    std: list[float] | None = flag(None, ListOf(number()), "normalisation std (default: as for --mean)")
    crop_pct: float | None = flag(None, number(0.01, 2), "fraction of the image that evaluation's centre crop keeps")
    interpolation: str | None = flag(
        None, one_of("nearest", "bilinear", "bicubic", "lanczos"), "interpolation for resizing in evaluation"
    )


@dataclass(frozen=True)
class LoadedModel:
    """A model together with its description and its origin."""

    name: str
    model: Any
    """The bare model, without wrappers for normalisation, compilation or DDP. This is what a run saves."""
    description: Description
    config: ModelConfig = field(default_factory=ModelConfig)
    run: Run | None = None
    """The run that produced the weights, from this package or from timm."""
    files: tuple[Path, ...] = ()
    """The files that were read, apart from those of `run`."""
    is_mid_training: bool = False
    """Whether the running means are still those of a relaxation."""
    is_normalization_unknown: bool = False
    """Whether the weights file may have been separated from the `config.json` that holds its mean and std."""

    @cached_property
    def on_pixels(self) -> nn.Module:
        """The model with its input normalisation prepended, so that it accepts unnormalised input."""
        return add_normalization(self.model, self.description)

    @cached_property
    def why_not_certifiable(self) -> str | None:
        """The reason that `certify` refuses the model, or None. This puts the model in evaluation mode."""
        return why_not_certifiable(self.on_pixels.eval())

    @cached_property
    def network(self) -> nn.Module:
        """The module that evaluation runs. It accepts unnormalised input, and returns a tensor of logits."""
        return ClassLogits(self.on_pixels).eval() if self.why_not_certifiable else self.on_pixels

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @property
    def example(self) -> Tensor:
        """A batch of one input, all zeros."""
        return torch.zeros(1, *self.description.input_size or (), device=self.device)

    @cached_property
    def num_classes(self) -> int:
        return count_classes(self.model, self.example)

    @property
    def label(self) -> str:
        """A short name for tables and figures. For a folder, it does not include the parent folders."""
        if self.run:
            return self.run.folder.resolve().name
        path = saved_path(self.name)
        return path.resolve().name if path and path.is_dir() else self.name

    @cached_property
    def identity(self) -> str:
        """A hash of the weights, the architecture and the description."""
        digest = hashlib.sha256(f"{self.config} {self.description} {self.model}".encode(errors="replace"))
        for value in self.model.state_dict().values():
            if isinstance(value, Tensor):
                digest.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @property
    def history(self) -> list[dict[str, float]]:
        """A row for each epoch, if this package trained the model."""
        return self.run.summary() if self.run and self.run.started else []

    def described(self, **changes: Any) -> Self:
        """Return a copy with a changed description. The module is shared."""
        return replace(self, description=self.description.with_changes(**changes))

    def sized_for(self, split: Split) -> Self:
        """Return a copy whose input size is known. The data's shape is used if the description fixes none."""
        size = self.description.input_size
        if size is None:
            channels, *sides = native_shape(split, self.config.img_size)
            return self.described(input_size=(self.config.in_chans or channels, *sides))
        shape = split.shape or ()
        if self.description.is_recorded or not is_from_timm(self.model) or len(shape) != 3 or len(size) != 3:
            return self
        # Arrays are preprocessed already, so timm's default size and crop apply only if the model needs them.
        if not (self.model.pretrained_cfg.get("fixed_input_size") or self.config.input_size or self.config.img_size):
            size = (size[0], *shape[1:])
        is_uncropped = list(size[1:]) == list(shape[1:]) and self.config.crop_pct is None
        return self.described(input_size=size, crop_pct=1.0 if is_uncropped else self.description.crop_pct)

    def check_weights(self) -> None:
        """Refuse weights whose predictions would be meaningless. They may still be a valid start for training."""
        if self.is_mid_training:
            raise UsageError(
                f"{self.files[0]} is from the middle of training, when its running means are not those of the exact "
                "network; give model_best.pth.tar, or finish the run with linf train --resume"
            )
        if self.is_normalization_unknown:
            raise UsageError(
                f"{self.files[0]} does not say how its input was normalised; put it back beside its config.json, or "
                "give --mean and --std (0 and 1 for none)"
            )
        for name, weight in self.model.named_parameters():
            if weight.isnan().any():
                raise UsageError(f"the model's {name} holds NaN, so its predictions are meaningless")
        requested = self.config.num_classes or (self.config.model_kwargs or {}).get("num_classes")
        if requested and is_from_timm(self.model) and not self.files:  # timm has put a random head on its weights
            trained = self.model.pretrained_cfg["num_classes"]
            if requested != trained:
                raise UsageError(f"the weights of {self.name} have {trained} classes, not {requested}")


def saved_path(source: Model) -> Path | None:
    """Return the run folder, saved model or weights file that `source` names, if it names one."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(os.fspath(source).removeprefix("local-dir:")).expanduser()
    is_saved = path.is_file() or any((path / name).is_file() for name in ("config.json", "args.yaml"))
    return path if is_saved else None


def is_factory(source: Model) -> bool:
    """Return True if `source` has the form `package.module:factory`."""
    return isinstance(source, str) and bool(_FACTORY.fullmatch(source)) and not Path(source).exists()


# Step 1: read what is saved


@dataclass(frozen=True)
class _Saved:
    """What is stored on disk for a model argument and its checkpoint."""

    config: Json
    """Laid out like `config.json`. It is empty if nothing is known."""
    weights: Weights | None
    """None if timm loads the weights itself, or if there are none."""
    folder: Path | None
    """The folder that the argument names."""
    is_weights_file: bool
    """Whether the architecture has to come from `config`, because timm cannot resolve the argument."""


def _read_folder(folder: Path, has_checkpoint: bool) -> tuple[Json, Path | None]:
    """Return a folder's config, and its weights file if timm cannot load the folder directly."""
    run = Run(folder)
    if run.started and not run.finished:
        raise UsageError(f"{folder} is an unfinished run; finish it with linf train --resume {folder}")
    if run.is_timm_run and not (folder / "config.json").is_file():
        file = next((path for path in (run.best_path, run.checkpoint_path) if path.is_file()), None)
        if not (file or has_checkpoint):
            raise UsageError(f"{folder} is from timm's train.py, but has neither model_best.pth.tar nor last.pth.tar")
        return config_from_args(run.args()), file
    config = read_config(folder)
    if not has_checkpoint:
        if run.started and not run.model_path.is_file():
            raise UsageError(f"{run.model_path} is missing")
        check_config_matches_weights(folder, config)
    return config, None


def _add_legacy_record(config: Json, folder: Path | None) -> Json:
    """Add a record of the training data to the config of a run that is older than such records."""
    if not (config and folder and Run(folder).started):
        return config
    run = Run(folder)
    description = config_description(config)
    if description.training_data or not description.is_recorded:
        return config
    if run.imported or run.args().get("holdout_by") != "position":
        return config
    record = run.record()
    training_data = legacy_record(run.args(), record.data_fingerprint, record.in_python)
    entries = replace(description, training_data=training_data).as_pretrained_cfg()
    return config | {"pretrained_cfg": config.get("pretrained_cfg", {}) | {"notes": entries["notes"]}}


def _read_saved(source: Model, checkpoint: str | os.PathLike | None) -> _Saved:
    if not (isinstance(source, nn.Module) or is_path(source)):
        raise UsageError(f"a model is a timm name, a run folder or an nn.Module, not a {type(source).__name__}")
    path = saved_path(source)
    folder = path if path and path.is_dir() else None
    config, own_file = _read_folder(folder, bool(checkpoint)) if folder else ({}, path)
    file = Path(checkpoint).expanduser() if checkpoint else own_file
    weights = Weights.read(file) if file else None
    if weights and weights.config:
        config = _add_legacy_record(weights.config, weights.folder)
    else:
        config = _add_legacy_record(config, folder)
    return _Saved(config, weights, folder, is_weights_file=own_file is not None)


def recover_descriptions(model: nn.Module) -> None:
    """Describe each part of a module that timm loaded from a folder of an earlier format, or has known weights.

    Weights that have changed since they were described may have been trained on anything, so they lose their holdouts.
    They may also have been averaged with a fine-tune's, so they count as trained on its data.
    """
    for part in model.modules():
        cfg = get_pretrained_cfg(part)
        if cfg.get("source") != "local-dir":
            continue
        folder = Path(cfg["file"])
        config = {"pretrained_cfg": cfg} if Description.from_pretrained_cfg(cfg).is_recorded else read_config(folder)
        config = _add_legacy_record(config, folder)
        if config and config.get("pretrained_cfg") is not cfg:
            adopt_description(part, config)
    recognize_weights(model)
    if has_changed_weights(model):
        revise_training_records(model, lambda record: without_holdouts(with_records_of_fine_tunes(record)))


def read_description(source: Model, checkpoint: str | os.PathLike | None = None) -> Description:
    """Return the description that comes with a model's weights, without building the model."""
    saved = _read_saved(source, checkpoint)
    if saved.config:
        return config_description(saved.config)
    if isinstance(source, nn.Module):
        recover_descriptions(source)
        return get_description(source)
    name = os.fspath(source)
    if saved.weights or is_factory(source):
        return Description()
    if name.startswith(("hf-hub:", "hf_hub:")):
        return config_description(read_hub_config(name))
    check_registered({"architecture": architecture_of(name)}, name)
    with as_usage_error(f"cannot create {name}"):
        cfg = timm.get_pretrained_cfg(name)
    return Description.from_pretrained_cfg(cfg.to_dict() if cfg else {})


# Step 2: build the module


def _call_factory(name: str, config: ModelConfig) -> tuple[nn.Module, Path]:
    """Return the module from `package.module:factory`, and the file that defines the factory.

    The current folder is searched too. An exception in the user's code keeps its traceback.
    """
    module_name, _, attribute = name.partition(":")
    kwargs = {"num_classes": config.num_classes} if config.num_classes else {}
    kwargs |= config.model_kwargs or {}
    module = import_user_module(module_name)
    try:
        factory: object = reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise UsageError(f"{module_name} has nothing named {attribute}") from None
    with search_working_directory():  # the factory may import its neighbours
        model = factory(**kwargs) if callable(factory) and not isinstance(factory, nn.Module) else factory
    if not isinstance(model, nn.Module):
        raise UsageError(f"{name} must return an nn.Module, but returns a {type(model).__name__}")
    return model, Path(getattr(module, "__file__", None) or module_name)


def _saved_model_args(name: str, saved: Json) -> Json:
    """Return the arguments that the saved weights were built with, if they are for the architecture `name`."""
    if "architecture" not in saved or architecture_of(saved["architecture"]) != architecture_of(name):
        return {}
    size = saved.get("pretrained_cfg", {}).get("input_size")
    return {"img_size": size[1:] if size and has_fixed_size(name) else None, **saved.get("model_args", {})}


def _requested_model_args(name: str, config: ModelConfig) -> Json:
    """Return the arguments for `timm.create_model` that the user's flags ask for."""
    channels, *sides = config.input_size or (config.in_chans, config.img_size, config.img_size)
    args: Json = {"num_classes": config.num_classes, "in_chans": channels}
    if all(sides) and has_fixed_size(name):
        args["img_size"] = sides
    return {key: value for key, value in args.items() if value is not None} | (config.model_kwargs or {})


def _create_with_timm(name: str, saved: _Saved, config: ModelConfig, pretrained: bool, kwargs: Json) -> nn.Module:
    timm_name = f"local-dir:{saved.folder}" if saved.folder else name
    if saved.is_weights_file:
        if "architecture" not in saved.config:
            raise UsageError(f"{name} does not say what model it is for; name the model, and give it as --checkpoint")
        timm_name = saved.config["architecture"]
    saved_args = _saved_model_args(timm_name, saved.config)
    if saved_args:
        check_registered(saved.config | {"architecture": architecture_of(timm_name)}, name)
    args = saved_args | kwargs | _requested_model_args(timm_name, config)
    weights_file = saved.weights.path if saved.weights and saved_args else None
    return create_model(timm_name, weights_file, pretrained=pretrained and not saved.weights, **args)


def _build(
    source: Model, saved: _Saved, config: ModelConfig, pretrained: bool, kwargs: Json
) -> tuple[nn.Module, list[Path]]:
    """Return the module, and the source files that define it."""
    if isinstance(source, nn.Module):
        for key in ("model_kwargs", "num_classes"):
            if getattr(config, key):
                raise UsageError(f"{type(source).__name__} is built already, so it takes no {as_flag(key)}")
        return unwrap_model(source), []
    if is_factory(source):
        model, file = _call_factory(os.fspath(source), config)
        return model, [file]
    return _create_with_timm(os.fspath(source), saved, config, pretrained, kwargs), []


# Steps 3 and 4: load the weights, and describe the model


def _load_and_describe(model: nn.Module, saved: _Saved, config: ModelConfig, pretrained: bool) -> Description:
    bare = bare_model(model)
    recover_descriptions(bare)
    weights = saved.weights if pretrained else None
    normalization = weights.load_into(bare) if weights else {}
    if weights:
        weights.describe(bare, saved.config)
        if not weights.config:  # a folder's description may belong to other weights than the checkpoint's
            note_other_weights(bare)
        recognize_weights(bare)
    elif saved.config:
        adopt_description(bare, saved.config)
    description = replace(get_description(model), **normalization)

    if normalizes_input(bare) and not isinstance(model, Normalized):
        # timm's train.py may have normalised the images before the model's own normalisation.
        saved_cfg = saved.config.get("pretrained_cfg", {})
        description = replace(description, **{key: saved_cfg[key] for key in ("mean", "std") if key in saved_cfg})
    knows_normalization = saved.config or config.mean or config.std or normalization or normalizes_input(model)
    if weights and weights.is_checkpoint and not knows_normalization:
        raise UsageError(
            f"{weights.path} is from an earlier release, and is outside its run folder, so its normalisation is not "
            "known; use the file inside its run folder, or give --mean and --std"
        )
    if normalization:
        set_description(bare, description)
    has_own_description = (weights.config and not weights.is_mid_training) if weights else (pretrained and saved.config)
    if has_own_description and description.is_recorded:
        remember_weights(bare, description)
    return description


def _apply_overrides(description: Description, model: nn.Module, config: ModelConfig, name: str) -> Description:
    overrides = {key: getattr(config, key) for key in ("mean", "std", "crop_pct", "interpolation")}
    overrides = {key: value for key, value in overrides.items() if value}
    for key in ("mean", "std"):
        if key in overrides and normalizes_input(model):
            raise UsageError(f"{name} normalises its own input with saved values, so it takes no {as_flag(key)}")
    size = config.input_size or description.input_size
    if size and len(size) == 3:
        if not config.input_size:
            size = (config.in_chans or size[0], config.img_size or size[1], config.img_size or size[2])
        if is_from_timm(bare_model(model)):
            with as_usage_error(f"{name} does not accept this input size or normalisation"):
                resolve_input_data_config(bare_model(model), {**overrides, "input_size": size})
    return replace(description, input_size=size, **overrides)


def _check_normalization_is_known(description: Description, model: nn.Module, config: ModelConfig, name: str) -> None:
    """Refuse a wrapper, such as a moving average, around a model that was trained on normalised input."""
    if description.is_recorded or config.mean or config.std:
        return
    part = find_unapplied_normalization(model)
    if part:
        raise UsageError(
            f"{name} contains a model that was trained with mean {part.mean} and std {part.std}; give those as "
            f"mean and std, or mean 0 and std 1 if {name} normalises its input itself"
        )


def open_model(
    source: Model,
    config: ModelConfig | None = None,
    checkpoint: str | os.PathLike | None = None,
    pretrained: bool = True,
    **kwargs: object,
) -> LoadedModel:
    """Return a model with its own weights or those of `checkpoint`, and with their description.

    If `pretrained` is False, no weights are loaded. `kwargs` are passed to `timm.create_model`.
    """
    config = config or ModelConfig()
    saved = _read_saved(source, checkpoint)
    name = type(source).__name__ if isinstance(source, nn.Module) else os.fspath(source)
    model, code_files = _build(source, saved, config, pretrained, kwargs)
    description = _load_and_describe(model, saved, config, pretrained)
    if not (pretrained or checkpoint or isinstance(source, nn.Module)):  # new weights have seen no data
        description = replace(description, training_data=None)
    _check_normalization_is_known(description, model, config, name)
    description = _apply_overrides(description, model, config, name)

    bare = bare_model(model)
    run = Run(saved.folder) if saved.folder and (saved.folder / "args.yaml").is_file() else None
    if not saved.weights:
        return LoadedModel(name, bare, description, config, run, tuple(code_files))
    has_running_means = any(isinstance(layer, MeanShift) for layer in bare.modules())
    is_mid_training = saved.weights.is_mid_training and has_running_means
    knows_normalization = saved.config or description.is_recorded or config.mean or config.std
    is_unknown = saved.weights.may_need_config and not (knows_normalization or normalizes_input(model))
    files = (saved.weights.path, *code_files)
    return LoadedModel(name, bare, description, config, run, files, is_mid_training, is_unknown)


def load_model(
    model: Model,
    *,
    checkpoint: str | os.PathLike | None = None,
    device: str | None = None,
    **settings: Unpack[ModelSettings],
) -> nn.Module:
    """Load a trained model as a module that accepts pixels in [0, 1] and is in evaluation mode.

    The module carries its description, from which `certify`, `evaluate`, `prune` and `predict` take their defaults.

    Args:
        model: Any form that `evaluate` accepts: a run folder, a saved model, a weights file, a timm name with
            pretrained weights, `package.module:factory`, or an `nn.Module`, which is used in place.
        checkpoint: A weights file to load into the model.
        device: The device to move the model to. By default it is loaded on the CPU, and a module stays where it is.
        **settings: Overrides of the description: `model_kwargs`, `num_classes`, `img_size`, `in_chans`, `input_size`,
            `mean`, `std`, `crop_pct` and `interpolation`, as in `linf eval`.

    Returns:
        The model, with its input normalisation prepended if it needs one. A model that was trained on another
        `domain` accepts input in that domain.

    Examples:
        >>> model = linf_plugins.load_model("linf_dist_tiny.e01_fmnist")
        >>> model.training, linf_plugins.certify(model, torch.rand(2, 1, 28, 28)).certified.shape
        (False, torch.Size([2]))
    """
    config = ModelConfig.from_keywords(settings, "load_model")
    target = choose_device(device) if device else None
    with torch.inference_mode(False):  # attacks need gradients through the weights
        loaded = open_model(model, config, checkpoint)
        loaded.check_weights()
        if loaded.description != get_description(loaded.model):
            set_description(loaded.model, loaded.description)
        return loaded.on_pixels.to(target).eval()
