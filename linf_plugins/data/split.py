"""A dataset's parts, whatever they are read from."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from ..layers.domain import Domain
from ..utils.errors import UsageError
from ..utils.options import Options, flag
from ..utils.system import usable_cores
from ..utils.values import boolean, integer, number, one_of, string

TRAIN = ("train", "training")
VALIDATION = ("val", "validation", "valid", "eval", "evaluation")
TEST = ("test", "testing")
WHOLE = "whole"
"""The one part of data that is not divided."""
SPLIT_NAMES = TRAIN + VALIDATION + TEST
_ROUND_OFF = 1e-5
PYTHON_ONLY = ("label_column",)
"""Settings that have no command-line flag, because the command line reads no tables."""
Batch = tuple[Tensor, Tensor]
_DEFAULT_WORKERS = min(4, usable_cores() // 2)


@dataclass(frozen=True)
class DataConfig(Options):
    data_dir: str | None = flag(None, string, "class folders, an .npz file, or IDX or CIFAR files")
    dataset: str | None = flag(None, string, "mnist, fashion-mnist or cifar10, or a timm dataset such as hfds/NAME")
    dataset_download: bool = flag(False, boolean, "download the timm dataset", needs="dataset")
    class_map: str | None = flag(None, string, "a file with the classes' names, one on each line, in the logits' order")
    pixel_max: float | None = flag(None, number(1), "the value of white in integer pixels, such as 4095 for 12 bits")
    channels: str | None = flag(None, one_of("first", "last"), "where an array's channels are, if its shape is unclear")
    label_column: str | None = flag(None, string, "a DataFrame's labels; by default label, target, class or y")
    workers: int = flag(_DEFAULT_WORKERS, integer(0, 1024), "processes that decode images", "-j")


def in_domain(inputs: Tensor, domain: Any) -> Tensor:
    """A batch of floats, less any round-off beyond the domain. It raises if they lie further out."""
    limits = Domain.of(domain, inputs, _ROUND_OFF)
    return inputs.clamp(limits.low.to(inputs), limits.high.to(inputs))


@dataclass(frozen=True)
class Arrays:
    inputs: Tensor
    """Images of (N, C, H, W), in uint8 or float32, or float32 rows."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index], int(self.labels[index])

    def within(self, domain: Any) -> "Arrays":
        return replace(self, inputs=in_domain(self.inputs, domain)) if self.inputs.is_floating_point() else self


@dataclass(frozen=True)
class Split:
    items: Any
    """Pairs of a PIL image or a tensor, and a label: anything that can be indexed, or an `IterableDataset`.

    It may have `labels` and `files`, one for each item, and `within`, which checks its values against a domain.
    """
    names: Sequence[str] | None = None
    """The classes' names, in the order of the labels."""
    is_numbered: bool = True
    """Whether the data itself numbers its classes. Folders and text labels only name them."""
    is_mapped: bool = False
    """Whether `--class-map` gave the labels, which then are the model's own."""
    chosen: np.ndarray | None = None
    """The items that belong to the split, if not all do."""
    relabel: np.ndarray | None = None
    """What each item's label becomes."""
    dataset: str = "data given in Python"
    """What tables call the data."""
    role: str = ""
    """train, val, test, holdout or whole, or a name of the user's."""
    origin: str = "the data"
    """Where the labels are from, for messages."""
    shape: tuple[int, ...] | None = None
    """That of one input, where the user gave arrays or tensors."""
    feature_names: Sequence[str] | None = None
    is_fixed: bool = True
    """Whether the items never change, and so can be decoded once and kept."""

    @property
    def streamed(self) -> bool:
        return isinstance(self.items, IterableDataset)

    def __len__(self) -> int:
        return len(self.items if self.chosen is None else self.chosen)

    def positions(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.chosen is None else self.chosen[indices]

    def subset(self, indices: np.ndarray) -> "Split":
        if self.streamed:
            raise UsageError(
                "a stream cannot be divided; name the held-out images with --val-split, or pass a Dataset, such as "
                "loader.dataset"
            )
        return replace(self, chosen=self.positions(indices))

    def within(self, domain: Any) -> "Split":
        return replace(self, items=self.items.within(domain)) if hasattr(self.items, "within") else self

    def relabelled(self, numbers: Sequence[int], names: Sequence[str] | None) -> "Split":
        """Class n becomes `numbers[n]`."""
        new = np.array(numbers)
        return replace(self, relabel=new if self.relabel is None else new[self.relabel], names=names, is_numbered=True)

    def labels(self) -> np.ndarray:
        """Of an indexed split. A dataset that does not list its labels is read for them."""
        positions = self.positions(np.arange(len(self)))
        listed = getattr(self.items, "labels", None)
        labels = np.array([self.items[int(n)][1] for n in positions]) if listed is None else listed[positions]
        return labels if self.relabel is None else self.relabel[labels]

    def representative_sample(self, count: int) -> "Split":
        """At most `count` items, among which each class has about its share of the whole."""
        if self.streamed or count >= len(self):
            return self
        if getattr(self.items, "labels", None) is None:
            return self.subset(np.sort(np.random.default_rng(0).permutation(len(self))[:count]))
        labels, turns = self.labels(), np.empty(len(self))
        for label in np.unique(labels):
            members = np.flatnonzero(labels == label)
            turns[members] = (np.arange(len(members)) + 0.5) / len(members)
        return self.subset(np.argsort(turns, kind="stable")[:count])

    def first(self, count: int | None) -> "Split":
        """The first items, as papers take them. Where the order follows the classes, a fair sample stands in."""
        if count is None or self.streamed or count >= len(self):
            return self
        if getattr(self.items, "labels", None) is not None:
            labels = self.labels()
            is_sorted = np.count_nonzero(np.diff(labels)) < len(np.unique(labels))
            if is_sorted or getattr(self.items, "classes_take_turns", False):
                return self.representative_sample(count)
        return self.subset(np.arange(count))

    def examples(self, count: int) -> Iterator[tuple[Any, int]]:
        """Up to `count` items, from all over the split."""
        if self.streamed:
            return islice(self.items, count)
        spread = np.unique(np.linspace(0, len(self) - 1, count).astype(int))
        return (self.items[int(n)] for n in self.positions(spread))

    def fingerprint(self) -> str:
        """A hash of the size, the names and some items: enough to tell other data from data that has moved."""
        digest = hashlib.sha256(f"{len(self)} {list(self.names or ())}".encode(errors="replace"))
        for value, label in () if self.streamed else self.examples(64):
            digest.update(str(label).encode() + (np.asarray(value).tobytes() if self.is_fixed else b""))
        return digest.hexdigest()[:16]


def role_of(name: str) -> str:
    return next((group[0] for group in (TRAIN, VALIDATION, TEST) if name.lower() in group), name)


@dataclass(frozen=True)
class Splits:
    """What `open_data` returns. A part is read only when it is asked for."""

    origin: str
    readers: Mapping[str, Callable[[], Split]]
    """By the parts' names, in lower case."""
    unlabelled: Mapping[str, Path] = field(default_factory=dict)
    """Folders that are named like a split, and have images but no labels."""
    read_any: Callable[[str], Split] | None = None
    """For data whose parts cannot be listed."""
    finish: Callable[[Split], Split] = lambda split: split
    corruptions: Sequence[str] = ()
    """The corruptions in a corrupted copy of a test set. Its splits are named like `fog/3`."""

    def corrupted(self, severities: Sequence[int]) -> Iterator[tuple[str, int, Split]]:
        """Yield the corruption, the severity and the split for each part of a corrupted copy."""
        for name in self.corruptions:
            for severity in severities:
                yield name, severity, self.get(f"{name}/{severity}", ())

    def _read(self, name: str) -> Split:
        split = self.readers[name]()
        return self.finish(replace(split, role=split.role or role_of(name)))

    def has(self, names: Sequence[str]) -> bool:
        return any(name in self.readers for name in names)

    def check_labelled(self, names: Sequence[str], cure: str = "") -> None:
        for name in self.unlabelled.keys() & set(names):
            raise UsageError(
                f"{self.unlabelled[name]} has images but no class folders; sort them into one for each class, "
                f"or for ImageNet put LOC_val_solution.csv beside the folder{cure}"
            )

    def get(self, name: str | None, usual: Sequence[str]) -> Split:
        """The part of this name, or of a synonym. With no name, the first of the `usual` ones, or else the whole."""
        if name and self.read_any:
            return self.finish(self.read_any(name))
        synonyms = [each for each in SPLIT_NAMES if role_of(each) == role_of(name or "")]
        wanted = [name.lower(), *synonyms] if name else [*usual, WHOLE]
        if not self.has(wanted):
            self.check_labelled(wanted)
            raise UsageError(f"{self.origin} has no split named {name or usual[0]}")
        return self._read(next(each for each in wanted if each in self.readers))

    def for_evaluation(self, name: str | None = None) -> Split:
        return self.get(name, TEST + VALIDATION)
