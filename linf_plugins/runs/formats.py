"""Format versions, and every migration between them. A file is migrated in memory as it is read.

- Version 1 kept most of a model's description in `args.yaml`, which had no `format_version`.
- Version 2 moved the description into `config.json` and the checkpoints.
- Version 3 also stores it in `model.safetensors`, and adds the record of the training data and the plugins.
"""

import json
from pathlib import Path

from ..models.description import Description, Json
from ..models.family import get_family
from ..models.pretrained import SAMPLE_NAME
from ..utils import files
from ..utils.class_names import CLASS_NAMES
from ..utils.errors import UsageError

FORMAT_VERSION = 3

_V1_REQUIRED_KEYS = {"adversary", "pixel_eps", "relaxed_fraction", "remode", "ce_end", "workers"}
"""Every `args.yaml` of version 1 has these keys, which tell it apart from a preset."""
_V1_REMOVED_KEYS = ("pin_mem", "sched_on_updates")
_V1_DEFAULTS = {"head_lr": 1.0, "balance_classes": False}
"""How version 1 behaved, for the settings that its `args.yaml` may lack."""
_V1_OBJECT_KEYS = {"model": "model", "dataset": "train_data", "val_data_dir": "val_data"}
"""The settings in which version 1 named a Python object, and the matching arguments of `train`."""
_V1_ADVERSARIES = ("pixel", "pyramid", "universal-pyramid", "random-pixel", "random-pyramid")
_V2_DEFAULTS = {"holdout_by": "position", "attack_fraction": 1.0, "freeze_layers": 0}
"""How version 2 behaved, for the settings that version 3 added."""


def as_json(content: Json) -> str:
    """Return the content as JSON text, with the current format version."""
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: Json) -> None:
    """Write a JSON file atomically, with the current format version."""
    files.write_text(path, as_json(content))


def check_version(path: Path, content: Json) -> Json:
    """Return the content of a file, or raise if its format version is missing or too new."""
    if not isinstance(content.get("format_version"), int):
        raise UsageError(f"{path} was not written by linf: it has no format_version")
    if content["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {content['format_version']}; upgrade linf-plugins to read it")
    return content


def read_json(path: Path) -> Json:
    """Read a JSON file that `write_json` wrote."""
    return check_version(path, files.read_json(path))


# args.yaml


def _is_v1_args(args: Json) -> bool:
    return "format_version" not in args and args.keys() >= _V1_REQUIRED_KEYS


def _args_v1_to_v2(args: Json) -> Json:
    args = _V1_DEFAULTS | {key: value for key, value in args.items() if key not in _V1_REMOVED_KEYS}
    object_keys = [key for key in _V1_OBJECT_KEYS if str(args.get(key)).startswith("<")]  # such as <TensorDataset>
    args |= dict.fromkeys(object_keys)
    if args["holdout"]:  # it took precedence over these
        args |= {"val_split": None, "val_data_dir": None}
    if args.get("method") in _V1_ADVERSARIES:
        args["adversary"] = args["method"]
    return {**args, "format_version": 2, "record": {"in_python": [_V1_OBJECT_KEYS[key] for key in object_keys]}}


def _args_v2_to_v3(args: Json) -> Json:
    return {**_V2_DEFAULTS, **args, "format_version": 3}


def migrate_args(args: Json) -> Json:
    """Return a run's `args.yaml` in the current format. Any other file of settings is returned unchanged."""
    if _is_v1_args(args):
        args = _args_v1_to_v2(args)
    if args.get("format_version") == 2:
        args = _args_v2_to_v3(args)
    return args


def _read_v1_args(folder: Path) -> Json:
    """Return the migrated settings of a run of version 1, or an empty dict for any other folder."""
    path = folder / "args.yaml"
    args = files.read_yaml(path) if path.is_file() else {}
    return migrate_args(args) if _is_v1_args(args) else {}


# config.json


def _v1_dataset_name(args: Json, folder: Path) -> str | None:
    if not args or "train_data" in args["record"]["in_python"]:
        return None
    if args["dataset"]:
        return args["dataset"]
    if args["data_dir"]:
        return Path(args["data_dir"]).name.removesuffix(".npz")
    is_imported = not (folder / "last.pth.tar").exists() and "keep" in (args.get("model_kwargs") or {})
    return None if is_imported else SAMPLE_NAME


def migrate_config(config: Json, folder: Path) -> Json:
    """Return the `config.json` of a folder in the current format. One that timm wrote is returned unchanged."""
    cfg = config.get("pretrained_cfg") or config.get("data_config") or {}
    summary = config.get("linf_plugins", {})
    if "format_version" in summary:
        check_version(folder / "config.json", summary)
    if Description.from_pretrained_cfg(cfg).is_recorded:  # version 2 only lacks fields that have defaults
        return config
    args = _read_v1_args(folder)
    if not (args or summary):
        return config
    known = {key: source[key] for source in (summary, args) for key in ("eps", "domain") if key in source}
    dataset = _v1_dataset_name(args, folder)
    names = config.get("label_names")
    if dataset == SAMPLE_NAME and config.get("num_classes", 10) == 10:
        names = names or CLASS_NAMES["fashion-mnist"]
    description = Description.from_mapping({**cfg, **known, "dataset": dataset, "label_names": names})
    return {**config, "pretrained_cfg": cfg | description.as_pretrained_cfg()}


# Weights files


def read_v1_timm_args(folder: Path) -> Json:
    """Return the timm arguments that describe the weights of an unfinished run of version 1.

    Such a run has no `config.json` yet, and its checkpoints hold no config.
    """
    args = _read_v1_args(folder)
    if get_family(str(args.get("model")).partition(".")[0]):  # its mean and std are inside the model
        return args | {"mean": None, "std": None}
    if args.get("train_crop_mode") == "pad":
        return args | {"crop_pct": args["crop_pct"] or 1.0}
    return args


def find_v1_final_weights(checkpoint: Path) -> Path | None:
    """Return the final weights of the finished run that a checkpoint from the middle of training belongs to.

    Version 1 did not update `last.pth.tar` with the final running means.
    """
    is_finished = checkpoint.name == "last.pth.tar" and checkpoint.with_name("results.json").is_file()
    return checkpoint.with_name("model.safetensors") if is_finished else None
