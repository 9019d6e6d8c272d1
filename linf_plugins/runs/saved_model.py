"""`config.json` and `model.safetensors`, which are a whole model without the rest of their run."""

import json
import tempfile
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models._hub import save_config_for_hf
from torch import nn

from ..models import Description
from ..models.description import is_from_timm
from ..utils.files import read_json, write_bytes, write_text
from ..version import __version__
from .formats import migrated_config

_OF_OTHER_WEIGHTS = ("tag", "description", "label_names", "label_descriptions")
"""Keys of a `pretrained_cfg` that describe the weights which the model started from."""


def timm_config(model: nn.Module, description: Description) -> dict[str, Any]:
    """Empty for a module that timm did not build, or built from arguments that JSON cannot hold."""
    if not is_from_timm(model):
        return {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            data_config = description.data_config if description.takes_images else None
            save_config_for_hf(model, f"{scratch}/config", data_config=data_config)
        except ValueError:
            return {}
        config = read_json(Path(scratch, "config"))
    config.get("model_args", {}).pop("vq_encoder", None)  # a path of this machine; the weights include the encoder
    for key in _OF_OTHER_WEIGHTS:
        config["pretrained_cfg"].pop(key, None)
    return config


def config_for(model: nn.Module, description: Description) -> dict[str, Any]:
    """What `config.json` holds, and every checkpoint."""
    config, described = timm_config(model, description), description.as_pretrained_cfg()
    if names := described.pop("label_names"):
        config["label_names"] = names
    config["pretrained_cfg"] = config.get("pretrained_cfg", {}) | described
    versions = {"linf_plugins": __version__, "torch": str(torch.__version__), "timm": timm.__version__}
    config["linf_plugins"] = {"eps": description.eps, "domain": description.domain, "versions": versions}
    return json.loads(json.dumps(config))


def write_model(folder: Path, model: nn.Module, description: Description) -> None:
    # Copies, since safetensors refuses weights that share memory. Its own files would be private to their owner.
    weights = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in model.state_dict().items()}
    write_bytes(folder / "model.safetensors", safetensors.torch.save(weights))
    write_text(folder / "config.json", json.dumps(config_for(model, description), indent=2) + "\n")


def read_config(folder: Path) -> dict[str, Any]:
    """Empty where there is none."""
    return migrated_config(read_json(path), folder) if (path := folder / "config.json").is_file() else {}


def config_from_args(args: dict[str, Any], usual_channels: int | None = 3) -> dict[str, Any]:
    """The same, from the arguments of timm's train.py."""
    args = {key: value for key, value in args.items() if value not in (None, "")}
    if "model" not in args:
        return {}
    channels, *sides = args.get("input_size") or (args.get("in_chans", usual_channels), *[args.get("img_size")] * 2)
    model_args = {"num_classes": args.get("num_classes"), "global_pool": args.get("gp"), "in_chans": channels}
    cfg: dict[str, Any] = {key: args[key] for key in ("mean", "std", "crop_pct", "interpolation") if key in args}
    if all(sides):
        cfg["input_size"] = [channels, *sides]
    return {
        "architecture": args["model"],
        "model_args": model_args | args.get("model_kwargs", {}),
        "pretrained_cfg": cfg,
    }
