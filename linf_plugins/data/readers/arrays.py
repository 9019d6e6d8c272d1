"""Read a pair of arrays or a pandas `DataFrame`."""

import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from timm.utils import natural_key
from torch import Tensor
from torch.utils.data import TensorDataset

from ...utils.errors import UsageError, as_usage_error
from ...utils.logits import class_indices
from ..classes import check_names_are_distinct
from ..images import MAX_8_BIT, brightest_pixel, check_range_is_used, scale_pixels
from ..split import Arrays, DataConfig, Split

DataFrame = Any
"""pandas is not a dependency."""

_LABEL_COLUMNS = ("label", "target", "class", "y")
_ROW_NUMBER_COLUMN = re.compile(r"unnamed: \d+|index|level_0|id", re.IGNORECASE)
_MIN_FLOAT32_STEPS = 100
"""The range of a feature must span at least this many float32 values."""
_MIN_ROWS_TO_CHECK_PRECISION = 8


def as_tensor(values: Any, name: str) -> Tensor:
    """Return numbers in any container as a tensor on the CPU."""
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [value.cpu().numpy() for value in values]
    with as_usage_error(f"{name} must be numbers in an array"):
        return torch.from_numpy(np.array(values))


def _has_channels_last(shape: torch.Size, from_torch: bool) -> bool:
    """Infer the layout: an image has one or three channels, or is square. A tensor defaults to channels first."""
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


def check_fits_float32(rows: Tensor, names: list[str] | None = None) -> None:
    """Raise if float32 would erase the differences within a feature, as it does for nearby Unix times."""
    if rows.ndim != 2 or rows.element_size() < 4 or rows.dtype == torch.float32:
        return
    if len(rows) < _MIN_ROWS_TO_CHECK_PRECISION:
        return
    values = rows.numpy()
    low = values.min(0).astype(np.float64)
    high = values.max(0).astype(np.float64)
    magnitude = np.maximum(np.abs(low), np.abs(high))
    is_varying = high - low > 1e-13 * magnitude  # anything less is round-off in a constant
    is_narrow = high - low < _MIN_FLOAT32_STEPS * np.finfo(np.float32).eps * magnitude
    for n in np.flatnonzero(is_varying & is_narrow):
        if (values[:, n].astype(np.float32).astype(np.float64) != values[:, n]).any():
            raise UsageError(
                f"{f'the column {names[n]!r}' if names else f'feature {n}'} ranges only from {float(low[n])} to "
                f"{float(high[n])}, which float32 cannot resolve; subtract a constant from it, such as its minimum"
            )


def as_inputs(values: object, config: DataConfig) -> Tensor:
    """Return a batch with its channels first. uint8 images stay uint8, and everything else becomes float32."""
    inputs = as_tensor(values, "the inputs")
    if inputs.ndim < 2 or not inputs.numel():
        raise UsageError(f"expected images or rows, but the inputs have the shape {tuple(inputs.shape)}")
    if inputs.ndim == 3:
        inputs = inputs[:, None]
    elif inputs.ndim == 4:
        if config.channels:
            is_last = config.channels == "last"
        else:
            is_last = _has_channels_last(inputs.shape, isinstance(values, Tensor))
        inputs = inputs.movedim(3, 1) if is_last else inputs
    if inputs.ndim == 2 or inputs.is_floating_point():
        return inputs.float()
    if inputs.dtype == torch.uint8 and (config.pixel_max or MAX_8_BIT) >= MAX_8_BIT:
        return inputs
    return scale_pixels(inputs, config.pixel_max, "the array") if config.pixel_max else inputs.float()


def is_scaled(inputs: Tensor, config: DataConfig) -> bool:
    """Return True if the batch holds integer pixels that reach the model divided by the value of white."""
    if inputs.ndim < 3 or inputs.is_floating_point():
        return False
    return inputs.dtype == torch.uint8 or bool(config.pixel_max)


def check_values(inputs: Tensor, config: DataConfig) -> None:
    """Raise if a batch, as the user gave it, would lose its meaning when it is converted."""
    check_fits_float32(inputs)
    if inputs.numel() and is_scaled(inputs, config) and not config.pixel_max:
        check_range_is_used(map(brightest_pixel, inputs.split(256)), "the data")


def encode_labels(labels: object, count: int) -> tuple[np.ndarray, list[str] | None]:
    """Return class indices, and for text labels the class names, in the order that folders of those names have."""
    array = None if isinstance(labels, Tensor) else np.asarray(labels)
    if array is None or array.dtype.kind not in "OSUT":
        return class_indices(as_tensor(labels, "the labels"), count).numpy(), None
    texts = [label.decode() if isinstance(label, bytes) else label for label in array.reshape(-1).tolist()]
    if all(isinstance(label, int) for label in texts):
        return encode_labels(texts, count)
    for n, label in enumerate(texts):
        if not (isinstance(label, str) and label.strip()):
            raise UsageError(f"labels must be all numbers or all text, but label {n} is {label!r}")
    names = sorted(set(texts), key=lambda name: (natural_key(name), name))
    check_names_are_distinct(names, "the data")
    indices = {name: n for n, name in enumerate(names)}
    return class_indices([indices[label] for label in texts], count).numpy(), names


def from_arrays(values: Any, labels: object, config: DataConfig) -> Split:
    """Return a split of inputs, which may be a `DataFrame`, and their labels."""
    if _is_table(values):
        return replace(from_arrays(_features(values), labels, config), feature_names=list(map(str, values.columns)))
    given = as_tensor(values, "the inputs")
    if given.ndim == 4 and not config.channels and not isinstance(values, Tensor):
        config = replace(config, channels="last" if _has_channels_last(given.shape, from_torch=False) else "first")
    inputs = as_inputs(given, config)
    check_values(given, config)
    indices, names = encode_labels(labels, len(inputs))
    return Split(
        Arrays(inputs, indices),
        names,
        is_numbered=names is None,
        shape=tuple(inputs.shape[1:]),
        is_scaled=is_scaled(given, config),
    )


def _is_scalar(value: object) -> bool:
    return isinstance(value, int | float | str | bytes) or getattr(value, "ndim", None) == 0


def is_list_of_examples(data: object) -> bool:
    """Return True for a sequence of `(input, label)` pairs. In a sequence of batches, the labels are not scalars."""
    if not (isinstance(data, tuple | list) and data and isinstance(data[0], tuple | list) and len(data[0]) > 1):
        return False
    return _is_scalar(data[0][1]) and not _is_scalar(data[0][0])


def read_pair(data: object, config: DataConfig) -> Split | None:
    """Read `(inputs, labels)` or a `TensorDataset`. Return None for anything else."""
    if type(data) is TensorDataset:
        data = data.tensors
    if not isinstance(data, tuple | list) or len(data) != 2 or is_list_of_examples(data):
        return None
    first, second = data
    is_two_batches = isinstance(second, tuple | list) and second and getattr(second[0], "ndim", 0) > 1
    return None if is_two_batches else from_arrays(first, second, config)


def _is_table(data: object) -> bool:
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def _features(table: DataFrame) -> np.ndarray:
    if not table.columns.is_unique:
        raise UsageError(f"the DataFrame has two columns named {table.columns[table.columns.duplicated()][0]!r}")
    for name, column in table.items():
        if column.dtype.kind not in "biuf":
            raise UsageError(f"the column {name!r} holds {column.dtype}, not numbers; drop it, or encode it")
        if column.isna().any():
            raise UsageError(f"the column {name!r} has no value in row {column.isna().idxmax()!r}; fill it, or drop it")
        if _ROW_NUMBER_COLUMN.fullmatch(str(name)) and column.dtype.kind in "iu":
            raise UsageError(f"the column {name!r} looks like a row number; drop it, or rename it if it is a feature")
    values = table.to_numpy(np.float64, copy=True)
    check_fits_float32(torch.from_numpy(values), list(map(str, table.columns)))
    return values.astype(np.float32)


def _find_label_column(table: DataFrame, given: str | None) -> object:
    if given:
        found = [name for name in table.columns if str(name) == given]
    else:
        found = [name for name in table.columns if str(name).lower() in _LABEL_COLUMNS]
    columns = ", ".join(map(str, table.columns[:20]))
    if len(found) != 1:
        raise UsageError(f"give label_column, the name of the one column that holds the labels, among: {columns}")
    if not given and str(found[0]).lower() == "y" and "x" in (str(name).lower() for name in table.columns):
        raise UsageError(f"the column {found[0]!r} may be a coordinate like x; give label_column, among: {columns}")
    return found[0]


def read_table(data: DataFrame, config: DataConfig) -> Split | None:
    """Read a `DataFrame` that includes its labels. Return None for anything else."""
    if not _is_table(data):
        return None
    label_column = _find_label_column(data, config.label_column)
    return from_arrays(data.drop(columns=[label_column]), data[label_column].to_numpy(), config)


def find_columns(columns: Iterable[object], names: Sequence[str], what: str) -> list[int]:
    """Return the position of each of `names` among the columns of a table."""
    keys = list(map(str, columns))
    for name in names:
        if keys.count(name) != 1:
            raise UsageError(f"{what} must have exactly one column named {name!r}")
    return [keys.index(name) for name in names]


def with_features(split: Split, names: list[str], owner: str) -> Split:
    """Return the split with its columns in the order of `names`. Columns without names keep their order."""
    own = list(split.feature_names or names)
    if own == names:
        return split
    positions = find_columns(own, names, "the DataFrame")
    if len(own) > len(names):
        raise UsageError(f"{owner} does not have the column {min(set(own) - set(names))!r}; drop it from the DataFrame")
    items = replace(split.items, inputs=split.items.inputs[:, positions])
    return replace(split, items=items, feature_names=names)
