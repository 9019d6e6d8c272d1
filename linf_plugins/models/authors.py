"""The checkpoints of the papers' own code, as this package's models."""

import pickle
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import UsageError
from .linf_dist import DistanceNet, HybridNet

_DISTANCE_WEIGHT = re.compile(r"fc_dist\.(\d+)\.weight")
_RENAMINGS = {
    r"^module\.": "",
    r"^(fc_linear|fc_final)\.0\.": r"\1.",
    # The ICML 2021 code's names. Its last distance layer has no number, and is given one by `_numbered`.
    r"^feature\.fc\.(\d+)\.normalize\.": r"fc_dist.\1.mean_shift.",
    r"^feature\.fc\.": "fc_dist.",
    r"^predictor\.fc1\.": "fc_linear.",
    r"^predictor\.fc2\.": "fc_final.",
}


def _renamed(key: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        key = re.sub(pattern, replacement, key)
    return key


def _depth(keys: Iterable[str]) -> int:
    return 1 + max((int(match[1]) for key in keys if (match := _DISTANCE_WEIGHT.fullmatch(key))), default=-1)


def _numbered(spelling: dict[str, str]) -> dict[str, str]:
    last = f"fc_dist.{_depth(spelling)}."
    return {name.replace("feature.fc_last.", last, 1): key for name, key in spelling.items()}


def _as_matrix(tensor: Tensor) -> Tensor:
    """The ICML 2021 code keeps a fully connected layer as a 1 × 1 convolution."""
    return tensor[:, :, 0, 0] if tensor.shape[2:] == (1, 1) else tensor


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    tensors: dict[str, Tensor]
    """By their keys in the ICLR 2022 code, without `module.`."""
    spelling: dict[str, str]
    """Each key as the file has it."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        with path.open("rb") as file:
            try:
                content = torch.load(file, "cpu", weights_only=True)
            except (EOFError, IndexError, KeyError, OSError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
                raise UsageError(f"{path} is truncated, is not a checkpoint, or holds more than tensors") from error
        state = content.get("state_dict", content) if isinstance(content, dict) else None
        if not isinstance(state, dict):
            raise UsageError(f"{path} has no state_dict")
        spelling: dict[str, str] = {}
        for key, value in state.items():
            if not isinstance(value, Tensor) or not value.is_floating_point() or not value.isfinite().all():
                raise UsageError(f"{path}: {key} is not a tensor of finite floating-point numbers")
            if (first := spelling.setdefault(_renamed(str(key)), key)) != key:
                raise UsageError(f"{path}: {first} and {key} are the same weights twice")
        spelling = _numbered(spelling)
        return cls(path, {name: _as_matrix(state[key]) for name, key in spelling.items()}, spelling)

    @property
    def is_hybrid(self) -> bool:
        return any(key.startswith(("fc_linear.", "fc_final.")) for key in self.tensors)

    @property
    def depth(self) -> int:
        return max(1, _depth(self.tensors))

    @property
    def loss_scale(self) -> float | None:
        """The scale that the cross-entropy learned. It is no part of the network."""
        return float(self._get("scalar", (1,))) if "scalar" in self.tensors else None

    def _as_the_file_would(self, key: str) -> str:
        """The name that a missing key would have."""
        if not any("feature.fc" in spelt for spelt in self.spelling.values()):
            return key
        names = {
            "fc_dist": "feature.fc",
            "mean_shift": "normalize",
            "fc_linear": "predictor.fc1",
            "fc_final": "predictor.fc2",
        }
        if key == f"fc_dist.{self.depth - 1}.bias":
            return "feature.fc_last.bias"
        return ".".join(names.get(part, part) for part in key.split("."))

    def _get(self, key: str, shape: tuple[int, ...] | None = None) -> Tensor:
        """With no shape, any matrix."""
        if key not in self.tensors:
            raise UsageError(f"{self.path} has no {self._as_the_file_would(key)}")
        tensor = torch.atleast_1d(self.tensors[key])
        if tensor.shape != shape if shape else tensor.ndim != 2 or not tensor.numel():
            wanted = shape or "that of a matrix"
            raise UsageError(f"{self.path}: {self.spelling[key]} has the shape {tuple(tensor.shape)}, not {wanted}")
        return tensor

    def sizes(self) -> dict[str, int]:
        """The arguments of the model that the weights fit."""
        outputs = [len(self._get(f"fc_dist.{n}.weight")) for n in range(self.depth)]
        sizes = {"depth": self.depth, "width": outputs[0], "num_classes": outputs[-1]}
        if self.is_hybrid:
            sizes["head_width"], sizes["num_classes"] = (len(self._get(f"fc_{n}.weight")) for n in ("linear", "final"))
        return sizes

    def load_into(self, model: DistanceNet) -> None:
        """Every weight of the model must be in the file, and every key of the file must be used."""
        last = "fc_final" if isinstance(model, HybridNet) else f"fc_dist.{self.depth - 1}"
        layers: dict[str, Any] = {last: model.head}
        if isinstance(model, HybridNet):
            layers["fc_linear"] = next(model.pre_logits.children())
        for n, block in enumerate(model.blocks):
            layers[f"fc_dist.{n}"], layers[f"fc_dist.{n}.mean_shift"] = block.children()
        targets = {f"{at}.{name}": own for at, layer in layers.items() for name, own in layer.state_dict().items()}
        for key in sorted(targets):
            targets[key].copy_(self._get(key, tuple(targets[key].shape)))
        if unused := sorted(self.tensors.keys() - targets.keys() - {"scalar"}):
            raise UsageError(f"{self.path}: {self.spelling[unused[0]]} is no part of an ℓ∞-dist net or a SortNet")
