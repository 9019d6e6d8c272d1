"""Read a weights file, from this package or another, together with its model's config. No code is unpickled."""

import argparse
import filecmp
import pickle
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from ..models.creation import read_embedded_config, verify_checksum
from ..models.description import METADATA_KEY, Json, adopt_description, restore_description
from ..models.weight_packing import unpack_state_dict
from ..utils.errors import UsageError, as_usage_error
from .formats import check_version, find_v1_final_weights, read_v1_timm_args
from .saved_model import config_from_args, read_config

_READ_ERRORS = (EOFError, IndexError, KeyError, OSError, safetensors.SafetensorError, pickle.UnpicklingError)
_STATE_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")
"""The keys under which a checkpoint may hold its weights, in timm's order of preference."""
_RUN_WEIGHTS = re.compile(r"model\.safetensors|(last|model_best|checkpoint-\d+)\.pth\.tar")


def _is_safetensors(path: Path) -> bool:
    """Recognise the format by content too, since a file may have been renamed. A JSON header follows its length."""
    with path.open("rb") as file:
        start = file.read(10)
    return path.suffix == ".safetensors" or start[8:] == b'{"'


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Return the content of a safetensors file or a torch checkpoint."""
    if not path.is_file():
        raise UsageError(f"the checkpoint {path} does not exist")
    with as_usage_error(f"{path} is truncated, damaged, or holds more than tensors", *_READ_ERRORS):
        if _is_safetensors(path):
            verify_checksum(path)
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):  # timm's checkpoints hold its arguments
            content = torch.load(path, "cpu", weights_only=True)
    if not isinstance(content, dict):
        raise UsageError(f"{path} holds no state dict")
    return check_version(path, content) if "format_version" in content else content


def _belongs_to_folder(path: Path) -> bool:
    """Return True if the config of the file's folder describes it: it is a run's file, or a renamed or copied one."""
    if _RUN_WEIGHTS.fullmatch(path.name):
        return True
    original = path.with_name("model.safetensors")
    if original.is_file():
        return filecmp.cmp(original, path, shallow=False)
    return _is_safetensors(path) and "linf_plugins" in read_config(path.parent)


def _state_dict_config(state: dict[str, Tensor]) -> Json:
    """Return the description in a state dict's metadata, unless the state dict holds several models."""
    metadata = getattr(state, "_metadata", {})
    described = [prefix for prefix, entries in metadata.items() if METADATA_KEY in entries]
    if described and all(prefix.startswith(described[0]) for prefix in described):
        return metadata[described[0]][METADATA_KEY]
    return {}


@dataclass(frozen=True)
class Weights:
    """The content of a weights file."""

    path: Path
    state: dict[str, Tensor]
    config: Json
    """Laid out like `config.json`. It is empty if nothing is known about the model."""
    is_checkpoint: bool = False
    """Whether this package's training loop wrote the file."""
    is_mid_training: bool = False
    """Whether the running means are still those of the relaxation."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file. Its config comes from the file itself, or else from the folder that it belongs to."""
        content = read_checkpoint(path)
        is_checkpoint = "format_version" in content
        is_mid_training = is_checkpoint and "optimizer" in content and not content.get("has_final_weights")
        final_weights = find_v1_final_weights(path) if is_mid_training else None
        if final_weights:
            return cls.read(final_weights)
        state = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), dict)), content)

        if _is_safetensors(path):
            config = read_embedded_config(path)
            if config:
                check_version(path, config.get("linf_plugins", {}))
        elif is_checkpoint:
            config = content.get("config") or {}
        elif isinstance(content.get("args"), argparse.Namespace):
            config = config_from_args(vars(content["args"]))
        else:
            config = _state_dict_config(state)
        if not config and _belongs_to_folder(path):
            config = read_config(path.parent) or config_from_args(read_v1_timm_args(path.parent), default_channels=None)
        return cls(path, state, config, is_checkpoint, is_mid_training)

    @property
    def folder(self) -> Path | None:
        """The folder of the run that may have written this file."""
        return self.path.parent if self.is_checkpoint or _belongs_to_folder(self.path) else None

    @property
    def may_need_config(self) -> bool:
        """Whether the file looks like a `model.safetensors` of an earlier release, which has no metadata."""
        if not _is_safetensors(self.path):
            return False
        with safetensors.safe_open(self.path, "pt") as file:
            return not file.metadata()

    def _find_prefix(self, model: nn.Module) -> str:
        """Return what precedes the model's own keys, such as `module.` after DDP or `model.` under Lightning."""
        own = list(model.state_dict())
        stored = {re.sub(r"(?<=\.weight)\.kept$", "", str(key)) for key in self.state}
        candidates = {key.removesuffix(own[0]) for key in stored if own and f".{key}".endswith(f".{own[0]}")}
        prefixes = sorted(prefix for prefix in candidates if all(prefix + key in stored for key in own))
        if len(prefixes) > 1 and prefixes[0]:
            raise UsageError(f"{self.path} holds the model twice, under {prefixes[0]} and {prefixes[1]}; save only one")
        return prefixes[0] if prefixes else ""

    def describe(self, model: nn.Module, config: Json) -> None:
        """Give the model the description in `config`, and give its parts those that a state dict has for them."""
        metadata = {} if self.is_checkpoint else getattr(self.state, "_metadata", {})
        prefix = self._find_prefix(model) if metadata else ""
        stored = {part: metadata.get((prefix + name).rstrip("."), {}) for name, part in model.named_modules()}
        # A config that was found in the metadata may be that of a part, whose input the rest of the model transforms.
        if config and not any(entries.get(METADATA_KEY) is config for entries in stored.values()):
            adopt_description(model, config)
        for part, entries in stored.items():
            restore_description(part, entries)

    def load_into(self, model: nn.Module) -> Json:
        """Load the weights. If they were saved from a `with_normalization` wrapper, return its `mean` and `std`."""
        prefix = self._find_prefix(model)
        state = {key.removeprefix(prefix): value for key, value in self.state.items() if key.startswith(prefix)}
        rest = {key: value for key, value in self.state.items() if not key.startswith(prefix)}
        wrapper_prefix = prefix.removesuffix("module.")
        mean = rest.pop(f"{wrapper_prefix}normalize.mean", None)
        scale = rest.pop(f"{wrapper_prefix}normalize.scale", None)
        for key, value in rest.items():
            if getattr(value, "ndim", 0) > 1 and "method_state." not in key:
                raise UsageError(f"{self.path} is not for this model: it also holds {key}")
        unpacked = unpack_state_dict(state, model)
        with as_usage_error(f"{self.path} is not for this model"):
            model.load_state_dict(unpacked)
        if mean is None or scale is None:
            return {}
        return {"mean": mean.flatten().tolist(), "std": (1 / scale.double()).flatten().tolist()}
