"""From `--data-dir` and `--dataset` to splits."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.error import URLError

import numpy as np
from timm.data import create_dataset

from ..errors import UsageError
from . import folders, idx
from .split import Split

SAMPLE = Path(__file__).parent / "sample"
_TRAIN = ("train", "training")
_VALIDATION = ("val", "validation", "valid", "eval", "evaluation")
_TEST = ("test", "testing")
_DEFAULT_HOLDOUT = 0.1


@dataclass(frozen=True)
class Source:
    """With neither a folder nor a dataset, the Fashion-MNIST sample inside the package."""

    data_dir: str | None = None
    dataset: str | None = None
    download: bool = False
    holdout: float = 0.0
    """The share of the training images that is set aside for evaluation."""

    def for_training(
        self, train_split: str | None, val_split: str | None, batch_size: int, seed: int, samples: int | None = None
    ) -> tuple[Split, Split]:
        """The training images, and held-out images numbered alike. Validation images are preferred to test images."""
        train = self._open(
            _spellings(train_split, _TRAIN), is_training=True, batch_size=batch_size, seed=seed, num_samples=samples
        )
        if holdout := self.holdout or (_DEFAULT_HOLDOUT if not val_split and self.lacks_test_images() else 0):
            return _divide(train, holdout)
        held_out = self._open(_spellings(val_split, _VALIDATION + _TEST), whole=False)
        return train, held_out.labelled_as(
            train.names, "the training images"
        ) if train.names and held_out.names else held_out

    def for_evaluation(self, split: str | None) -> Split:
        """Test images are preferred to validation images. A folder with neither is taken whole."""
        return self._open(
            _spellings(split, _TEST + _VALIDATION if self._is_local else _VALIDATION + _TEST), whole=not split
        )

    @property
    def _is_local(self) -> bool:
        return self.dataset in (None, "", "folder", "torch/folder", "torch/image_folder")

    @property
    def _root(self) -> Path:
        root = Path(self.data_dir).expanduser() if self.data_dir else SAMPLE
        if not root.is_dir():
            raise UsageError(f"the data folder {root} {'is not a folder' if root.exists() else 'does not exist'}")
        # An archive often unpacks into one folder of its own name.
        while len(inner := folders.subfolders(root)) == 1 and _find(inner[0], _TRAIN) and not idx.find(root):
            root = inner[0]
        return root

    def lacks_test_images(self) -> bool:
        return self._is_local and not idx.find(self._root) and not _find(self._root, _VALIDATION + _TEST)

    def _open(self, names: Sequence[str], whole: bool = True, **stream: Any) -> Split:
        if not self._is_local:
            return self._from_timm(names, **stream)
        root = self._root
        if files := idx.find(root):
            if names[0].lower() not in _TRAIN + _VALIDATION + _TEST:
                raise UsageError(f"the IDX files in {root} have the splits train and test, but no {names[0]!r}")
            return idx.read(root, files, "train" if names[0].lower() in _TRAIN else "test")
        if folder := _find(root, names):
            return folders.read(folder)
        if not whole or names[0] not in _TRAIN + _TEST or _find(root, _TRAIN + _VALIDATION + _TEST):
            raise UsageError(f"{root} has no folder named {names[0]} with class folders in it")
        return folders.read(root)

    def _from_timm(self, names: Sequence[str], **stream: Any) -> Split:
        if not self.data_dir and str(self.dataset).lower().startswith(("torch/", "wds/")):
            raise UsageError(f"--dataset {self.dataset} needs a --data-dir to keep its files in")
        errors = []
        for name in [name for name in names if name in ("train", "validation", "test")] or names[:1]:
            try:
                items = create_dataset(
                    str(self.dataset),
                    self.data_dir,
                    name,
                    search_split=False,
                    download=self.download,
                    input_img_mode=None,  # type: ignore[arg-type]
                    **stream,
                )
                break
            except (AssertionError, ImportError, KeyError, RuntimeError, URLError, ValueError) as error:
                errors.append(str(error).replace("You can use download=True", "Pass --dataset-download"))
        else:
            raise UsageError(f"--dataset {self.dataset} cannot be opened: {errors[0]}")
        classes = getattr(items, "classes", None) or getattr(getattr(items, "reader", None), "class_to_idx", None)
        return Split(items, len(classes) if classes else None)


def _spellings(given: str | None, default: tuple[str, ...]) -> tuple[str, ...]:
    """A name that the user gave, then its synonyms."""
    if not given:
        return default
    return (given, *next((group for group in (_TRAIN, _VALIDATION, _TEST) if given.lower() in group), ()))


def _find(root: Path, names: Sequence[str]) -> Path | None:
    present = {folder.name.lower(): folder for folder in folders.subfolders(root)}
    found = (present[name.lower()] for name in names if name.lower() in present)
    return next(filter(folders.is_labelled, found), None)


def _divide(split: Split, share: float) -> tuple[Split, Split]:
    if len(split) < 3:
        raise UsageError(f"{len(split)} image(s) are too few to train on and hold some out")
    order = np.random.default_rng(0).permutation(len(split))  # the same for every seed, so that runs compare
    held = min(max(1, round(share * len(split))), len(split) - 2)
    return split.subset(np.sort(order[held:])), split.subset(np.sort(order[:held]))
