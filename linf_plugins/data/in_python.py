"""Data that a user holds in Python: a pair of arrays, a `Dataset`, or a loader."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from ..errors import UsageError, refusals_of
from ..layers.domain import Domain
from ..layers.logits import class_indices
from .images import eight_bit
from .split import ArrayImages, Split, TensorInputs
from .transfer import Batch

_ROUND_OFF = 1e-5


def _tensor(values: Any, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().cpu()
    if isinstance(values, list | tuple) and values and isinstance(values[0], Tensor):
        values = [value.cpu().numpy() for value in values]
    with refusals_of(f"{name} must be numbers in an array"):
        return torch.from_numpy(np.array(values))


def _channels_first(inputs: Tensor, from_torch: bool) -> Tensor:
    """torch puts the channels first, and NumPy and Keras last. Where either could be meant, the library decides."""
    if inputs.ndim == 3:
        return inputs[:, None]
    if inputs.ndim != 4:
        return inputs
    could_be_first, could_be_last = inputs.shape[1] in (1, 3), inputs.shape[3] in (1, 3)
    return inputs.movedim(3, 1) if could_be_last and not (could_be_first and from_torch) else inputs


def _floats(inputs: Tensor, domain: Any) -> Tensor:
    """uint8 images are divided by 255. All other values stay as they are, and must lie in the domain."""
    inputs = inputs / 255 if inputs.dtype == torch.uint8 and inputs.ndim > 2 else inputs.float()
    limits = Domain.of(domain, inputs, _ROUND_OFF)
    return inputs.clamp(limits.low.to(inputs), limits.high.to(inputs))


def from_arrays(inputs: Any, labels: Any, domain: Any) -> Split:
    inputs = _channels_first(_tensor(inputs, "the inputs"), isinstance(inputs, Tensor))
    if inputs.ndim < 2 or not inputs.numel():
        raise UsageError(f"expected images or rows, but the inputs have the shape {tuple(inputs.shape)}")
    indices = class_indices(_tensor(labels, "the labels"), len(inputs)).numpy()
    classes, shape = int(indices.max()) + 1, tuple(inputs.shape[1:])
    if inputs.dtype == torch.uint8 and inputs.ndim == 4 and shape[0] in (1, 3):
        pixels = inputs.movedim(1, 3).squeeze(3).contiguous().numpy()
        return Split(ArrayImages(pixels, indices), classes, shape=shape)
    return Split(TensorInputs(_floats(inputs, domain), indices), classes, shape=shape, fixed=False)


def within(split: Split, domain: Any) -> Split:
    """Floats from a file are read before the domain is known. This checks them against it."""
    if not isinstance(split.items, TensorInputs):
        return split
    return replace(split, items=replace(split.items, inputs=_floats(split.items.inputs, domain)))


def _pair(item: Any, source: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise UsageError(f"a {type(source).__name__} must yield (input, label) pairs, but yields {type(item).__name__}")
    return item[0], item[1]


@dataclass(frozen=True)
class _DatasetItems:
    dataset: Any
    domain: Any

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> tuple[Image.Image | Tensor, int]:
        value, label = _pair(self.dataset[index], self.dataset)
        label = int(class_indices(_tensor(label, "a label").reshape(1, -1), 1))
        if isinstance(value, Image.Image):
            return eight_bit(value, f"item {index} of the dataset"), label
        batch = _channels_first(_tensor(value, "an input")[None], isinstance(value, Tensor))
        return _floats(batch, self.domain)[0], label


def _from_dataset(dataset: Any, domain: Any) -> Split:
    """Its transforms may be random, so its items are asked for again in every epoch."""
    if not len(dataset):
        raise UsageError(f"the {type(dataset).__name__} is empty")
    items = _DatasetItems(dataset, domain)
    first, _ = items[0]
    classes: Any = getattr(dataset, "classes", None)
    count = len(classes) if hasattr(classes, "__len__") else None
    return Split(items, count, shape=tuple(first.shape) if isinstance(first, Tensor) else None, fixed=False)


def count_labels(split: Split) -> int:
    """The number of classes of a dataset that does not say, from a pass over it."""
    return 1 + max(split.items[n][1] for n in range(len(split.items)))


class LoadedBatches(IterableDataset):
    """A loader's batches, which reach the model as they are."""

    def __init__(self, loader: Iterable, domain: Any) -> None:
        self.loader, self.domain = loader, domain
        batches = iter(loader)
        if (first := next(batches, None)) is None:
            raise UsageError("the loader yields no batch")
        self.shape = tuple(self._checked(first)[0].shape[1:])
        self._begun: Iterator | None = chain([first], batches)
        self._can_restart = batches is not loader

    def _checked(self, batch: Any) -> Batch:
        inputs, labels = _pair(batch, self.loader)
        inputs = _floats(_channels_first(_tensor(inputs, "the inputs"), isinstance(inputs, Tensor)), self.domain)
        return inputs, class_indices(_tensor(labels, "the labels"), len(inputs))

    def __len__(self) -> int:
        """0 where it is not known."""
        dataset: Any = getattr(self.loader, "dataset", None)
        return len(dataset) if hasattr(dataset, "__len__") else 0

    def __iter__(self) -> Iterator[Batch]:
        if self._begun is None and not self._can_restart:
            raise UsageError("the batches are needed twice, and a generator yields them once; pass a list or a loader")
        batches, self._begun = self._begun or iter(self.loader), None
        return map(self._checked, batches)


def _is_pair_of_arrays(data: Any) -> bool:
    """A list of two batches is a pair too, but its second member is not labels."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        return False
    second = data[1]
    return not (isinstance(second, tuple | list) and second and getattr(second[0], "ndim", 0) > 1)


def as_split(data: Any, domain: Any, loaders: bool = False) -> Split:
    """`loaders` says whether batches are welcome too."""
    if isinstance(data, TensorDataset) and len(data.tensors) == 2:
        data = data.tensors
    if _is_pair_of_arrays(data):
        return from_arrays(data[0], data[1], domain)
    if isinstance(data, Dataset) and hasattr(data, "__len__") and not isinstance(data, IterableDataset):
        return _from_dataset(data, domain)
    if isinstance(data, Iterable) and not isinstance(data, Tensor | np.ndarray | dict):
        if not loaders:
            raise UsageError(
                f"training draws its own batches, and cannot take a {type(data).__name__}; pass a Dataset that can be "
                "indexed, such as loader.dataset, or use CertifiedTask or PyramidTask in your own loop"
            )
        batches = LoadedBatches(DataLoader(data, 64) if isinstance(data, IterableDataset) else data, domain)
        return Split(batches, shape=batches.shape, fixed=False)
    raise UsageError(f"data must be a path, a Dataset or a pair (inputs, labels), but is a {type(data).__name__}")
