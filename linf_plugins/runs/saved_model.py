"""`config.json` and `model.safetensors`, which are a whole model without the rest of their run."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import timm
import torch
from timm.models._hub import save_config_for_hf
from torch import nn

from ..files import write_bytes, write_text
from ..version import __version__
from .record import Record
from .versioned import read_any_json

_OF_OTHER_WEIGHTS = ("tag", "description", "notes")
"""Keys of a `pretrained_cfg` that describe the weights which the architecture is shipped with."""


def timm_config(model: Any, data_config: dict[str, Any], scratch: Path) -> dict[str, Any] | None:
    """None for a module that timm did not build, or built from arguments that JSON cannot hold."""
    if "architecture" not in getattr(model, "pretrained_cfg", {}):
        return None
    takes_images = len(data_config["input_size"]) == 3
    with tempfile.TemporaryDirectory(dir=scratch, prefix=".") as staging:
        try:
            save_config_for_hf(model, f"{staging}/config", data_config=data_config if takes_images else None)
        except ValueError:
            return None
        config = read_any_json(Path(staging, "config"))
    for key in _OF_OTHER_WEIGHTS:
        config["pretrained_cfg"].pop(key, None)
    return config


def write_model(
    folder: Path, model: nn.Module, data_config: dict[str, Any], names: Sequence[str] | None, record: Record
) -> None:
    # Copies, since safetensors refuses weights that share memory. Its own files would be private to their owner.
    weights = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in model.state_dict().items()}
    write_bytes(folder / "model.safetensors", safetensors.torch.save(weights))
    config = timm_config(model, data_config, folder) or {"data_config": data_config}
    if names:
        config["label_names"] = list(names)
    versions = {"linf_plugins": __version__, "torch": str(torch.__version__), "timm": timm.__version__}
    config["linf_plugins"] = {"eps": record.eps, "domain": record.domain, "versions": versions}
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")


def saved_config(folder: Path) -> dict[str, Any]:
    """Empty where there is none."""
    config = read_any_json(path) if (path := folder / "config.json").is_file() else {}
    return config if isinstance(config, dict) else {}


def record_beside_weights(folder: Path) -> Record:
    """The radius and the domain that a saved model carries."""
    return Record.of(saved_config(folder).get("linf_plugins") or {}, str(folder / "config.json"))
