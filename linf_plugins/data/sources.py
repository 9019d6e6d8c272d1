"""From `--data-dir` and `--dataset` to splits."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.error import URLError

import numpy as np
from timm.data import create_dataset

from ..errors import UsageError, refusals_of
from . import cifar, class_map, folders, idx, kaggle, npz
from .split import Split

SAMPLE = Path(__file__).parent / "sample"
_TRAIN = ("train", "training")
_VALIDATION = ("val", "validation", "valid", "eval", "evaluation")
_TEST = ("test", "testing")
_CURE = f"sort them into one for each class, or for ImageNet put {kaggle.SOLUTION} beside the folder"
DEFAULT_HOLDOUT = 0.1


@dataclass(frozen=True)
class Source:
    """With neither a folder nor a dataset, the Fashion-MNIST sample inside the package."""

    data_dir: str | None = None
    dataset: str | None = None
    download: bool = False
    holdout: float = 0.0
    """The share of the training images that is set aside for evaluation."""
    val_data_dir: str | None = None
    """The held-out images, if they are not under `data_dir`."""
    class_map: str | None = None

    def for_training(
        self, train_split: str | None, val_split: str | None, batch_size: int, seed: int, samples: int | None = None
    ) -> tuple[Split, Split]:
        """The training images, and held-out images numbered alike. Validation images are preferred to test images."""
        train = self.training_images(train_split, batch_size=batch_size, seed=seed, num_samples=samples)
        if self.holdout:
            return divide(train, self.holdout)
        if self.val_data_dir:
            return train, numbered_alike(self.elsewhere().held_out_images(val_split), train)
        if not val_split and self.lacks_test_images():
            self._mention_unlabelled(_VALIDATION + _TEST)
            return divide(train, DEFAULT_HOLDOUT)
        return train, numbered_alike(self.held_out_images(val_split, whole=False), train)

    def elsewhere(self) -> "Source":
        """That of `val_data_dir`."""
        return Source(self.val_data_dir, class_map=self.class_map and str(self._class_map))

    def training_images(self, split: str | None, **stream: Any) -> Split:
        train = self._open(_spellings(split, _TRAIN), is_training=True, **stream)
        for name in train.names or ():
            if any("\ud800" <= character <= "\udfff" for character in name):
                raise UsageError(f"the name of the class folder {name!a} in {train.origin} is not UTF-8; rename it")
        return train

    def held_out_images(self, split: str | None, whole: bool = True) -> Split:
        return self._open(_spellings(split, _VALIDATION + _TEST), whole=whole and not split)

    def for_evaluation(self, split: str | None) -> Split:
        """Test images are preferred to validation images. A folder with neither is taken whole."""
        return self._open(
            _spellings(split, _TEST + _VALIDATION if self._is_local else _VALIDATION + _TEST), whole=not split
        )

    @property
    def _is_local(self) -> bool:
        return self.dataset in (None, "", "folder", "torch/folder", "torch/image_folder")

    @property
    def _class_map(self) -> Path:
        return class_map.locate(str(self.class_map), self.data_dir)

    @property
    def _root(self) -> Path:
        root = Path(self.data_dir).expanduser() if self.data_dir else SAMPLE
        if root.is_file() and root.suffix.lower() == ".npz":
            return root
        if not root.is_dir():
            problem = "is not a folder or an .npz file" if root.exists() else "does not exist"
            raise UsageError(f"the data folder {root} {problem}")
        if (root / kaggle.SPLITS).is_dir():
            return root / kaggle.SPLITS
        # An archive often unpacks into one folder of its own name.
        while len(inner := folders.subfolders(root)) == 1 and _find(inner[0], _TRAIN) and not idx.find(root):
            root = inner[0]
        return root

    @cached_property
    def _packed(self) -> dict[str, Callable[[], Split]]:
        """A reader for each split, where the images are not files of their own."""
        root = self._root
        if root.is_file():
            return npz.splits(root)
        if found := idx.splits(root):
            return found
        if _find(root, _TRAIN + _VALIDATION + _TEST):
            return {}
        if found := cifar.splits(root):
            return found
        archive = None if any(map(folders.has_images, folders.subfolders(root))) else npz.find(root)
        return npz.splits(archive) if archive else {}

    def lacks_test_images(self) -> bool:
        if not self._is_local:
            return False
        return not (self._packed.keys() & {"val", "test"} if self._packed else _find(self._root, _VALIDATION + _TEST))

    def _mention_unlabelled(self, names: Sequence[str]) -> None:
        if not self._packed and (folder := _unlabelled(self._root, names)):
            warnings.warn(f"{folder} has images but no class folders, so it is passed over; {_CURE}", stacklevel=1)

    def _open(self, names: Sequence[str], whole: bool = True, **stream: Any) -> Split:
        if not self._is_local:
            return self._from_timm(names, **stream)
        split = self._from_packed(names, whole) if self._packed else self._from_folders(names, whole)
        return class_map.mapped(split, self._class_map) if self.class_map else split

    def _from_packed(self, names: Sequence[str], whole: bool) -> Split:
        groups = [group[0] for name in names for group in (_TRAIN, _VALIDATION, _TEST) if name.lower() in group]
        for group in [*groups, "whole"] if whole and groups else groups:
            if group in self._packed:
                return self._packed[group]()
        raise UsageError(f"{self._root} has the splits {', '.join(self._packed)}, but no {names[0]!r}")

    def _from_folders(self, names: Sequence[str], whole: bool) -> Split:
        root = self._root
        if folder := _find(root, names):
            if folder.name.lower() in _TEST:
                self._mention_unlabelled(names[: [name.lower() for name in names].index(folder.name.lower())])
            return folders.read(folder)
        if unlabelled := _unlabelled(root, names):
            raise UsageError(f"{unlabelled} has images but no class folders; {_CURE}")
        if not whole or _find(root, _TRAIN + _VALIDATION + _TEST) or names[0] not in _TRAIN + _TEST + _VALIDATION:
            raise UsageError(f"{root} has no folder named {names[0]} with class folders in it")
        return folders.read(root)

    def _from_timm(self, names: Sequence[str], **stream: Any) -> Split:
        if not self.data_dir and str(self.dataset).lower().startswith(("torch/", "wds/")):
            raise UsageError(f"--dataset {self.dataset} needs a --data-dir to keep its files in")
        if self.class_map and str(self.dataset).lower().startswith("torch/"):
            raise UsageError("timm takes no --class-map for torch/ datasets; give their folder as --data-dir alone")
        numbers = class_map.read(self._class_map) if self.class_map else None
        errors = []
        for name in [name for name in names if name in ("train", "validation", "test")] or names[:1]:
            try:
                with refusals_of(f"--dataset {self.dataset} cannot be opened", ImportError, KeyError, URLError):
                    items = create_dataset(
                        str(self.dataset),
                        self.data_dir,
                        name,
                        search_split=False,
                        class_map=numbers,  # type: ignore[arg-type]
                        download=self.download,
                        input_img_mode=None,  # type: ignore[arg-type]
                        **stream,
                    )
                break
            except UsageError as error:
                errors.append(str(error).replace("You can use download=True", "Pass --dataset-download"))
        else:
            raise UsageError(errors[0])
        classes = getattr(items, "classes", None) or getattr(getattr(items, "reader", None), "class_to_idx", None)
        return Split(items, len(classes) if classes else None, origin=f"{self.dataset}, {name}")


def _spellings(given: str | None, default: tuple[str, ...]) -> tuple[str, ...]:
    """A name that the user gave, then its synonyms."""
    if not given:
        return default
    return (given, *next((group for group in (_TRAIN, _VALIDATION, _TEST) if given.lower() in group), ()))


def _find(root: Path, names: Sequence[str]) -> Path | None:
    present = {folder.name.lower(): folder for folder in folders.subfolders(root)}
    found = (present[name.lower()] for name in names if name.lower() in present)
    return next(filter(folders.is_labelled, found), None)


def _unlabelled(root: Path, names: Sequence[str]) -> Path | None:
    """A split whose images are all in one folder, as ImageNet ships its validation set."""
    if not _find(root, _TRAIN + _VALIDATION + _TEST):  # then `test` is the name of a class
        return None
    named = (folder for folder in folders.subfolders(root) if folder.name.lower() in map(str.lower, names))
    return next((folder for folder in named if not folders.is_labelled(folder) and folders.has_images(folder)), None)


def numbered_alike(held_out: Split, train: Split) -> Split:
    return held_out.labelled_as(train.names, "the training images") if train.names and held_out.names else held_out


def fixed_subset(split: Split, count: int) -> Split:
    """The same images for every seed. A smaller subset lies within a larger one."""
    if count > len(split):
        raise UsageError(f"--train-subset is {count:,}, but there are only {len(split):,} training images")
    return split.subset(np.sort(np.random.default_rng(1).permutation(len(split))[:count]))


def divide(split: Split, share: float) -> tuple[Split, Split]:
    if len(split) < 3:
        raise UsageError(f"{len(split)} image(s) are too few to train on and hold some out")
    order = np.random.default_rng(0).permutation(len(split))  # the same for every seed, so that runs compare
    held = min(max(1, round(share * len(split))), len(split) - 2)
    return split.subset(np.sort(order[held:])), split.subset(np.sort(order[:held]))
