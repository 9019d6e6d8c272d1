"""Create timm models from names and folders, with errors that name the cause."""

import json
import pickle
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import timm
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from timm.models import load_model_config_from_hf, parse_model_name
from torch import Tensor, nn

from ..layers.shapes import MAX_DEPTH
from ..utils.errors import UsageError, as_usage_error
from ..utils.files import read_json
from ..utils.system import require_plugins
from ..utils.values import integer, parse_value
from .description import METADATA_KEY, Description, Json

MAX_WEIGHTS_PER_BYTE = 8
"""A packed file needs at least one bit for each weight."""
MAX_UNSAVED_WEIGHTS = 2**24
"""An allowance for weights that the file need not hold, such as those of a new head."""
WEIGHTS_PATTERNS = ("*.safetensors", "*.pth", "*.pth.tar", "*.bin")
"""The files of a folder from which timm loads weights."""
CHECKSUM_KEY = "tensors_crc32"


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of the bytes of tensors on the CPU, in the order of their names."""
    value = 0
    for _, tensor in sorted(tensors.items()):
        if tensor.numel():
            value = zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy().data, value)
    return value


def _read_metadata(path: Path) -> Json:
    with as_usage_error(f"{path} is truncated or damaged", SafetensorError), safe_open(path, "pt") as file:
        config = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
    if not isinstance(config, dict):
        raise UsageError(f"the description in {path} is damaged")
    return config


def read_embedded_config(path: Path) -> Json:
    """Return the config in the metadata of a safetensors file, or an empty dict. It reads only the header."""
    return {key: value for key, value in _read_metadata(path).items() if key != CHECKSUM_KEY}


def verify_checksum(path: Path) -> None:
    """Refuse a safetensors file whose tensors have changed since it was written. One without a checksum passes."""
    expected = _read_metadata(path).get(CHECKSUM_KEY)
    if expected is not None and checksum(load_file(path)) != expected:
        raise UsageError(f"{path} is damaged: its tensors do not match their checksum; restore or copy it again")


def read_hub_config(name: str) -> Json:
    """Return the architecture and `pretrained_cfg` of `hf-hub:REPOSITORY`."""
    try:
        pretrained_cfg, architecture, _ = load_model_config_from_hf(parse_model_name(name)[1])
    except KeyError:
        raise UsageError(
            f"{name} is not a timm model: its config.json names no architecture. For a transformers model, build the "
            "module yourself, and pass it in Python or as package.module:factory"
        ) from None
    return {"architecture": architecture, "pretrained_cfg": pretrained_cfg}


def _read_source_config(name: str) -> Json:
    """Return the config behind a timm name, `local-dir:FOLDER` or `hf-hub:REPOSITORY`. It has an `architecture`."""
    with as_usage_error(f"{name} is neither a run folder nor a timm model"):
        source, location = parse_model_name(name) if ":" in name else (None, name)
    if source is None:
        return {"architecture": name.partition(".")[0]}
    if source == "hf-hub":
        return read_hub_config(name)
    path = Path(location, "config.json")
    config = read_json(path)
    if "linf_plugins" in config and "architecture" not in config:
        raise UsageError(
            f"{path.parent} holds the weights of a module that timm cannot build; "
            "pass the module again in Python, or name it as package.module:factory, "
            f"with --checkpoint {path.with_name('model.safetensors')}"
        )
    if not isinstance(config.get("architecture"), str):
        raise UsageError(f"{path} is not a timm config: it names no architecture")
    return config


def architecture_of(name: str) -> str:
    """Return the timm entry point behind a name, a tagged name, `local-dir:FOLDER` or `hf-hub:REPOSITORY`."""
    return _read_source_config(name)["architecture"]


def list_architectures(config: Json) -> list[str]:
    """Return the timm entry points that a config needs: its own, and those of an ensemble's members."""
    members = (config.get("model_args") or {}).get("members")
    parts = [config, *members] if isinstance(members, list) else [config]
    return [str(part["architecture"]) for part in parts if isinstance(part, dict) and "architecture" in part]


def check_registered(config: Json, source: str) -> None:
    """Refuse a config with an unknown architecture, and name the plugin that is missing. Nothing is imported."""
    for architecture in list_architectures(config):
        if timm.is_model(architecture):
            continue
        require_plugins(Description.from_pretrained_cfg(config.get("pretrained_cfg", {})).plugins, source)
        if source.partition(".")[0] == architecture:
            raise UsageError(f"{source} is neither a run folder nor a timm model")
        raise UsageError(
            f"{source} needs the model {architecture}, which is not registered with timm; "
            "import the module that registers it, or name that module with --plugin"
        )


def check_final_weights(folder: Path) -> None:
    """Refuse a folder whose final weights are damaged, or a run that lost them.

    timm would fall back on the checkpoint, which has neither the moving average nor the final running means.
    """
    path = folder / "model.safetensors"
    if path.is_file():
        verify_checksum(path)
    elif (folder / "last.pth.tar").exists() and not any(folder.glob("*model.*")):
        raise UsageError(f"{path} is missing")


def check_size_against_file(build: Callable[[], nn.Module], source: Path) -> None:
    """Refuse a config that describes far more weights than its file or folder holds, before they are allocated."""
    files = [file for pattern in WEIGHTS_PATTERNS for file in source.glob(pattern)] if source.is_dir() else [source]
    size = max((file.stat().st_size for file in files), default=0)
    count = 0
    with suppress(RuntimeError, TypeError), torch.device("meta"):  # a model that reads its values cannot be counted
        model = build()
        count = sum(tensor.numel() for tensor in chain(model.parameters(), model.buffers()))
    if count > MAX_WEIGHTS_PER_BYTE * size + MAX_UNSAVED_WEIGHTS:
        raise UsageError(
            f"the model would have {count:,} weights, but {source} holds only {size:,} bytes of weights; "
            "the config is not for these weights, or they are missing or truncated"
        )


def create_model(name: str, weights_file: Path | None = None, **kwargs: Any) -> Any:
    """Call `timm.create_model`, and raise UsageError for a bad name, argument or file.

    `weights_file` is the file that the caller will load into the model. It limits the model's size.
    """
    check_registered(_read_source_config(name), name)
    folder = name.removeprefix("local-dir:")
    if folder != name and kwargs.get("pretrained"):
        weights_file = Path(folder)
        check_final_weights(weights_file)
    if isinstance(kwargs.get("depth"), int | float):  # timm's own models would add layers until memory ran out
        kwargs["depth"] = parse_value("depth", kwargs["depth"], integer(0, MAX_DEPTH))
    try:
        with as_usage_error(f"cannot create {name}", MemoryError, pickle.UnpicklingError):
            if weights_file:
                without_weights: Json = kwargs | {"pretrained": False}
                check_size_against_file(partial(timm.create_model, name, **without_weights), weights_file)
            return timm.create_model(name, **kwargs)
    except (EOFError, SafetensorError) as error:
        raise UsageError(f"{folder}/model.safetensors is truncated or damaged: {error}") from error
    except FileNotFoundError as error:
        if not error.args:  # timm logs the path, and raises without a message
            raise FileNotFoundError(f"the weights file of {name} is missing") from error
        raise
    except TypeError as error:
        for key in kwargs:
            if f"unexpected keyword argument {key!r}" in str(error):
                raise UsageError(f"{name} takes no argument {key}") from error
        raise


def has_fixed_size(name: str) -> bool:
    """Return True if the architecture is built for one image size, and so accepts `img_size`."""
    config = timm.get_pretrained_cfg(architecture_of(name))
    return bool(config and config.fixed_input_size)
