"""`open_model`: the only code that turns a name, a folder, a checkpoint, a factory or a module into a model."""

import hashlib
import importlib
import math
import os
import re
import sys
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

import torch
from timm.data import resolve_input_data_config
from torch import Tensor, nn

from .certification.propagation import why_not_certifiable
from .data import Split, own_shape
from .layers import MeanShift
from .models import Description
from .models.creation import architecture_of, create_model, has_fixed_size
from .models.description import DESCRIPTION_KEYS, add_normalization, get_description, is_from_timm, set_description
from .models.normalized import Normalized, bare_model, normalizes_input, unwrap_model
from .runs import Run
from .runs.saved_model import config_from_args, read_config
from .runs.weights import Weights
from .utils.errors import UsageError, as_usage_error
from .utils.logits import ClassLogits, count_classes
from .utils.modules import device_of
from .utils.options import Options, as_flag, flag
from .utils.values import ListOf, integer, is_path, keywords, number, one_of, side

Model = str | os.PathLike | nn.Module
_FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


@dataclass(frozen=True)
class ModelConfig(Options):
    """How a model is built, and how it takes its images. Each setting overrides what the model says of itself."""

    model_kwargs: dict[str, Any] | None = flag(None, keywords, "KEY=VALUE arguments of the model, such as depth=3")
    num_classes: int | None = flag(None, integer(2, 10**7), "by default the weights', or in training the data's")
    img_size: int | None = flag(None, side, "by default the model's, or for a new certifiable one the data's")
    in_chans: int | None = flag(None, integer(1, 8192), "1 or 3, unless the data is given as tensors")
    input_size: list[int] | None = flag(None, ListOf(side, 3), "channels, height and width")
    mean: list[float] | None = flag(
        None, ListOf(number(-math.inf)), "by default the model's, or measured for a new one"
    )
    std: list[float] | None = flag(None, ListOf(number()), "as for --mean")
    crop_pct: float | None = flag(None, number(0.01, 2), "the centre crop at evaluation")
    interpolation: str | None = flag(
        None, one_of("nearest", "bilinear", "bicubic", "lanczos"), "resizing at evaluation"
    )


@dataclass(frozen=True)
class LoadedModel:
    name: str
    model: Any
    """The bare model: what a run saves."""
    description: Description
    config: ModelConfig = field(default_factory=ModelConfig)
    run: Run | None = None
    """The run that made the weights, ours or timm's."""
    files: tuple[Path, ...] = ()
    """What it was read from, besides a run's own files."""
    is_mid_training: bool = False
    """If so, its running means are those of a relaxation."""

    @cached_property
    def on_pixels(self) -> nn.Module:
        """The network behind its normalisation."""
        return add_normalization(self.model, self.description)

    @cached_property
    def why_not_certifiable(self) -> str | None:
        """Of a network in evaluation mode."""
        return why_not_certifiable(self.on_pixels.eval())

    @cached_property
    def network(self) -> nn.Module:
        """What evaluation runs: it takes [0, 1], and returns a tensor of logits."""
        return ClassLogits(self.on_pixels).eval() if self.why_not_certifiable else self.on_pixels

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @property
    def example(self) -> Tensor:
        """A batch of one input."""
        return torch.zeros(1, *self.description.input_size or (), device=self.device)

    @cached_property
    def num_classes(self) -> int:
        return count_classes(self.model, self.example)

    @property
    def label(self) -> str:
        return self.run.folder.resolve().name if self.run else self.name

    @cached_property
    def identity(self) -> str:
        """A hash of its weights, and of how it was built."""
        digest = hashlib.sha256(f"{self.config} {self.description} {self.model}".encode(errors="replace"))
        for value in self.model.state_dict().values():
            if isinstance(value, Tensor):
                digest.update(value.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @property
    def history(self) -> list[dict[str, float]]:
        """A row for each epoch, if it was trained here."""
        return self.run.summary() if self.run and self.run.started else []

    def described(self, **changes: Any) -> "LoadedModel":
        return replace(self, description=replace(self.description, **changes))

    def sized_for(self, split: Split) -> "LoadedModel":
        """With its input's size settled. Only a model that this package has not described looks at the data."""
        size, config, shape = self.description.input_size, self.config, split.shape
        if size is None:
            channels, *sides = own_shape(split, config.img_size)
            return self.described(input_size=(config.in_chans or channels, *sides))
        if self.description.is_recorded or not is_from_timm(self.model) or len(shape or ()) != 3 or len(size) != 3:
            return self
        # Arrays have been prepared already, so timm's usual size and crop are for a model that needs them.
        sides = list((shape or ())[1:])
        if not (self.model.pretrained_cfg.get("fixed_input_size") or config.input_size or config.img_size):
            size = (size[0], *sides)
        is_uncropped = list(size[1:]) == sides and config.crop_pct is None
        return self.described(input_size=size, crop_pct=1.0 if is_uncropped else self.description.crop_pct)


def saved_path(source: Model) -> Path | None:
    """The run folder, saved model or checkpoint that `source` names, if it names one."""
    if not is_path(source):
        return None
    path = Path(os.fspath(source).removeprefix("local-dir:")).expanduser()  # type: ignore[arg-type]
    is_saved = path.is_file() or any((path / name).is_file() for name in ("config.json", "args.yaml"))
    return path if is_saved else None


def is_factory(source: Model) -> bool:
    return isinstance(source, str) and bool(_FACTORY.fullmatch(source)) and not Path(source).exists()


def _from_factory(name: str, kwargs: dict[str, Any]) -> tuple[nn.Module, Path]:
    """`package.module:factory`, looked for in the current folder too. An exception in its code is left as it is."""
    module_name, _, attribute = name.partition(":")
    sys.path.insert(0, here := os.fspath(Path.cwd()))
    try:
        importlib.invalidate_caches()
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError as error:
            raise UsageError(f"cannot import {module_name} for {name}: {error}") from error
        try:
            factory: Any = reduce(getattr, attribute.split("."), module)
        except AttributeError:
            raise UsageError(f"{module_name} has nothing named {attribute}") from None
        model = factory(**kwargs) if callable(factory) and not isinstance(factory, nn.Module) else factory
    finally:
        sys.path.remove(here)
    if not isinstance(model, nn.Module):
        raise UsageError(f"{name} must give an nn.Module, but gives a {type(model).__name__}")
    return model, Path(getattr(module, "__file__", None) or module_name)


def _from_timm(name: str, config: ModelConfig, saved: dict[str, Any], pretrained: bool, **kwargs: Any) -> nn.Module:
    """The arguments that saved weights were built with count, unless the config has others."""
    if "architecture" in saved and architecture_of(saved["architecture"]) == architecture_of(name):
        size = saved.get("pretrained_cfg", {}).get("input_size")
        kwargs = {
            "img_size": size[1:] if size and has_fixed_size(name) else None,
            **saved.get("model_args", {}),
            **kwargs,
        }
    channels, *sides = config.input_size or (config.in_chans, *[config.img_size] * 2)
    given = {"num_classes": config.num_classes, "in_chans": channels}
    if all(sides) and has_fixed_size(name):
        given["img_size"] = sides  # type: ignore[assignment]
    kwargs |= {key: value for key, value in given.items() if value is not None} | (config.model_kwargs or {})
    return create_model(name, pretrained=pretrained, **kwargs)


def _open_folder(path: Path, has_checkpoint: bool) -> tuple[dict[str, Any], Path | None]:
    """The folder's config, and its file of weights if timm cannot load the folder as it is."""
    run = Run(path)
    if run.started and not run.finished:
        raise UsageError(f"{path} is an unfinished run; finish it with linf train --resume {path}")
    if (path / "config.json").is_file() or not run.is_timms:
        if run.started and not has_checkpoint and not (path / "model.safetensors").is_file():
            raise UsageError(f"{path / 'model.safetensors'} is missing")
        return read_config(path), None
    files = [file for file in (run.best_path, run.checkpoint_path) if file.is_file()]
    if not (files or has_checkpoint):
        raise UsageError(f"{path} is from timm's train.py, but has neither model_best.pth.tar nor last.pth.tar")
    return config_from_args(run.args()), next(iter(files), None)


def _adopt(network: Any, saved: dict[str, Any]) -> None:
    """Make the network carry the description that came with its weights."""
    cfg = {"label_names": saved.get("label_names"), "notes": None}
    cfg |= {key: value for key, value in saved.get("pretrained_cfg", {}).items() if key in DESCRIPTION_KEYS and value}
    network.pretrained_cfg = getattr(network, "pretrained_cfg", {}) | cfg


def _migrate(model: nn.Module) -> None:
    """For the parts of a module that timm itself loaded from a folder, perhaps of an earlier format."""
    for part in model.modules():
        cfg = getattr(part, "pretrained_cfg", {})
        is_undescribed = cfg.get("source") == "local-dir" and not Description.from_pretrained_cfg(cfg).is_recorded
        if is_undescribed and (saved := read_config(Path(cfg["file"]))):
            _adopt(part, saved)


def _overridden(description: Description, model: nn.Module, config: ModelConfig, name: str) -> Description:
    network = bare_model(model)
    given = {key: value for key in ("mean", "std", "crop_pct", "interpolation") if (value := getattr(config, key))}
    if normalizes_input(model) and (key := next(iter(given.keys() & {"mean", "std"}), None)):
        raise UsageError(f"{name} normalises its own input, and its weights say how, so it takes no {as_flag(key)}")
    size = config.input_size or description.input_size
    if size and len(size) == 3 and not config.input_size:
        size = (config.in_chans or size[0], *([config.img_size] * 2 if config.img_size else size[1:]))
    if is_from_timm(network) and size and len(size) == 3:
        with as_usage_error(f"{name} does not take such images"):
            resolve_input_data_config(network, {**given, "input_size": size})
    return replace(description, input_size=size, **given)


def open_model(
    source: Model, config: ModelConfig | None = None, checkpoint: Any = None, pretrained: bool = True, **kwargs: Any
) -> LoadedModel:
    """A model with its own weights, or those of `checkpoint`, and their description.

    Without `pretrained`, a name or a folder gives only the architecture. `kwargs` go to `timm.create_model`.
    """
    if not (isinstance(source, nn.Module) or is_path(source)):
        raise UsageError(f"a model is a timm name, a run folder or an nn.Module, not a {type(source).__name__}")
    config, path = config or ModelConfig(), saved_path(source)
    name = type(source).__name__ if isinstance(source, nn.Module) else os.fspath(source)
    saved, own_file = _open_folder(path, bool(checkpoint)) if path and path.is_dir() else ({}, path)
    file = Path(checkpoint).expanduser() if checkpoint else own_file
    weights = Weights.read(file) if file else None
    saved = (weights and weights.config) or saved
    files = [file] if file else []

    if isinstance(source, nn.Module):
        if key := next((key for key in ("model_kwargs", "num_classes") if getattr(config, key)), None):
            raise UsageError(f"{name} is built already, so it takes no {as_flag(key)}")
        model = unwrap_model(source)
    elif is_factory(source):
        classes = {"num_classes": config.num_classes} if config.num_classes else {}
        model, code = _from_factory(name, classes | (config.model_kwargs or {}))
        files.append(code)
    elif own_file:
        if "architecture" not in saved:
            raise UsageError(f"{name} does not say what model it is for; name the model, and give it as --checkpoint")
        model = _from_timm(saved["architecture"], config, saved, pretrained=False, **kwargs)
    else:
        model = _from_timm(f"local-dir:{path}" if path else name, config, saved, pretrained and not weights, **kwargs)

    network = bare_model(model)
    _migrate(network)
    normalization = weights.load_into(network) if weights and pretrained else {}
    if saved:
        _adopt(network, saved)
    description = replace(get_description(model), **normalization)
    if normalizes_input(network) and not isinstance(model, Normalized):  # timm's train.py may normalise once more
        description = replace(
            description, **{k: v for k, v in saved.get("pretrained_cfg", {}).items() if k in ("mean", "std")}
        )
    if weights and pretrained and not (saved or config.mean or config.std or normalization or normalizes_input(model)):
        _check_is_timms_usual(weights)
    if normalization:
        set_description(network, description)
    run = Run(path) if path and (path / "args.yaml").is_file() else None
    loaded = LoadedModel(name, network, _overridden(description, model, config, name), config, run, tuple(files))
    return replace(loaded, is_mid_training=bool(weights and weights.is_mid_training and _has_means(network)))


def _has_means(network: nn.Module) -> bool:
    return any(isinstance(layer, MeanShift) for layer in network.modules())


def _check_is_timms_usual(weights: Weights) -> None:
    if weights.is_ours:
        raise UsageError(
            f"{weights.path} is from an earlier release, and has left its run, so its normalisation is not known; "
            "give it where it lies in its run folder, or give --mean and --std"
        )
