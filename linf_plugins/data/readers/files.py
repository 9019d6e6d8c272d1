"""Read datasets that are stored in a few large files: IDX, NumPy archives and CIFAR."""

import gzip
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchvision.datasets import CIFAR10, CIFAR100

from ...utils.errors import UsageError
from ..split import WHOLE, Arrays, DataConfig, Split, Splits
from . import folders
from .arrays import from_arrays

MAX_IDX_BYTES = 4 << 30
_NAME = re.compile(r"(?!\.).*?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)


def _read_idx_file(path: Path, dimensions: int) -> np.ndarray:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"  # browsers unpack downloads and keep the name
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            header = file.read(4 + 4 * dimensions)
            if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
                raise UsageError(f"{path} is truncated, or is not an IDX file of bytes in {dimensions} dimension(s)")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            size = math.prod(shape)
            if not 0 < size <= MAX_IDX_BYTES:
                raise UsageError(f"{path} declares {size:,} bytes; an IDX file may hold from 1 byte to 4 GiB")
            body = bytearray(file.read(size + 1))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is truncated or damaged: {error}") from error
    if len(body) != size:
        raise UsageError(
            f"{path} is {'truncated' if len(body) < size else 'too long'}: its header declares {size:,} bytes"
        )
    return np.frombuffer(body, np.uint8).reshape(shape)


def _find(root: Path) -> dict[tuple[str, str], Path]:
    """The files by split and kind: in `root`, in torchvision's `NAME/raw`, or each in a folder of its own name."""
    for pattern in ("*", "*ubyte/*", "raw/*", "*/raw/*"):
        found: dict[tuple[str, str], Path] = {}
        for path in sorted(root.glob(pattern)):
            if (match := _NAME.fullmatch(path.name)) and path.is_file():
                first = found.setdefault(("train" if match[1].lower() == "train" else "test", match[2].lower()), path)
                if _dataset(first) != _dataset(path):
                    raise UsageError(f"{root} holds more than one dataset, {first} and {path}; give the folder of one")
        if found:
            return found
    return {}


def _dataset(path: Path) -> str:
    return re.sub(r"[-_.]|\.gz$", "", str(path).removesuffix(".gz"))


def _split(root: Path, files: dict[tuple[str, str], Path], config: DataConfig, split: str) -> Split:
    for kind, dimensions in (("images", 3), ("labels", 1)):
        if (split, kind) not in files:
            raise UsageError(
                f"{root} has no {'t10k' if split == 'test' else split}-{kind}-idx{dimensions}-ubyte, gzipped or not"
            )
    pixels, labels = _read_idx_file(files[split, "images"], 3), _read_idx_file(files[split, "labels"], 1)
    if len(pixels) != len(labels):
        raise UsageError(
            f"{files[split, 'images']} has {len(pixels)} images, but {files[split, 'labels']} has {len(labels)} labels"
        )
    return replace(from_arrays(pixels, labels, config), shape=None, role=split, origin=str(files[split, "labels"]))


def read_idx(root: Path, config: DataConfig) -> Splits | None:
    if not (files := _find(root)):
        return None
    train, test = (partial(_split, root, files, config, name) for name in ("train", "test"))
    return Splits(str(root), {"train": train, "val": test, "test": test})


MAX_NPZ_BYTES = 32 << 30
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
            if sum(member.file_size for member in listing.infolist()) > MAX_NPZ_BYTES:
                raise UsageError("it unpacks to more than the 32 GiB that an archive may hold")
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is truncated, or is not an .npz file of plain arrays: {error}") from error


def _read_npz_file(path: Path, config: DataConfig, inputs: str, labels: str) -> Split:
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


def read_npz(root: Path, config: DataConfig) -> Splits | None:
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
                found[split] = partial(_read_npz_file, path, config, keys[inputs], keys[labels])
        if not found:
            raise UsageError(
                "expected the keys train_images and train_labels, or x_train and y_train, "
                f"but found {', '.join(archive.files[:8]) or 'none'}"
            )
    return Splits(str(path), found)


def _read_cifar_file(kind: type[CIFAR10], folder: Path, train: bool) -> Split:
    in_this_folder = type(kind.__name__, (kind,), {"base_folder": ""})  # whatever it has been renamed to
    try:
        dataset = in_this_folder(folder, train)
    except RuntimeError as error:
        raise UsageError(
            f"{folder} lacks a file of {kind.__name__}, or one differs from the published file; download it again"
        ) from error
    images = Arrays(torch.from_numpy(dataset.data).movedim(3, 1), np.array(dataset.targets))
    return Split(images, dataset.classes, role="train" if train else "test", origin=str(folder))


def read_cifar(root: Path, config: DataConfig) -> Splits | None:
    """The dataset in `root`, or in the folder that its archive unpacks into."""
    found = [
        (kind, folder)
        for kind in (CIFAR10, CIFAR100)
        for folder in (root, root / kind.base_folder)
        if all((folder / name).is_file() for name in (kind.meta["filename"], kind.test_list[0][0]))
        or (folder.name == kind.base_folder and folder.is_dir())
    ]
    if len(found) > 1:
        raise UsageError(f"{root} holds more than one dataset, {found[0][1]} and {found[1][1]}; give the folder of one")
    if not found:
        return None
    train, test = (partial(_read_cifar_file, *found[0], is_train) for is_train in (True, False))
    return Splits(str(root), {"train": train, "val": test, "test": test})
