"""How a model's inputs are sized and normalised: timm's data config, for any model."""

from collections.abc import Callable
from typing import Any

from timm.data import resolve_input_data_config
from torch import nn

from ..errors import refusals_of
from ..models import Normalized
from ..models.normalized import bare_model, normalizes_input, without_wrappers
from .split import Split, native_shape

SIZE_KEYS = ("input_size", "img_size", "in_chans")
KEYS = (*SIZE_KEYS, "crop_pct", "interpolation", "mean", "std")


def _of_timm_model(model: Any, given: dict[str, Any], shape: tuple[int, ...] | None) -> dict[str, Any]:
    if given.get("input_size"):
        given = {key: value for key, value in given.items() if key not in ("img_size", "in_chans")}
    with refusals_of("the model does not take such images"):
        config = resolve_input_data_config(model, given)
    if not shape or len(shape) != 3:
        return config
    # Arrays and tensors have been prepared already, and are resized only for a model that needs it.
    if not model.pretrained_cfg.get("fixed_input_size") and not any(key in given for key in SIZE_KEYS[:2]):
        config["input_size"] = (config["input_size"][0], *shape[1:])
    if tuple(config["input_size"][1:]) == shape[1:] and "crop_pct" not in given:
        config["crop_pct"] = 1.0
    return config


def data_config(
    model: nn.Module, given: dict[str, Any], data: Callable[[], Split], shape: tuple[int, ...] | None = None
) -> dict[str, Any]:
    """`given` holds flags among `KEYS`. `data` is opened only for a model that does not say what it takes.

    `shape` is that of one input, where the user gave arrays or tensors.
    """
    given = {key: value for key, value in given.items() if value is not None}
    wrapper, bare = without_wrappers(model), bare_model(model)
    if normalizes_input(wrapper):
        given = {key: value for key, value in given.items() if key not in ("mean", "std")}
    if isinstance(wrapper, Normalized):
        normalize = wrapper.normalize
        given |= {"mean": normalize.mean.flatten().tolist(), "std": (1 / normalize.scale).flatten().tolist()}
    stated = getattr(bare, "input_shape", None) if normalizes_input(bare) else None
    if hasattr(bare, "pretrained_cfg") and (stated is None or len(stated) == 3):
        return _of_timm_model(bare, given, shape)
    size = stated or given.get("input_size")
    if not size:
        size = native_shape(data(), given.get("img_size"))
        size = (given.get("in_chans", size[0]), *size[1:])
    plain = {"interpolation": "bilinear", "mean": (0.0,), "std": (1.0,), "crop_pct": 1.0, "crop_mode": "center"}
    return {"input_size": tuple(size), **{key: given.get(key, default) for key, default in plain.items()}}


def taking_pixels(model: nn.Module, config: dict[str, Any]) -> nn.Module:
    """The model behind the config's mean and std, unless it has no need of them."""
    changes_nothing = not any(config["mean"]) and all(value == 1 for value in config["std"])
    if changes_nothing or normalizes_input(model):
        return model
    return Normalized(model, config["mean"], config["std"])
