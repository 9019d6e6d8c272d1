"""From whatever names a model to a `Subject`: a module, a factory, a timm name, or a folder of ours or of timm's."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..certification import is_certifiable
from ..data import Source, Split
from ..data.config import KEYS, data_config, taking_pixels
from ..errors import UsageError
from ..layers.logits import ClassLogits
from ..models import TAG_CLASSES, TAG_RADII, Normalized
from ..models.family import family_named
from ..options import read_yaml
from ..runs import Record, Run, architecture_of, create_model, has_fixed_size
from ..runs.creation import load_weights
from ..runs.saved_model import record_beside_weights, saved_config
from .subject import Subject

_FACTORY = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def _packaged_sample() -> Split:
    return Source().for_evaluation(None)


def _called(name: str, kwargs: dict[str, Any]) -> nn.Module:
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
    return model


def _from_timm(name: str, checkpoint: str | None, given: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    size = given.get("input_size")
    sides, channels = (size[1:], size[0]) if size else (given.get("img_size"), given.get("in_chans"))
    if sides and has_fixed_size(name, **kwargs):
        kwargs = {"img_size": sides, **kwargs}
    if channels:
        kwargs = {"in_chans": channels, **kwargs}
    model = create_model(name, pretrained=not checkpoint, checkpoint_path=checkpoint, **kwargs)
    if not checkpoint and model.num_classes != model.pretrained_cfg["num_classes"]:
        raise UsageError(
            f"the weights of {name} have {model.pretrained_cfg['num_classes']} classes, not {model.num_classes}"
        )
    return model


def _from_timms_folder(
    folder: Path, checkpoint: str | None, given: dict[str, Any], kwargs: dict[str, Any]
) -> tuple[nn.Module, dict[str, Any], Record]:
    """The output of timm's train.py: its model, how that took its images, and where they were."""
    args = {key: value for key, value in read_yaml(folder / "args.yaml").items() if value not in (None, "")}
    saved = [path for name in ("model_best", "last") if (path := folder / f"{name}.pth.tar").is_file()]
    if not checkpoint and not saved:
        raise UsageError(f"{folder} is from timm's train.py, but has neither model_best.pth.tar nor last.pth.tar")
    given = {key: args[key] for key in KEYS if key in args} | given
    own = {"num_classes": args.get("num_classes"), "global_pool": args.get("gp"), **args.get("model_kwargs", {})}
    name = str(args["model"])
    model = _from_timm(name, checkpoint or str(saved[0]), {"in_chans": 3} | given, own | kwargs)
    if family_named(architecture_of(name)) and ("mean" in given or "std" in given):  # timm normalised once more
        model = Normalized(model, given.get("mean", [0]), given.get("std", [1]))
    data = {key: args[key] for key in ("data_dir", "dataset", "train_split", "val_split", "class_map") if key in args}
    return model, given, Record.of({"data_dir": args.get("data"), **data}, str(folder / "args.yaml"))


def _record_of(model: nn.Module) -> Record:
    """What a module's weights were made for, if `train` made them or they were loaded from a saved model."""
    inner = model.module if isinstance(model, Normalized) else model
    if isinstance(record := getattr(inner, "made_for", None), Record):
        return record
    config = getattr(inner, "pretrained_cfg", {})
    return record_beside_weights(Path(config["file"])) if config.get("source") == "local-dir" else Record()


def load_subject(
    name: str | nn.Module,
    device: torch.device,
    checkpoint: str | None = None,
    data: dict[str, Any] | None = None,
    images: Callable[[], Split] = _packaged_sample,
    shape: tuple[int, ...] | None = None,
    **kwargs: Any,
) -> Subject:
    """The model with its own weights, or those of `checkpoint`. `data`, `images` and `shape` go to `data_config`."""
    given = {key: value for key, value in (data or {}).items() if value is not None}
    kwargs = {key: value for key, value in kwargs.items() if value is not None}
    run, timms, tag = None, None, ""
    beside = Path(checkpoint).expanduser().parent if checkpoint else None
    if isinstance(name, nn.Module) or (_FACTORY.fullmatch(name) and not Path(name).exists()):
        model = name if isinstance(name, nn.Module) else _called(name, kwargs)
        name, record = name if isinstance(name, str) else type(name).__name__, _record_of(model)
        if checkpoint and beside:
            load_weights(model, checkpoint)
            if not given.keys() & {"input_size", "img_size"}:
                given = saved_config(beside).get("data_config", {}) | given
    else:
        folder = Run(Path(name.removeprefix("local-dir:")).expanduser())
        if folder.started and not folder.finished:
            raise UsageError(
                f"{folder.folder} is an unfinished run; finish it with linf train --resume {folder.folder}"
            )
        if folder.is_timms and not (folder.folder / "config.json").is_file():
            model, given, timms = _from_timms_folder(folder.folder, checkpoint, given, kwargs)
            record = timms
        elif folder.finished or (folder.folder / "config.json").is_file():
            if folder.finished and not checkpoint and not (folder.folder / "model.safetensors").is_file():
                raise UsageError(f"{folder.folder / 'model.safetensors'} is missing")
            run = folder if folder.started else None
            record = run.record() if run else record_beside_weights(folder.folder)
            model = _from_timm(folder.model_name, checkpoint, given, kwargs)
        else:
            model = _from_timm(name, checkpoint, given, kwargs)
            tag = "" if checkpoint else model.pretrained_cfg.get("tag")
            record = Record(eps=TAG_RADII.get(tag))
    if beside and not run and (own := record_beside_weights(beside)).eps is not None:
        record = replace(record, eps=own.eps, domain=own.domain)
    config = data_config(model, given, images, shape)
    return Subject(
        name, ready(model, config, device), config, run, record, bool(run or timms), TAG_CLASSES.get(tag, ())
    )


def ready(model: nn.Module, config: dict[str, Any], device: torch.device) -> nn.Module:
    """As a `Subject` holds it."""
    model = taking_pixels(model, config)
    return (model if is_certifiable(model) else ClassLogits(model)).to(device).eval()
