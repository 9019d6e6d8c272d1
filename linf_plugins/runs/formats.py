"""Format versions and their migrations. A file is migrated as it is read, and is never rewritten."""

import json
from pathlib import Path
from typing import Any

from ..models import Description
from ..models.family import get_family
from ..models.pretrained import CLASS_NAMES, SAMPLE_NAME
from ..utils import files
from ..utils.errors import UsageError
from ..utils.files import read_yaml

FORMAT_VERSION = 2


def as_json(content: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    files.write_text(path, as_json(content))


def versioned(path: Path, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UsageError(f"{path} was not written by linf: it has no format_version")
    if content["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {content['format_version']}; upgrade linf-plugins to read it")
    return content


def read_json(path: Path) -> dict[str, Any]:
    return versioned(path, files.read_json(path))


_IN_EVERY_FIRST_ARGS = {"adversary", "pixel_eps", "relaxed_fraction", "remode", "ce_end", "workers"}
_AS_VERSION_1_RAN = {"head_lr": 1.0, "balance_classes": False}
"""For keys that its `args.yaml` may lack."""
_OBJECTS = {"model": "model", "dataset": "train_data", "val_data_dir": "val_data"}


def migrated_args(args: dict[str, Any]) -> dict[str, Any]:
    """An `args.yaml`. Any other file of settings comes back as it is."""
    if "format_version" in args or not args.keys() >= _IN_EVERY_FIRST_ARGS:
        return args
    args = _AS_VERSION_1_RAN | {key: value for key, value in args.items() if key not in ("pin_mem", "sched_on_updates")}
    in_python = [key for key in _OBJECTS if str(args.get(key)).startswith("<")]  # such as <TensorDataset>
    args |= dict.fromkeys(in_python)
    if args["holdout"]:  # it won over these
        args |= {"val_split": None, "val_data_dir": None}
    if args.get("method") in ("pixel", "pyramid", "universal-pyramid", "random-pixel", "random-pyramid"):
        args["adversary"] = args["method"]
    return {**args, "format_version": 2, "record": {"in_python": [_OBJECTS[key] for key in in_python]}}


def _first_args(folder: Path) -> dict[str, Any]:
    """Empty unless the folder is a run of version 1."""
    args = read_yaml(folder / "args.yaml") if (folder / "args.yaml").is_file() else {}
    return {} if (migrated := migrated_args(args)) is args else migrated


def _trained_on(args: dict[str, Any], is_imported: bool) -> str | None:
    if not args or "train_data" in args["record"]["in_python"]:
        return None
    if named := args["dataset"] or (args["data_dir"] and Path(args["data_dir"]).name.removesuffix(".npz")):
        return named
    return None if is_imported else SAMPLE_NAME


def migrated_config(config: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A `config.json`. Version 1 kept parts of the description in other keys, and the rest in `args.yaml`."""
    args, cfg = _first_args(folder), config.get("pretrained_cfg") or config.get("data_config") or {}
    if Description.from_pretrained_cfg(cfg).is_recorded or not (args or "linf_plugins" in config):
        return config
    known = {
        key: source[key]
        for source in (config.get("linf_plugins", {}), args)
        for key in ("eps", "domain")
        if key in source
    }
    dataset = _trained_on(
        args, is_imported=not (folder / "last.pth.tar").exists() and "keep" in (args.get("model_kwargs") or {})
    )
    names = config.get("label_names")
    if dataset == SAMPLE_NAME and config.get("num_classes", 10) == 10:
        names = names or CLASS_NAMES["fashion-mnist"]
    description = Description.from_mapping({**cfg, **known, "dataset": dataset, "label_names": names})
    return {**config, "pretrained_cfg": cfg | description.as_pretrained_cfg()}


def args_of_unfinished_run(folder: Path) -> dict[str, Any]:
    """What describes the weights in a run of version 1 that has no `config.json` yet, in the terms of timm's args."""
    args = _first_args(folder)
    if get_family(str(args.get("model")).partition(".")[0]):  # its mean and std are inside the model
        return args | {"mean": None, "std": None}
    if args.get("train_crop_mode") == "pad":
        return args | {"crop_pct": args["crop_pct"] or 1.0}
    return args
