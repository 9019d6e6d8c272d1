"""Read the checkpoints that the papers' own code saves, and copy their weights into this package's models.

| Part                     | Keys of the ICML 2021 code            | Keys of the ICLR 2022 and SortNet code |
| ------------------------ | ------------------------------------- | -------------------------------------- |
| Hidden layers            | `feature.fc.N.weight`                 | `fc_dist.N.weight`                     |
| Their running means      | `feature.fc.N.normalize.running_mean` | `fc_dist.N.mean_shift.running_mean`    |
| A plain net's last layer | `feature.fc_last.weight` and `.bias`  | The last `fc_dist.N.weight`, `.bias`   |
| A hybrid's MLP           | `predictor.fc1.*`, `predictor.fc2.*`  | `fc_linear.*`, `fc_final.*`            |
| The loss's learned scale |                                       | `scalar`                               |

Keys may be nested under `state_dict` and prefixed with `module.`. The scale is recorded as `loss_scale` in the results.
"""

import pickle
import re
import sys
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor, nn

from ..utils.errors import UsageError
from .linf_dist import DistanceNet, HybridNet

_DISTANCE_WEIGHT = re.compile(r"fc_dist\.(\d+)\.weight")
_RENAMES = {
    r"^module\.": "",
    r"^(fc_linear|fc_final)\.0\.": r"\1.",
    # The names in the ICML 2021 code. Its last distance layer has no number until `_number_last_layer` adds one.
    r"^feature\.fc\.(\d+)\.normalize\.": r"fc_dist.\1.mean_shift.",
    r"^feature\.fc\.": "fc_dist.",
    r"^predictor\.fc1\.": "fc_linear.",
    r"^predictor\.fc2\.": "fc_final.",
}
_ICML_NAMES = {
    "fc_dist": "feature.fc",
    "mean_shift": "normalize",
    "fc_linear": "predictor.fc1",
    "fc_final": "predictor.fc2",
}
_READ_ERRORS = (EOFError, IndexError, KeyError, OSError, RuntimeError, TypeError, ValueError, pickle.UnpicklingError)


class _Placeholder:
    """An inert stand-in for a class that a checkpoint names. The class itself is never imported or called."""

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _list_foreign_classes(path: Path) -> list[str]:
    """Return the classes that a checkpoint names, apart from those of Python and of tensors. Nothing is unpickled."""
    if not zipfile.is_zipfile(path):  # the format before torch 1.6, which the authors' code does not write
        return []
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return [name for name in names if name.partition(".")[0] not in sys.stdlib_module_names]


def _read_state_dict(path: Path) -> dict[str, Tensor]:
    """Return a checkpoint's weights. The ICML 2021 optimiser state pickles whole modules, which become placeholders."""
    if not path.is_file():
        raise UsageError(f"the checkpoint {path} does not exist")
    try:
        with torch.serialization.safe_globals([(_Placeholder, name) for name in _list_foreign_classes(path)]):
            content = torch.load(path, "cpu", weights_only=True)
    except _READ_ERRORS as error:
        raise UsageError(f"{path} is truncated, is not a checkpoint, or holds more than tensors") from error
    state = content.get("state_dict", content) if isinstance(content, dict) else None
    if not isinstance(state, dict):
        raise UsageError(f"{path} has no state_dict")
    return state


def _rename(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return key


def _count_distance_layers(keys: Iterable[str]) -> int:
    matches = filter(None, map(_DISTANCE_WEIGHT.fullmatch, keys))
    return 1 + max((int(match[1]) for match in matches), default=-1)


def _number_last_layer(original_keys: dict[str, str]) -> dict[str, str]:
    last = f"fc_dist.{_count_distance_layers(original_keys)}."
    return {name.replace("feature.fc_last.", last, 1): key for name, key in original_keys.items()}


def _as_matrix(tensor: Tensor) -> Tensor:
    """Flatten the 1 × 1 convolution in which the ICML 2021 code stores a fully connected layer."""
    return tensor[:, :, 0, 0] if tensor.shape[2:] == (1, 1) else tensor


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint of the ICML 2021, ICLR 2022 or SortNet code."""

    path: Path
    tensors: dict[str, Tensor]
    """The weights, under their keys in the ICLR 2022 code and without `module.`."""
    original_keys: dict[str, str]
    """The key that each of `tensors` has in the file."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a file, and refuse it unless its state dict holds only finite floating-point tensors."""
        state = _read_state_dict(path)
        original_keys: dict[str, str] = {}
        for key, value in state.items():
            if not isinstance(value, Tensor) or not value.is_floating_point() or not value.isfinite().all():
                raise UsageError(f"{path}: {key} is not a tensor of finite floating-point numbers")
            first = original_keys.setdefault(_rename(str(key)), key)
            if first != key:
                raise UsageError(f"{path}: {first} and {key} are two names for the same weights")
        original_keys = _number_last_layer(original_keys)
        return cls(path, {name: _as_matrix(state[key]) for name, key in original_keys.items()}, original_keys)

    @property
    def is_icml(self) -> bool:
        """Whether the ICML 2021 code saved the file. That code has no SortNet."""
        return any("feature.fc" in key for key in self.original_keys.values())

    @property
    def is_hybrid(self) -> bool:
        """Whether the net ends in an MLP."""
        return any(key.startswith(("fc_linear.", "fc_final.")) for key in self.tensors)

    @property
    def depth(self) -> int:
        """The number of distance layers."""
        return max(1, _count_distance_layers(self.tensors))

    @property
    def loss_scale(self) -> float | None:
        """The learned scale of the cross-entropy loss. It is not part of the network."""
        return float(self._get("scalar", (1,))) if "scalar" in self.tensors else None

    def _name_in_file(self, key: str) -> str:
        """Return the name that a missing key would have in this file."""
        if not self.is_icml:
            return key
        if key == f"fc_dist.{self.depth - 1}.bias":
            return "feature.fc_last.bias"
        return ".".join(_ICML_NAMES.get(part, part) for part in key.split("."))

    def _get(self, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """Return a tensor of the given shape, or by default any matrix."""
        if key not in self.tensors:
            raise UsageError(f"{self.path} has no {self._name_in_file(key)}")
        tensor = torch.atleast_1d(self.tensors[key])
        fits = tensor.shape == shape if shape else tensor.ndim == 2 and tensor.numel() > 0
        if not fits:
            found = f"{self.original_keys[key]} has the shape {tuple(tensor.shape)}"
            raise UsageError(f"{self.path}: {found}, not {shape or 'that of a matrix'}")
        return tensor

    def sizes(self) -> dict[str, int]:
        """Return the arguments of the model that the weights fit."""
        widths = [len(self._get(f"fc_dist.{n}.weight")) for n in range(self.depth)]
        sizes = {"depth": self.depth, "width": widths[0], "num_classes": widths[-1]}
        if self.is_hybrid:
            sizes["head_width"] = len(self._get("fc_linear.weight"))
            sizes["num_classes"] = len(self._get("fc_final.weight"))
        return sizes

    def load_into(self, model: DistanceNet) -> None:
        """Copy the weights into a model. The file must hold every weight of the model, and no others."""
        layers: dict[str, nn.Module] = {f"fc_dist.{self.depth - 1}": model.head}
        if isinstance(model, HybridNet):
            layers = {"fc_linear": next(model.pre_logits.children()), "fc_final": model.head}
        for n, block in enumerate(model.blocks):
            layers[f"fc_dist.{n}"], layers[f"fc_dist.{n}.mean_shift"] = block.children()
        targets = {
            f"{prefix}.{name}": tensor
            for prefix, layer in layers.items()
            for name, tensor in layer.state_dict().items()
        }
        for key in sorted(targets):
            targets[key].copy_(self._get(key, tuple(targets[key].shape)))
        unused = sorted(self.tensors.keys() - targets.keys() - {"scalar"})
        if unused:
            raise UsageError(f"{self.path}: {self.original_keys[unused[0]]} is not part of an ℓ∞-dist net or a SortNet")
