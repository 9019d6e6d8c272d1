"""NumPy's `.npz` archives, with MedMNIST's or Keras's keys."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...utils.errors import UsageError
from ..config import DataConfig
from ..split import WHOLE, Split, Splits
from . import folders
from .arrays import from_arrays

MAX_BYTES = 32 << 30
_KEYS = {
    "train": [("train_images", "train_labels"), ("x_train", "y_train")],
    "val": [("val_images", "val_labels"), ("x_val", "y_val"), ("x_valid", "y_valid")],
    "test": [("test_images", "test_labels"), ("x_test", "y_test")],
    WHOLE: [("images", "labels"), ("x", "y")],
}


@contextmanager
def _opened(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with zipfile.ZipFile(path) as listing:
            if sum(member.file_size for member in listing.infolist()) > MAX_BYTES:
                raise UsageError("it unpacks to more than the 32 GiB that an archive may hold")
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is truncated, or is not an .npz file of plain arrays: {error}") from error


def _read(path: Path, config: DataConfig, inputs: str, labels: str) -> Split:
    with _opened(path) as archive:
        return replace(from_arrays(archive[inputs], archive[labels], config), origin=f"{labels} in {path}")


def _the_archive_in(root: Path) -> Path | None:
    """None where there are class folders beside it."""
    found = sorted(path for path in root.glob("[!.]*") if path.suffix.lower() == ".npz")
    if not found or any(map(folders.has_images, folders.subfolders(root))):
        return None
    if len(found) > 1:
        raise UsageError(f"{root} holds both {found[0].name} and {found[1].name}; give the path of one")
    return found[0]


def read(root: Path, config: DataConfig) -> Splits | None:
    if not (path := root if root.is_file() else _the_archive_in(root)):
        return None
    found: dict[str, Callable[[], Split]] = {}
    with _opened(path) as archive:
        keys = {key.lower(): key for key in archive.files}
        for split, spellings in _KEYS.items():
            for inputs, labels in spellings:
                if inputs not in keys:
                    continue
                if labels not in keys:
                    raise UsageError(f"it has {keys[inputs]}, but no {labels}")
                if split in found:
                    raise UsageError(f"{keys[inputs]} is a second array of {split} images; keep one")
                found[split] = partial(_read, path, config, keys[inputs], keys[labels])
        if not found:
            raise UsageError(
                "expected the keys train_images and train_labels, or x_train and y_train, "
                f"but found {', '.join(archive.files[:8]) or 'none'}"
            )
    return Splits(str(path), found)
