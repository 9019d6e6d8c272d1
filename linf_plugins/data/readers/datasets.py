"""A torch `Dataset`, a `DataLoader`, or any iterable of batches."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data

from ...utils.errors import UsageError
from ...utils.logits import class_indices
from ..images import Picture, check_range_is_used, from_pillow
from ..split import Batch, DataConfig, Split, in_domain
from .arrays import as_inputs, as_tensor, numbered, read_pair


def _pair(item: Any, source: Any) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise UsageError(f"a {type(source).__name__} must yield (input, label) pairs, but yields {type(item).__name__}")
    return item[0], item[1]


def _inputs(batch: Any, config: DataConfig, domain: Any) -> Tensor:
    inputs = as_inputs(batch, config)
    return in_domain(inputs, domain) if inputs.is_floating_point() else inputs


@dataclass(frozen=True)
class _Items:
    dataset: Any
    config: DataConfig
    labels: np.ndarray | None = None
    files: list[str] | None = None
    domain: Any = None

    def __len__(self) -> int:
        return len(self.dataset)

    def within(self, domain: Any) -> "_Items":
        return replace(self, domain=domain)

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        value, label = _pair(self.dataset[index], self.dataset)
        if self.labels is None:
            label = class_indices(as_tensor(label, "a label").reshape(1, -1), 1)
        label = int(label if self.labels is None else self.labels[index])
        if isinstance(value, Image.Image):
            return from_pillow(value, f"item {index} of the dataset", self.config.pixel_max), label
        batch = value[None] if isinstance(value, Tensor) else np.asarray(value)[None]
        return _inputs(batch, self.config, self.domain)[0], label


def from_dataset(dataset: Any, config: DataConfig) -> Split:
    """Its transforms may be random, so its items are asked for again in every epoch."""
    if not len(dataset):
        raise UsageError(f"the {type(dataset).__name__} is empty")
    if type(dataset) is torch_data.Subset:
        return from_dataset(dataset.dataset, config).subset(np.array(dataset.indices))
    if (arrays := read_pair(dataset, config)) is not None:
        return arrays
    items, names, has_text = _Items(dataset, config), None, isinstance(_pair(dataset[0], dataset)[1], str)
    if has_text:
        labels, names = numbered([dataset[n][1] for n in range(len(dataset))], len(dataset))
        items = replace(items, labels=labels)
    elif getattr(dataset, "target_transform", None) is None:  # or else its lists are of other labels
        if hasattr(classes := getattr(dataset, "classes", None), "__len__"):
            names = list(map(str, classes))  # type: ignore[arg-type]
        if type(dataset).__module__.startswith(("torchvision.", "linf_plugins.")) and hasattr(dataset, "targets"):
            files = [str(file) for file, _ in getattr(dataset, "samples", ())]
            items = replace(items, labels=np.asarray(dataset.targets), files=files or None)
    split = Split(items, names, is_numbered=not has_text, is_fixed=False)
    if not isinstance(first := dataset[0][0], Image.Image):
        return replace(split, shape=tuple(items[0][0].shape))  # type: ignore[union-attr]
    if first.mode.startswith("I") and not config.pixel_max:
        brightest = [float(image.max()) for image, _ in split.examples(256) if isinstance(image, Tensor)]
        check_range_is_used(brightest, "the dataset")
    return split


class Batches(torch_data.IterableDataset):
    """Batches that reach the model as they are."""

    domain: Any = None

    def __init__(self, loader: Iterable, config: DataConfig) -> None:
        self.loader, self.config = loader, config
        batches = iter(loader)
        if (first := next(batches, None)) is None:
            raise UsageError("the loader yields no batch")
        self.shape = tuple(self._checked(first)[0].shape[1:])
        self._can_restart = batches is not loader
        self._begun: list[Iterator] = [chain([first], batches)]  # a list, which the copies from `within` share

    def _checked(self, batch: Any) -> Batch:
        values, labels = _pair(batch, self.loader)
        inputs = _inputs(values, self.config, self.domain)
        return inputs, class_indices(as_tensor(labels, "a loader's labels"), len(inputs))

    def within(self, domain: Any) -> "Batches":
        batches = copy.copy(self)
        batches.domain = domain
        return batches

    def __len__(self) -> int:
        """It is not known."""
        return 0

    def __iter__(self) -> Iterator[Batch]:
        if not self._begun and not self._can_restart:
            raise UsageError("the batches are needed twice, and a generator yields them once; pass a list or a loader")
        return map(self._checked, self._begun.pop() if self._begun else self.loader)


def _dataset_behind(loader: torch_data.DataLoader) -> Any:
    """None for a loader that does more than choose items, shuffle them and stack them."""
    if loader.collate_fn is not torch_data.default_collate or type(loader.batch_sampler) is not torch_data.BatchSampler:
        return None
    dataset, sampler = loader.dataset, loader.batch_sampler.sampler
    if type(sampler) is torch_data.SubsetRandomSampler:
        return torch_data.Subset(dataset, sorted(map(int, sampler.indices)))
    is_shuffle = type(sampler) is torch_data.RandomSampler and not sampler.replacement
    takes_each_once = is_shuffle or type(sampler) is torch_data.SequentialSampler
    return dataset if takes_each_once and len(sampler) == len(dataset) else None  # type: ignore[arg-type]


def read(data: Any, config: DataConfig) -> Split | None:
    if isinstance(data, torch_data.IterableDataset):
        data = torch_data.DataLoader(data, 64)
    elif isinstance(data, torch_data.DataLoader) and (dataset := _dataset_behind(data)) is not None:
        data = dataset
    if isinstance(data, torch_data.Dataset) and hasattr(data, "__len__"):
        return from_dataset(data, config)
    if not isinstance(data, Iterable) or isinstance(data, torch.Tensor | np.ndarray | dict):
        return None
    classes = getattr(getattr(data, "dataset", None), "classes", None)
    batches = Batches(data, config)
    return Split(batches, None if classes is None else list(map(str, classes)), shape=batches.shape, is_fixed=False)
