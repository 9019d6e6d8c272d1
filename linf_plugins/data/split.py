"""The interface of the readers: each accepts a `DataConfig` and returns `Splits`, whatever the data's format."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from ..layers.domain import Domain
from ..utils.errors import UsageError
from ..utils.options import Options, flag
from ..utils.system import usable_cores
from ..utils.values import boolean, integer, number, one_of, string
from .images import MAX_8_BIT, Picture

TRAIN = ("train", "training")
VALIDATION = ("val", "validation", "valid", "eval", "evaluation")
TEST = ("test", "testing")
WHOLE = "whole"
"""The name of the only split of data that is not divided."""
SPLIT_NAMES = TRAIN + VALIDATION + TEST
PYTHON_ONLY = ("label_column",)
"""Settings that have no command-line flag, because the command line reads no tables."""

Batch = tuple[Tensor, Tensor]
ValueRange = Sequence[float] | None

_DEFAULT_WORKERS = min(4, usable_cores() // 2)
_DOMAIN_TOLERANCE = 1e-5
_MIN_WIDE_DOMAIN = 16
"""In a domain at least this wide, images that stay within [0, 1] are taken to be in the wrong units."""
IMAGES_TO_CHECK = 256
_MAX_LABELS_TO_PROBE = 512
_SIGNIFICANCE = 1e-3


@dataclass(frozen=True)
class DataConfig(Options):
    """Where the data is, and how to read it."""

    data_dir: str | None = flag(None, string, "a folder of class folders, IDX files or CIFAR files, or an .npz file")
    dataset: str | None = flag(None, string, "mnist, fashion-mnist, cifar10, or a timm dataset such as hfds/NAME")
    dataset_download: bool = flag(False, boolean, "download the timm dataset", needs="dataset")
    class_map: str | None = flag(None, string, "a file that lists the class names, one per line, in logit order")
    pixel_max: float | None = flag(None, number(1), "the integer pixel value of white, such as 4095 for 12 bits")
    channels: str | None = flag(None, one_of("first", "last"), "the channel axis of an array whose shape is ambiguous")
    label_column: str | None = flag(None, string, "a DataFrame's label column (default: label, target, class or y)")
    workers: int = flag(_DEFAULT_WORKERS, integer(0, 1024), "the number of processes that decode images", "-j")


def clamp_to_domain(inputs: Tensor, domain: ValueRange) -> Tensor:
    """Clamp round-off in a batch of floats to the domain. Raise if a value lies further outside."""
    limits = Domain.of(domain, inputs, _DOMAIN_TOLERANCE)
    return inputs.clamp(limits.low.to(inputs), limits.high.to(inputs))


def check_image_units(images: Iterable[Picture], domain: ValueRange, origin: str) -> None:
    """Raise if the domain is far wider than [0, 1], but the images lie in [0, 1] without being all black."""
    if domain is None or not _MIN_WIDE_DOMAIN <= domain[1] - domain[0] < np.inf:
        return
    is_black = True
    for values in map(np.asarray, images):
        if values.min() < 0 or values.max() > 1:
            return
        is_black = is_black and not values.any()
    if not is_black:
        raise UsageError(
            f"the domain is [{domain[0]:g}, {domain[1]:g}], but the images of {origin} lie in [0, 1]; "
            "scale them to the domain's units, or use the default domain"
        )


@dataclass(frozen=True)
class Arrays:
    """Examples that are held in memory."""

    inputs: Tensor
    """Images of shape (N, C, H, W) in uint8 or float32, or tabular input of shape (N, F) in float32."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index], int(self.labels[index])

    def within(self, domain: ValueRange) -> "Arrays":
        if not self.inputs.is_floating_point():
            return self
        return replace(self, inputs=clamp_to_domain(self.inputs, domain))


@dataclass(frozen=True)
class Split:
    """A set of labelled examples. An *index* refers to the split, and a *position* refers to `items`."""

    items: Any
    """Pairs of an input and a label: a sequence, or an `IterableDataset`.

    A sequence may list its `labels` and `files`. Either kind may have `within`, which checks values against a domain.
    """
    names: Sequence[str] | None = None
    """The class names, in label order."""
    wrapped_names: Sequence[str] | None = None
    """For a `Dataset` without names, those of a dataset inside it whose labels it passes on."""
    is_numbered: bool = True
    """Whether the data itself numbers its classes. Folders and text labels only name them."""
    is_mapped: bool = False
    """Whether `--class-map` assigned the labels, which are then logit indices."""
    chosen: np.ndarray | None = None
    """The positions of the items that belong to the split, or None if all do."""
    relabel: np.ndarray | None = None
    """A lookup table from an item's label to the split's label."""
    dataset: str = "data given in Python"
    """The name of the data in result tables."""
    role: str = ""
    """One of train, val, test, holdout and whole, or the name of a user's split."""
    origin: str = "the data"
    """Where the labels come from, for error messages."""
    source: str | None = None
    """The absolute path or the dataset name that was opened. It is None for data given in Python."""
    shape: tuple[int, ...] | None = None
    """The shape of one input, if the user gave arrays or tensors."""
    feature_names: Sequence[str] | None = None
    is_fixed: bool = True
    """Whether the items never change, so that they can be decoded once and cached."""
    is_scaled: bool = True
    """Whether the inputs are integer pixels, which are scaled to [0, 1] as they are read."""
    is_from_earlier_run: bool = False
    """Whether it was divided as in earlier releases, whose runs must resume even with integer pixels and no domain."""
    record: Sequence[dict] = ()
    """For a training split, the entries that it adds to the model's training record."""
    digest: str = ""
    """For the splits of a run, a hash of all their examples."""
    divided_from: "Split | None" = None
    """For a holdout, the data that it was drawn from."""
    cache: dict = field(default_factory=dict, repr=False, compare=False)
    """Example hashes and worker pools. Copies of the split share it."""

    @property
    def streamed(self) -> bool:
        return isinstance(self.items, IterableDataset)

    def __len__(self) -> int:
        return len(self.items if self.chosen is None else self.chosen)

    def positions(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the positions in `items` of the given examples, by default of all."""
        indices = np.arange(len(self)) if indices is None else indices
        return indices if self.chosen is None else self.chosen[indices]

    def indexed(self) -> "Split | None":
        """Return the examples in a form that can be indexed, or None for a stream that cannot provide one."""
        if not self.streamed:
            return self
        return self.items.indexed if hasattr(self.items, "select") else None

    def subset(self, indices: np.ndarray) -> "Split":
        """Return the examples that have these indices in `indexed()`."""
        if not self.streamed:
            return replace(self, chosen=self.positions(indices))
        if not hasattr(self.items, "select"):
            raise UsageError("a streamed dataset cannot be divided; name its validation split with --val-split")
        return replace(self, items=self.items.select(indices))

    def within(self, domain: ValueRange) -> "Split":
        """Return a split that checks its values against the model's input domain."""
        if self.is_scaled and domain is not None and list(domain) != [0, 1]:
            raise UsageError(
                f"the domain is [{domain[0]:g}, {domain[1]:g}], but the integer pixels of {self.origin} are scaled to "
                "[0, 1] as they are read; pass floats in the domain's units, or use the default domain"
            )
        if self.is_scaled and domain is None and not self.is_from_earlier_run:
            raise UsageError(
                f"the domain has no limits, so the model's units are unknown, but the integer pixels of {self.origin} "
                "are scaled to [0, 1] as they are read; pass floats in the model's units, or use the domain [0, 1]"
            )
        if len(self.shape or ()) == 3:
            check_image_units(self._sample_inputs(), domain, self.origin)
        return replace(self, items=self.items.within(domain)) if hasattr(self.items, "within") else self

    def _sample_inputs(self) -> Iterator[Picture]:
        indexed = self.indexed()
        if indexed is not None:
            yield from (image for image, _ in indexed.examples(IMAGES_TO_CHECK))

    def relabelled(self, numbers: Sequence[int], names: Sequence[str] | None) -> "Split":
        """Return a split in which class n has the label `numbers[n]`."""
        table = np.array(numbers)
        if self.relabel is not None:
            table = table[self.relabel]
        return replace(self, relabel=table, names=names, wrapped_names=None, is_numbered=True)

    @property
    def lists_labels(self) -> bool:
        """Whether the labels are known without reading the examples."""
        return getattr(self.items, "labels", None) is not None

    def labels(self) -> np.ndarray:
        """Return the labels of an indexed split, reading the examples if they are not listed."""
        if self.lists_labels:
            labels = self.items.labels[self.positions()]
        else:
            read_label = getattr(self.items, "read_label", lambda position: self.items[position][1])
            labels = np.array([read_label(position) for position in self.positions().tolist()], dtype=int)
        if self.relabel is None:
            return labels
        check_labels(torch.as_tensor(labels), len(self.relabel), self)
        return self.relabel[labels]

    def _representative_indices(self, count: int) -> np.ndarray:
        if not self.lists_labels:  # draw one from each of `count` equal ranges, in case the data is sorted
            edges = np.linspace(0, len(self), count + 1).astype(int)
            return np.random.default_rng(0).integers(edges[:-1], edges[1:])
        labels = self.labels()
        rank_in_class = np.empty(len(self))
        for members in indices_by_class(labels):
            rank_in_class[members] = (np.arange(len(members)) + 0.5) / len(members)
        return np.argsort(rank_in_class, kind="stable")[:count]

    def representative_sample(self, count: int) -> "Split":
        """Return at most `count` examples, with about the class proportions of the whole split."""
        if self.streamed or count >= len(self):
            return self
        return self.subset(self._representative_indices(count))

    def _is_prefix_representative(self, count: int) -> bool:
        if getattr(self.items, "interleaves_classes", False):
            return False
        if self.lists_labels or len(self) <= 2 * _MAX_LABELS_TO_PROBE:
            labels = self.labels()
            return not _is_grouped_by_class(labels) and _have_same_classes(labels[:count], labels[count:])
        generator = np.random.default_rng(0)
        prefix = generator.permutation(count)[:_MAX_LABELS_TO_PROBE]
        rest = count + generator.permutation(len(self) - count)[:_MAX_LABELS_TO_PROBE]
        start = self.subset(np.arange(_MAX_LABELS_TO_PROBE)).labels()
        if _is_grouped_by_class(start):
            return False
        return _have_same_classes(self.subset(prefix).labels(), self.subset(rest).labels())

    def first(self, count: int | None) -> "Split":
        """Return the first examples, as papers do, or a representative sample if the order depends on the class.

        A stream whose first examples are representative is returned whole, and `eval_batches` applies the limit.
        """
        indexed = None if count is None else self.indexed()
        if count is None or indexed is None or count >= len(indexed):
            return self
        if not indexed._is_prefix_representative(count):
            return self.subset(indexed._representative_indices(count))
        return self if self.streamed else self.subset(np.arange(count))

    def examples(self, count: int) -> Iterator[tuple[Picture, int]]:
        """Yield up to `count` items, spread evenly over the split."""
        if self.streamed:
            return islice(self.items, count)
        return (self.items[position] for position in self.positions(spread_indices(len(self), count)).tolist())

    def fingerprint(self) -> str:
        """Return a hash that changes if the data does, but not if it is only moved.

        Runs store it and compare it when they resume, so its value must not change between releases.
        """
        digest = hashlib.sha256(f"{len(self)} {list(self.names or ())}{self.digest}".encode(errors="replace"))
        for value, label in () if self.streamed else self.examples(64):
            digest.update(str(label).encode())
            if self.is_fixed:
                digest.update(np.asarray(value).tobytes())
        return digest.hexdigest()[:16]


def spread_indices(length: int, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced indices below `length`."""
    return np.unique(np.linspace(0, length - 1, count).astype(int))


def indices_by_class(labels: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each class that occurs, in ascending order."""
    order = np.argsort(labels, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def check_labels(labels: Tensor, classes: int, split: Split) -> None:
    """Raise unless every label is the index of one of `classes` classes."""
    if labels.min() < 0 or labels.max() >= classes:
        raise UsageError(
            f"there are {classes} classes, but the labels of {split.origin} range over "
            f"{int(labels.min())} to {int(labels.max())}"
        )


def check_pixel_max_applies(pixel_max: float | None, *splits: Split) -> None:
    """Raise if the user gave `pixel_max`, but it scales none of the splits."""

    def is_affected(split: Split) -> bool:
        is_8_bit = isinstance(split.items, Arrays) and split.items.inputs.dtype == torch.uint8
        return split.is_scaled and (not is_8_bit or pixel_max == MAX_8_BIT)

    if pixel_max and not any(map(is_affected, splits)):
        raise UsageError(
            f"--pixel-max {pixel_max:g} has no effect, because {splits[0].origin} has no integer pixels that can reach "
            "it; leave it out, and scale floats or tabular input yourself"
        )


def _is_grouped_by_class(labels: np.ndarray) -> bool:
    """Return True if neighbouring examples share a class far more often than they would after shuffling."""
    fractions = np.unique(labels, return_counts=True)[1] / len(labels)
    expected_changes = len(labels) * (1 - np.square(fractions).sum())
    changes = np.count_nonzero(np.diff(labels))
    return bool(changes < len(fractions) or changes < expected_changes / 2)


def _have_same_classes(first: np.ndarray, second: np.ndarray) -> bool:
    """Return True unless a chi-squared test finds that two samples of labels have different class proportions."""
    classes, labels = np.unique(np.concatenate([first, second]), return_inverse=True)
    observed = np.stack([np.bincount(part, minlength=len(classes)) for part in np.split(labels, [len(first)])])
    expected = np.outer(observed.sum(1), observed.sum(0)) / len(labels)
    statistic = (np.square(observed - expected) / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor(max(len(classes) - 1, 1) / 2), torch.tensor(statistic / 2))
    return bool(p_value >= _SIGNIFICANCE)


def role_of(name: str) -> str:
    """Return train, val or test for any of their synonyms, and any other name unchanged."""
    return next((group[0] for group in (TRAIN, VALIDATION, TEST) if name.lower() in group), name)


@dataclass(frozen=True)
class Splits:
    """The splits of a dataset, as `open_data` returns them. Each is read when it is first requested."""

    origin: str
    readers: Mapping[str, Callable[[], Split]]
    """A function that reads each split, by its name in lower case."""
    unlabelled: Mapping[str, Path] = field(default_factory=dict)
    """Folders that are named like a split, and have images but no labels."""
    read_any: Callable[[str], Split] | None = None
    """A function that reads a split by name, for data whose splits cannot be listed."""
    finish: Callable[[Split], Split] = lambda split: split
    """A function that is applied to every split after it is read."""
    corruptions: Sequence[str] = ()
    """The corruptions in a corrupted copy of a test set. Its splits have names such as `fog/3`."""
    _read_before: dict[str, Split] = field(default_factory=dict, init=False, repr=False)

    def then(self, step: Callable[[Split], Split]) -> "Splits":
        """Return splits to which `step` is also applied."""
        return replace(self, finish=lambda split: step(self.finish(split)))

    def _read(self, name: str) -> Split:
        split = self.readers[name]()
        return self.finish(replace(split, role=split.role or role_of(name)))

    def has(self, names: Sequence[str]) -> bool:
        return any(name in self.readers for name in names)

    def check_labelled(self, names: Sequence[str], other_fix: str = "") -> None:
        """Raise if a split with one of these names has images but no labels."""
        for name in self.unlabelled.keys() & set(names):
            raise UsageError(
                f"{self.unlabelled[name]} has images but no class folders; sort them into one folder per class, "
                f"or for ImageNet put LOC_val_solution.csv beside the folder{other_fix}"
            )

    def get(self, name: str | None, defaults: Sequence[str]) -> Split:
        """Return the split with this name or a synonym. With no name, try `defaults` and then the undivided data."""
        if name and self.read_any:
            return self.finish(self.read_any(name))
        if name:
            candidates = [name.lower(), *(each for each in SPLIT_NAMES if role_of(each) == role_of(name))]
        else:
            candidates = [*defaults, WHOLE]
        if not self.has(candidates):
            self.check_labelled(candidates)
            raise UsageError(f"{self.origin} has no split named {name or defaults[0]}")
        found = next(each for each in candidates if each in self.readers)
        if found not in self._read_before:
            self._read_before[found] = self._read(found)
        return self._read_before[found]

    def for_evaluation(self, name: str | None = None) -> Split:
        """Return the named split, by default the test split. `evaluation_split` also leaves out training examples."""
        return self.get(name, TEST + VALIDATION)

    def corrupted(self, severities: Sequence[int]) -> Iterator[tuple[str, int, Split]]:
        """Yield the corruption, the severity and the split for each part of a corrupted copy."""
        for name in self.corruptions:
            for severity in severities:
                yield name, severity, self._read(f"{name}/{severity}")
