"""timm models from names and folders, with errors that name the cause."""

import pickle
from pathlib import Path
from typing import Any

import timm
from safetensors import SafetensorError
from timm.models import clean_state_dict, load_checkpoint
from torch import nn

from ..errors import UsageError, refusals_of
from ..layers.sizes import MAX_DEPTH
from ..models import Normalized
from ..models.family import check_weights_exist
from ..values import parsed, whole
from .versioned import read_any_json

_DAMAGE = (EOFError, SafetensorError, pickle.UnpicklingError)


def architecture_of(name: str) -> str:
    """The timm entry point behind a name, a tagged name or `local-dir:FOLDER`."""
    if not name.startswith("local-dir:"):
        return name.partition(".")[0]
    path = Path(name.removeprefix("local-dir:"), "config.json")
    config = read_any_json(path)
    if isinstance(config, dict) and "linf_plugins" in config and "architecture" not in config:
        raise UsageError(
            f"{path.parent} holds the weights of a module that timm cannot build; "
            f"name it as package.module:factory, with --checkpoint {path.with_name('model.safetensors')}"
        )
    if not isinstance(config, dict) or not isinstance(config.get("architecture"), str):
        raise UsageError(f"{path} is not a timm config: it names no architecture")
    return config["architecture"]


def _with_own_names(state: dict[str, Any], model: nn.Module) -> dict[str, Any]:
    """timm takes `module.` off every key, also where it is the name of the model's own attribute."""
    if isinstance(model, Normalized) and "normalize.mean" not in state:  # runs save the bare model
        bare = {f"module.{key}": value for key, value in _with_own_names(state, model.module).items()}
        return model.normalize.state_dict(prefix="normalize.") | bare
    names = clean_state_dict({key: key for key in model.state_dict()})
    return {names.get(key, key): value for key, value in state.items()}


def load_weights(model: nn.Module, path: str) -> None:
    """From safetensors, or from a torch checkpoint, without unpickling code."""
    if not (file := Path(path).expanduser()).is_file():
        raise UsageError(f"the checkpoint {path} does not exist")
    with refusals_of(f"{path} is truncated, damaged, or not for this model", *_DAMAGE, IndexError, KeyError):
        load_checkpoint(model, str(file), filter_fn=_with_own_names, weights_only=True)


def create_model(name: str, checkpoint_path: str | None = None, **kwargs: Any) -> Any:
    """`timm.create_model`."""
    architecture, folder = architecture_of(name), name.removeprefix("local-dir:")
    if ":" not in architecture and not timm.is_model(architecture):
        raise UsageError(f"{name} is neither a run folder nor a timm model")
    if folder != name and kwargs.get("pretrained"):
        check_weights_exist(Path(folder))
    if isinstance(kwargs.get("depth"), int | float):  # timm's own models would go on until memory ran out
        kwargs["depth"] = parsed("depth", kwargs["depth"], whole(0, MAX_DEPTH))
    try:
        with refusals_of(f"cannot create {name}", MemoryError, pickle.UnpicklingError):
            model = timm.create_model(name, **kwargs)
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
    if checkpoint_path:
        load_weights(model, checkpoint_path)
    return model


def has_fixed_size(name: str, **kwargs: Any) -> bool:
    """Only such models take `img_size`."""
    if ":" not in name and (config := timm.get_pretrained_cfg(name.partition(".")[0])):
        return config.fixed_input_size
    return create_model(name, **kwargs).pretrained_cfg["fixed_input_size"]
