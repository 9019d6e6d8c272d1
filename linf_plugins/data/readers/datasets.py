"""Read a torch `Dataset`, a `DataLoader`, or any iterable of batches.

A label is always what the dataset yields. Attributes such as `targets` and `classes` can be stale, so they are used
only where they agree with it.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils import data as torch_data
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from ...utils.errors import UsageError
from ...utils.logits import class_indices
from ..classes import match_names
from ..images import Picture, brightest_pixel, check_range_is_used, from_pillow, read_image
from ..split import Arrays, Batch, DataConfig, Split, ValueRange, clamp_to_domain, spread_indices
from .arrays import (
    as_inputs,
    as_tensor,
    check_fits_float32,
    check_values,
    encode_labels,
    is_list_of_examples,
    is_scaled,
    read_pair,
)

MapDataset = Any
"""A `Dataset` with a length. torch has no type for it."""

_PROBED_ITEMS = 16
_PROBED_WRAPPED_ITEMS = 64
_MAX_READ_AHEAD_EXAMPLES = 60_000
_MAX_READ_AHEAD_BYTES = 256 << 20


def _as_pair(item: object, source: object) -> tuple[Any, Any]:
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise UsageError(f"a {type(source).__name__} must yield (input, label) pairs, but yields {type(item).__name__}")
    return item[0], item[1]


def _as_batch(value: object) -> Tensor | np.ndarray:
    return value[None] if isinstance(value, Tensor) else np.asarray(value)[None]


def _class_index(label: object) -> int:
    if type(label) is int and label >= 0:
        return label
    return int(class_indices(as_tensor(label, "a label").reshape(1, -1), 1))


def _is_library_dataset(dataset: MapDataset) -> bool:
    """Return True if torchvision or this package implements `__getitem__`, so that its attributes are known."""
    return getattr(type(dataset).__getitem__, "__module__", "").startswith(("torchvision.", "linf_plugins."))


class _TransformInputs:
    """Read the inputs of a dataset's `transform`, which are the same however the dataset is augmented."""

    def __init__(self, dataset: MapDataset) -> None:
        self.dataset = copy.copy(dataset)
        # A user's dataset may cache or process the transform's result, so there it must still run.
        self.transform = None if _is_library_dataset(dataset) else dataset.transform
        self.inputs: list[object] = []
        vars(self.dataset)["transform"] = self._intercept

    def _intercept(self, *args: object, **kwargs: object) -> object:
        value = args[0] if args else kwargs["image"]  # albumentations takes the image as a keyword
        self.inputs.append(copy.deepcopy(value) if self.transform else value)
        return self.transform(*args, **kwargs) if self.transform else value

    def __getitem__(self, index: int) -> tuple[object, object]:
        self.inputs.clear()
        value, label = _as_pair(self.dataset[index], self.dataset)
        return self.inputs[0] if self.inputs else value, label


@dataclass(frozen=True)
class _DatasetItems:
    """The items of a user's `Dataset`, converted to pictures and class indices."""

    dataset: MapDataset
    config: DataConfig
    labels: np.ndarray | None = None
    files: list[str] | None = None
    has_text_labels: bool = False
    originals: _TransformInputs | None = None
    domain: ValueRange = None
    _labels_read: dict[int, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.dataset)

    def within(self, domain: ValueRange) -> "_DatasetItems":
        return replace(self, domain=domain)

    def _read(self, dataset: MapDataset, index: int) -> tuple[object, int]:
        value, label = _as_pair(dataset[index], self.dataset)
        label = int(self.labels[index]) if self.has_text_labels and self.labels is not None else _class_index(label)
        self._labels_read[index] = label
        return value, label

    def _as_picture(self, value: object, index: int) -> Picture:
        if isinstance(value, Image.Image):
            return from_pillow(value, f"item {index} of the dataset", self.config.pixel_max)
        return as_inputs(_as_batch(value), self.config)[0]

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        value, label = self._read(self.dataset, index)
        picture = self._as_picture(value, index)
        if isinstance(picture, Tensor) and picture.is_floating_point():
            picture = clamp_to_domain(picture[None], self.domain)[0]
        return picture, label

    def read_original(self, index: int) -> Picture:
        """Return an input as it is before the dataset's `transform`, where that is known."""
        if self.files:
            return read_image(self.files[index], self.config.pixel_max)
        value, _ = self._read(self.originals or self.dataset, index)
        return self._as_picture(value, index)

    def read_label(self, index: int) -> int:
        if index not in self._labels_read:
            self._read(self.dataset, index)
        return self._labels_read[index]


def _with_originals(items: _DatasetItems) -> _DatasetItems:
    """Give the items access to the inputs of the dataset's `transform`, if it has one and always calls it."""
    if getattr(items.dataset, "__dict__", {}).get("transform") is not None:
        with suppress(Exception):  # the transform may accept anything, such as a path
            originals = _TransformInputs(items.dataset)
            items._as_picture(originals[0][0], 0)
            if originals.inputs:
                return replace(items, originals=originals)
    return items


def _listed_labels(items: _DatasetItems) -> np.ndarray | None:
    """Return the labels that the dataset lists, if a spot check shows that they are the ones it yields."""
    dataset = items.dataset
    if not _is_library_dataset(dataset) or getattr(dataset, "target_transform", None) is not None:
        return None
    listed = (
        [sample[1] for sample in dataset.samples] if hasattr(dataset, "samples") else getattr(dataset, "targets", ())
    )
    labels = np.asarray(listed)
    if labels.shape != (len(dataset),) or labels.dtype.kind not in "iu":
        return None
    agrees = all(labels[n] == items.read_label(n) for n in spread_indices(len(labels), _PROBED_ITEMS).tolist())
    return labels.astype(np.int64) if agrees else None


def _image_files(dataset: MapDataset) -> list[str] | None:
    if not _is_library_dataset(dataset):
        return None
    if isinstance(dataset, ImageFolder) and dataset.loader is default_loader:
        return [str(file) for file, _ in dataset.samples]
    return getattr(dataset, "files", None) if type(dataset).__module__.startswith("linf_plugins.") else None


def _class_names(dataset: MapDataset) -> list[str] | None:
    """Return the name of each label that a dataset yields, looking inside a `Subset` or a `ConcatDataset`."""
    if isinstance(dataset, torch_data.Subset) and not hasattr(dataset, "classes"):
        return _class_names(dataset.dataset) if type(dataset) is torch_data.Subset else None
    if type(dataset) is torch_data.ConcatDataset:
        named = [names for names in map(_class_names, dataset.datasets) if names]
        for names in named:
            if names != named[0]:
                raise UsageError(
                    f"the parts of the ConcatDataset number their classes differently, {named[0][:10]} and "
                    f"{names[:10]}; pass the ConcatDataset itself, so that they are matched by name"
                )
        return named[0] if named else None
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, Sized) or getattr(dataset, "target_transform", None) is not None:
        return None
    names = list(map(str, classes))  # type: ignore[call-overload]
    if isinstance(dataset, ImageFolder):  # editing `samples` can renumber the classes and leave their names behind
        for n in spread_indices(len(dataset.samples), 256):
            file, label = dataset.samples[n]
            folders = set(Path(file).parts)
            if not folders.isdisjoint(names) and (label not in range(len(names)) or names[label] not in folders):
                return None
    return names


class _LabelRecorder:
    """A stand-in for a dataset, which records the labels that are read from it."""

    def __init__(self, dataset: MapDataset) -> None:
        self._dataset = dataset
        self.recorded_labels: list[object] = []

    def __getattr__(self, name: str) -> object:
        return getattr(self._dataset, name)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> object:
        item = self._dataset[index]
        self.recorded_labels.append(item[1])
        return item


def _passes_labels_on(wrapper: MapDataset, attribute: str) -> bool:
    """Return True if a spot check shows that a dataset yields the labels of the dataset in its `attribute`."""
    inner = vars(wrapper)[attribute]
    recorder = _LabelRecorder(inner)
    wrapper = copy.copy(wrapper)
    wrapper.__dict__[attribute] = recorder
    for index in spread_indices(len(wrapper), _PROBED_WRAPPED_ITEMS).tolist():
        recorder.recorded_labels.clear()
        label = wrapper[index][1]
        if not recorder.recorded_labels and len(inner) == len(wrapper):  # it has a cache, or reads the files itself
            recorder[index]
        if not recorder.recorded_labels or _class_index(label) != _class_index(recorder.recorded_labels[-1]):
            return False
    return True


def _wrapped_names(dataset: MapDataset, outer: tuple[int, ...] = ()) -> list[str] | None:
    """Return the class names of a dataset that this one holds, at any depth, if its labels arrive unchanged."""
    outer = (*outer, id(dataset))
    for attribute, inner in getattr(dataset, "__dict__", {}).items():
        if isinstance(inner, torch_data.Dataset) and id(inner) not in outer:
            names = _class_names(inner) or _wrapped_names(inner, outer)
            with suppress(Exception):  # a user's class may reject the copy or the stand-in in any way
                if names and _passes_labels_on(dataset, attribute):
                    return names
    return None


def _with_sample_loader(holder: Iterable, outer: tuple[int, ...] = ()) -> tuple[Iterable, torch_data.DataLoader] | None:
    """Return a copy of an iterable in which the `DataLoader`, at any depth, yields only a sample, and that loader."""
    if isinstance(holder, torch_data.DataLoader):
        indices = spread_indices(len(holder.dataset), _PROBED_WRAPPED_ITEMS).tolist()  # type: ignore[arg-type]
        sample = torch_data.Subset(holder.dataset, indices)
        loader = torch_data.DataLoader(sample, holder.batch_size or _PROBED_ITEMS, collate_fn=holder.collate_fn)
        return loader, loader
    outer = (*outer, id(holder))
    for attribute, inner in getattr(holder, "__dict__", {}).items():
        found = _with_sample_loader(inner, outer) if isinstance(inner, Iterable) and id(inner) not in outer else None
        if found:
            holder = copy.copy(holder)
            holder.__dict__[attribute] = found[0]
            return holder, found[1]
    return None


def _held_loader_names(holder: Iterable) -> list[str] | None:
    """Return the class names of a loader inside an iterable, such as a progress bar, if its labels arrive unchanged."""
    with suppress(Exception):  # a user's class may reject the copy or the stand-in in any way
        found = _with_sample_loader(holder)
        if found:
            holder, loader = found
            dataset = loader.dataset.dataset  # type: ignore[attr-defined]
            names = _class_names(dataset) or _wrapped_names(dataset)
            if names and _first_labels(holder, len(loader)) == _first_labels(loader, len(loader)):
                return names
    return None


def _first_labels(batches: Iterable, count: int) -> list[list]:
    return [as_tensor(batch[1], "a loader's labels").tolist() for batch in islice(batches, count)]


@dataclass(frozen=True)
class _Concatenation:
    """The examples of several splits, one after another."""

    parts: Sequence[Split]
    ends: np.ndarray
    labels: np.ndarray | None
    files: list[str] | None

    def __len__(self) -> int:
        return int(self.ends[-1])

    def within(self, domain: ValueRange) -> "_Concatenation":
        return replace(self, parts=[part.within(domain) for part in self.parts])

    def _locate(self, index: int) -> tuple[Split, int]:
        n = int(np.searchsorted(self.ends, index, side="right"))
        part = self.parts[n]
        return part, int(part.positions(np.asarray(index - self.ends[n] + len(part))))

    def __getitem__(self, index: int) -> tuple[Picture, int]:
        part, position = self._locate(index)
        image, label = part.items[position]
        return image, label if part.relabel is None else int(part.relabel[label])

    def read_original(self, index: int) -> Picture:
        part, position = self._locate(index)
        return part.items[position][0] if isinstance(part.items, Arrays) else part.items.read_original(position)


def _merge_class_names(parts: list[Split]) -> tuple[list[Split], list[str] | None]:
    """Renumber the parts to one list of classes. Each `ImageFolder` numbers only the folders that it has."""
    longest = max(parts, key=lambda part: len(part.names or ()))
    names = list(longest.names or ())
    if all(not part.names or list(part.names) == names for part in parts):
        return parts, names or None
    if not all(part.names for part in parts):
        raise UsageError("some parts of the ConcatDataset have different classes, and others do not name theirs")
    renumbered = []
    for part in parts:
        own = part.names or []
        names += [name for name, match in zip(own, match_names(own, names), strict=True) if match is None]
        renumbered.append(part.relabelled([match or 0 for match in match_names(own, names)], None))
    return renumbered, names


def _from_concatenation(dataset: torch_data.ConcatDataset, config: DataConfig) -> Split:
    originals = [from_dataset(part, config) for part in dataset.datasets if len(part)]  # type: ignore[arg-type]
    wrapped_names = originals[0].wrapped_names
    if any(part.wrapped_names != wrapped_names for part in originals):
        originals = [replace(part, names=part.names or part.wrapped_names) for part in originals]
    parts, names = _merge_class_names(originals)
    labels = np.concatenate([part.labels() for part in parts]) if all(part.lists_labels for part in parts) else None
    files = None
    if all(getattr(part.items, "files", None) for part in parts):
        files = [part.items.files[position] for part in parts for position in part.positions().tolist()]
    return Split(
        _Concatenation(parts, np.cumsum([len(part) for part in parts]), labels, files),
        names,
        None if names else wrapped_names,
        is_numbered=parts is originals and all(part.is_numbered for part in parts),
        shape=parts[0].shape,
        is_fixed=False,
        is_scaled=any(part.is_scaled for part in parts),
    )


def _check_values(split: Split, first: object, config: DataConfig) -> None:
    dataset = split.items.dataset
    if split.is_scaled and not config.pixel_max and getattr(first, "mode", None) != "F":
        check_range_is_used((brightest_pixel(image) for image, _ in split.examples(256)), "the dataset")
    elif split.shape and len(split.shape) == 1 and as_tensor(first, "an input").dtype != torch.float32:
        rows = [as_tensor(dataset[n][0], "an input") for n in spread_indices(len(dataset), 256).tolist()]
        if all(row.shape == rows[0].shape for row in rows):
            check_fits_float32(torch.stack(rows))


def from_dataset(dataset: MapDataset, config: DataConfig) -> Split:
    """Return a split that reads the dataset again in every epoch, because its transforms may be random."""
    if not len(dataset):
        raise UsageError(f"the {type(dataset).__name__} is empty")
    if type(dataset) is torch_data.Subset:
        return from_dataset(dataset.dataset, config).subset(np.array(dataset.indices))
    if type(dataset) is torch_data.ConcatDataset:
        return _from_concatenation(dataset, config)
    arrays = read_pair(dataset, config)
    if arrays is not None:
        return arrays

    first, first_label = _as_pair(dataset[0], dataset)
    items = _DatasetItems(dataset, config, files=_image_files(dataset), has_text_labels=isinstance(first_label, str))
    if items.has_text_labels:
        labels, names = encode_labels([dataset[n][1] for n in range(len(dataset))], len(dataset))
        items = replace(items, labels=labels)
    else:
        names = _class_names(dataset)
    items = _with_originals(items)
    if not items.has_text_labels:
        items = replace(items, labels=_listed_labels(items))

    wrapped_names = None if names else _wrapped_names(dataset)
    split = Split(items, names, wrapped_names, is_numbered=not items.has_text_labels, is_fixed=False)
    if not isinstance(first, Image.Image):
        has_integer_pixels = is_scaled(as_tensor(_as_batch(first), "an input"), config)
        split = replace(split, shape=tuple(items[0][0].shape), is_scaled=has_integer_pixels)  # type: ignore[union-attr]
    _check_values(split, first, config)
    return split


class Batches(torch_data.IterableDataset):
    """Batches from a user's loader, which reach the model without resizing."""

    def __init__(self, loader: Iterable, config: DataConfig) -> None:
        self.loader = loader
        self.config = config
        self.domain: ValueRange = None
        batches = iter(loader)
        first = next(batches, None)
        if first is None:
            raise UsageError("the loader yields no batch")
        inputs = as_tensor(_as_pair(first, loader)[0], "the inputs")
        self.shape = tuple(self._convert(first)[0].shape[1:])
        self.is_scaled = is_scaled(inputs, config)
        check_values(inputs, config)
        self._can_restart = batches is not loader
        # These lists are shared with the copies that `within` makes.
        self._started: list[Iterator] = [chain([first], batches)]
        self._indexed: list[tuple[Split, bool]] = []

    def _convert(self, batch: object) -> Batch:
        values, labels = _as_pair(batch, self.loader)
        inputs = as_inputs(values, self.config)
        if inputs.is_floating_point():
            inputs = clamp_to_domain(inputs, self.domain)
        return inputs, class_indices(as_tensor(labels, "a loader's labels"), len(inputs))

    def within(self, domain: ValueRange) -> "Batches":
        batches = copy.copy(self)
        batches.domain = domain
        return batches

    def __len__(self) -> int:
        """Return 0, because the number of examples is unknown."""
        return 0

    def _start(self) -> Iterator:
        if self._started:
            return self._started.pop()
        if not self._can_restart:
            raise UsageError("the batches are needed twice, but a generator yields them once; pass a list or a loader")
        return iter(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        return map(self._convert, self._start())

    def _sampled_dataset(self) -> Split | None:
        """Return the items that a plain `DataLoader` draws from its dataset, or None if they are not examples."""
        loader = self.loader
        if type(loader) is not torch_data.DataLoader or loader.batch_sampler is None:
            return None
        with suppress(TypeError, UsageError):  # it has no length, or only its collate_fn understands the items
            len(loader)
            return from_dataset(loader.dataset, self.config).subset(np.array(list(chain(*loader.batch_sampler))))
        return None

    def _read_ahead(self) -> tuple[Split, bool]:
        """Return the first examples, and whether they are all. The next iteration still yields them."""
        batches = self._start()
        given = []
        examples: list[tuple[Tensor, int]] = []
        size = 0
        is_complete = True
        for batch in batches:
            given.append(batch)
            inputs, labels = self._convert(batch)
            examples += zip(inputs, labels.tolist(), strict=True)
            size += inputs.nbytes
            if len(examples) > _MAX_READ_AHEAD_EXAMPLES or size > _MAX_READ_AHEAD_BYTES:
                is_complete = False
                break
        self._started.append(chain(given, batches))
        return Split(examples), is_complete

    @property
    def indexed(self) -> Split:
        """The examples in a form that can be indexed. For a long stream, these are only the first ones."""
        if not self._indexed:
            sampled = self._sampled_dataset()
            self._indexed.append(self._read_ahead() if sampled is None else (sampled, True))
        return self._indexed[0][0]

    def select(self, indices: np.ndarray) -> "Batches":
        """Return batches of the examples that have these indices in `indexed`."""
        examples = self.indexed.subset(indices)
        if not self._indexed[0][1]:
            raise UsageError(
                "only some of these batches may be evaluated, because they include training examples or are sorted by "
                "class, but the stream is too long to select from; pass a Dataset instead"
            )
        loader: Any = self.loader
        if isinstance(examples.items, list):
            selected = [examples.items[position] for position in examples.positions().tolist()]
            batches = Batches(torch_data.DataLoader(selected, 64), replace(self.config, channels="first"))  # type: ignore[arg-type]
            return batches.within(self.domain)
        dataset = loader.dataset
        while type(dataset) is torch_data.Subset:  # the positions refer to the innermost dataset
            dataset = dataset.dataset
        subset = torch_data.Subset(dataset, examples.positions().tolist())
        batch_size = loader.batch_size or len(next(iter(loader.batch_sampler)))
        loader = torch_data.DataLoader(subset, batch_size, collate_fn=loader.collate_fn, num_workers=loader.num_workers)
        return Batches(loader, self.config).within(self.domain)


def _equivalent_dataset(loader: torch_data.DataLoader) -> MapDataset | None:
    """Return the loader's dataset if the loader only selects, shuffles and stacks its items."""
    if loader.collate_fn is not torch_data.default_collate or type(loader.batch_sampler) is not torch_data.BatchSampler:
        return None
    dataset = loader.dataset
    sampler = loader.batch_sampler.sampler
    if type(sampler) is torch_data.SubsetRandomSampler:
        return torch_data.Subset(dataset, sorted(map(int, sampler.indices)))
    is_shuffle = type(sampler) is torch_data.RandomSampler and not sampler.replacement
    draws_each_once = is_shuffle or type(sampler) is torch_data.SequentialSampler
    return dataset if draws_each_once and len(sampler) == len(dataset) else None  # type: ignore[arg-type]


def read_dataset(data: object, config: DataConfig) -> Split | None:
    """Read a `Dataset`, a list of examples, a loader or an iterable of batches. Return None for anything else."""
    if isinstance(data, torch_data.IterableDataset):
        data = torch_data.DataLoader(data, 64)
    elif isinstance(data, torch_data.DataLoader):
        dataset = _equivalent_dataset(data)
        data = data if dataset is None else dataset
    if is_list_of_examples(data) or (isinstance(data, torch_data.Dataset) and hasattr(data, "__len__")):
        return from_dataset(data, config)
    if not isinstance(data, Iterable) or isinstance(data, Tensor | np.ndarray | dict):
        return None
    dataset = getattr(data, "dataset", None)
    names = _class_names(dataset)
    wrapped_names = _held_loader_names(data) if dataset is None else None
    if not names and not wrapped_names:
        wrapped_names = _wrapped_names(dataset)
    batches = Batches(data, config)
    return Split(batches, names, wrapped_names, shape=batches.shape, is_fixed=False, is_scaled=batches.is_scaled)
