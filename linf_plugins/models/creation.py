"""timm models from names and folders, with errors that name the cause."""

import pickle
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError
from timm.models import load_model_config_from_hf, parse_model_name

from ..layers.shapes import MAX_DEPTH
from ..utils.errors import UsageError, as_usage_error
from ..utils.files import read_json
from ..utils.values import integer, parse_value
from .family import check_weights_exist


def architecture_of(name: str) -> str:
    """The timm entry point behind a name, a tagged name, `local-dir:FOLDER` or `hf-hub:NAME`."""
    with as_usage_error(f"{name} is neither a run folder nor a timm model"):
        source, rest = parse_model_name(name) if ":" in name else (None, name)
    if source == "hf-hub":
        return load_model_config_from_hf(rest)[1]
    if source is None:
        return name.partition(".")[0]
    config = read_json(path := Path(rest, "config.json"))
    if "linf_plugins" in config and "architecture" not in config:
        raise UsageError(
            f"{path.parent} holds the weights of a module that timm cannot build; "
            f"name it as package.module:factory, with --checkpoint {path.with_name('model.safetensors')}"
        )
    if not isinstance(config.get("architecture"), str):
        raise UsageError(f"{path} is not a timm config: it names no architecture")
    return config["architecture"]


def create_model(name: str, **kwargs: Any) -> Any:
    """`timm.create_model`."""
    folder = name.removeprefix("local-dir:")
    if not timm.is_model(architecture_of(name)):
        raise UsageError(f"{name} is neither a run folder nor a timm model")
    if folder != name and kwargs.get("pretrained"):
        check_weights_exist(Path(folder))
    if isinstance(kwargs.get("depth"), int | float):  # timm's own models would go on until memory ran out
        kwargs["depth"] = parse_value("depth", kwargs["depth"], integer(0, MAX_DEPTH))
    try:
        with as_usage_error(f"cannot create {name}", MemoryError, pickle.UnpicklingError):
            return timm.create_model(name, **kwargs)
    except (EOFError, SafetensorError) as error:
        raise UsageError(f"{folder}/model.safetensors is truncated or damaged: {error}") from error
    except FileNotFoundError as error:
        if not error.args:  # timm logs the path, and raises with no message
            raise FileNotFoundError(f"the weights file of {name} is missing") from error
        raise
    except TypeError as error:
        if unknown := [key for key in kwargs if f"unexpected keyword argument {key!r}" in str(error)]:
            raise UsageError(f"{name} takes no argument {unknown[0]}") from error
        raise


def has_fixed_size(name: str) -> bool:
    """Only such models take `img_size`."""
    config = timm.get_pretrained_cfg(architecture_of(name))
    return bool(config and config.fixed_input_size)
