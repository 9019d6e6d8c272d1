"""A pair of arrays, or a pandas `DataFrame`."""

import sys
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from timm.utils import natural_key
from torch import Tensor
from torch.utils.data import TensorDataset

from ...utils.errors import UsageError, as_usage_error
from ...utils.logits import class_indices
from ..images import scaled
from ..split import Arrays, DataConfig, Split

_LABEL_COLUMNS = ("label", "target", "class", "y")


def as_tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [value.cpu().numpy() for value in values]
    with as_usage_error(f"{name} must be numbers in an array"):
        return torch.from_numpy(np.array(values))


def _has_channels_last(shape: torch.Size, from_torch: bool) -> bool:
    """An image has one or three channels, or is square. torch's own order counts for a tensor that may have it."""
    _, first, middle, last = shape
    could_be_first = first in (1, 3) or middle == last != first
    could_be_last = last in (1, 3) or first == middle != last
    if could_be_first != could_be_last:
        return could_be_last
    is_cube = first == middle == last
    if is_cube and first == 1:
        return False
    if from_torch and (could_be_first or not is_cube):
        return False
    raise UsageError(
        f"inputs of shape {tuple(shape)} may be volumes, which are not supported, or images with their channels first "
        "or last; if they are images, give --channels first or --channels last"
    )


def as_inputs(values: Any, config: DataConfig) -> Tensor:
    """A batch, with its channels first. Images of uint8 stay so, and all else becomes float32."""
    inputs = as_tensor(values, "the inputs")
    if inputs.ndim < 2 or not inputs.numel():
        raise UsageError(f"expected images or rows, but the inputs have the shape {tuple(inputs.shape)}")
    if inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4:
        said = config.channels
        is_last = said == "last" if said else _has_channels_last(inputs.shape, isinstance(values, Tensor))
        inputs = inputs.movedim(3, 1) if is_last else inputs
    if inputs.ndim == 2 or inputs.is_floating_point():
        return inputs.float()
    if inputs.dtype == torch.uint8 and (config.pixel_max or 255) >= 255:
        return inputs
    return scaled(inputs, config.pixel_max, "the array") if config.pixel_max else inputs.float()


def numbered(labels: Any, count: int) -> tuple[np.ndarray, list[str] | None]:
    """Class indices, and for labels of text the classes' names, in the order that folders of those names have."""
    array = None if isinstance(labels, Tensor) else np.asarray(labels)
    if array is None or array.dtype.kind not in "OSUT":
        return class_indices(as_tensor(labels, "the labels"), count).numpy(), None
    texts = [label.decode() if isinstance(label, bytes) else label for label in array.reshape(-1).tolist()]
    if all(isinstance(label, int) for label in texts):
        return numbered(texts, count)
    if odd := [n for n, label in enumerate(texts) if not (isinstance(label, str) and label.strip())]:
        raise UsageError(f"labels must be all numbers or all text, but label {odd[0]} is {texts[odd[0]]!r}")
    names = sorted(set(texts), key=lambda name: (natural_key(name), name))
    numbers = {name: n for n, name in enumerate(names)}
    return class_indices([numbers[label] for label in texts], count).numpy(), names


def from_arrays(inputs: Any, labels: Any, config: DataConfig) -> Split:
    if _is_table(inputs):
        return replace(from_arrays(_features(inputs), labels, config), feature_names=list(map(str, inputs.columns)))
    inputs = as_inputs(inputs, config)
    indices, names = numbered(labels, len(inputs))
    return Split(Arrays(inputs, indices), names, is_numbered=names is None, shape=tuple(inputs.shape[1:]))


def read_pair(data: Any, config: DataConfig) -> Split | None:
    data = data.tensors if type(data) is TensorDataset else data
    if not isinstance(data, tuple | list) or len(data) != 2:
        return None
    second = data[1]
    is_two_batches = isinstance(second, tuple | list) and second and getattr(second[0], "ndim", 0) > 1
    return None if is_two_batches else from_arrays(data[0], second, config)


def _is_table(data: Any) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def _features(table: Any) -> np.ndarray:
    if not table.columns.is_unique:
        raise UsageError(f"the DataFrame has two columns named {table.columns[table.columns.duplicated()][0]!r}")
    for name, column in table.items():
        if column.dtype.kind not in "biuf":
            raise UsageError(f"the column {name!r} holds {column.dtype}, not numbers; drop it, or encode it")
        if column.isna().any():
            raise UsageError(f"the column {name!r} has no value in row {column.isna().idxmax()!r}; fill it, or drop it")
    return table.to_numpy(np.float32)


def read_table(data: Any, config: DataConfig) -> Split | None:
    if not _is_table(data):
        return None
    wanted = config.label_column
    found = [name for name in data.columns if (str(name) == wanted if wanted else str(name).lower() in _LABEL_COLUMNS)]
    if len(found) != 1:
        columns = ", ".join(map(str, data.columns[:20]))
        raise UsageError(f"give label_column, the name of the one column that holds the labels, among: {columns}")
    return from_arrays(data.drop(columns=found), data[found[0]].to_numpy(), config)


def with_features(split: Split, names: list[str], owner: str) -> Split:
    """A table's columns, in the order of `names`."""
    own = list(split.feature_names or names)
    if odd := sorted(set(own) ^ set(names)):
        raise UsageError(f"only one of {owner} and the DataFrame has the column {odd[0]!r}")
    if own == names:
        return split
    items = replace(split.items, inputs=split.items.inputs[:, [own.index(name) for name in names]])
    return replace(split, items=items, feature_names=names)
