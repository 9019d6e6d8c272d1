"""A file of weights, from this package or another, and all that it says of its model. No code is unpickled."""

import argparse
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..models.weight_packing import unpack_state_dict
from ..utils.errors import UsageError, as_usage_error
from .formats import args_of_unfinished_run, versioned
from .saved_model import config_from_args, read_config

_DAMAGE = (EOFError, IndexError, KeyError, OSError, safetensors.SafetensorError, pickle.UnpicklingError)
_STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")
"""Where a checkpoint may hold its weights, in timm's order of preference."""
_OF_A_FOLDER = re.compile(r"model\.safetensors|(last|model_best|checkpoint-\d+)\.pth\.tar")


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UsageError(f"the checkpoint {path} does not exist")
    with as_usage_error(f"{path} is truncated, damaged, or holds more than tensors", *_DAMAGE):
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm's hold their arguments
            content = torch.load(path, "cpu", weights_only=True)
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds no state dict")
    return versioned(path, content) if "format_version" in content else content


@dataclass(frozen=True)
class Weights:
    path: Path
    state: dict[str, Tensor]
    config: dict[str, Any]
    """In the layout of `config.json`. It is empty if the file says nothing of its model."""
    is_ours: bool = False
    is_mid_training: bool = False
    """If so, running means are still the relaxation's."""

    @classmethod
    def read(cls, path: Path) -> "Weights":
        content, folder = read_checkpoint(path), path.parent
        is_ours, config = "format_version" in content, content.get("config") if "format_version" in content else None
        is_mid_training = is_ours and "optimizer" in content and not content.get("has_final_weights")
        if is_mid_training and path.name == "last.pth.tar" and (folder / "results.json").is_file():
            return cls.read(folder / "model.safetensors")  # version 1 did not store the final means in its checkpoint
        if isinstance(args := content.get("args"), argparse.Namespace):
            config = config_from_args(vars(args))
        elif not config and _OF_A_FOLDER.fullmatch(path.name):
            config = read_config(folder) or config_from_args(args_of_unfinished_run(folder), usual_channels=None)
        state = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), dict)), content)
        return cls(path, state, config or {}, is_ours, is_mid_training)

    def _prefix(self, model: nn.Module) -> str:
        """What stands before the model's own keys, as `module.` does after DDP, and `model.` under Lightning."""
        own = list(model.state_dict())
        stored = {re.sub(r"(?<=\.weight)\.kept$", "", str(key)) for key in self.state}
        candidates = {key.removesuffix(own[0]) for key in stored if own and f".{key}".endswith(f".{own[0]}")}
        prefixes = sorted(prefix for prefix in candidates if all(prefix + key in stored for key in own))
        if len(prefixes) > 1 and prefixes[0]:
            raise UsageError(
                f"{self.path} holds the model twice, under {prefixes[0]} and {prefixes[1]}; save one alone"
            )
        return prefixes[0] if prefixes else ""

    def load_into(self, model: nn.Module) -> dict[str, Any]:
        """Returns the `mean` and `std` of `with_normalization`, if the model was saved behind that."""
        prefix = self._prefix(model)
        state = {key.removeprefix(prefix): value for key, value in self.state.items() if key.startswith(prefix)}
        rest = {key: value for key, value in self.state.items() if not key.startswith(prefix)}
        mean, scale = (
            rest.pop(f"{prefix.removesuffix('module.')}normalize.{name}", None) for name in ("mean", "scale")
        )
        if layers := [
            key for key, value in rest.items() if getattr(value, "ndim", 0) > 1 and "method_state." not in key
        ]:
            raise UsageError(f"{self.path} is not for this model: beside it, it holds {layers[0]}")
        whole = unpack_state_dict(state, model)
        with as_usage_error(f"{self.path} is not for this model"):
            model.load_state_dict(whole)
        if mean is None or scale is None:
            return {}
        return {"mean": mean.flatten().tolist(), "std": (1 / scale.double()).flatten().tolist()}
