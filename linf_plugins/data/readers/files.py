"""Read datasets that are stored in a few large files: IDX files, NumPy archives and CIFAR's batches."""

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
MAX_NPZ_BYTES = 32 << 30

_IDX_NAME = re.compile(r"(?!\.).*?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
_NPZ_KEYS = {
    "train": [("train_images", "train_labels"), ("x_train", "y_train")],
    "val": [("val_images", "val_labels"), ("x_val", "y_val"), ("x_valid", "y_valid")],
    "test": [("test_images", "test_labels"), ("x_test", "y_test")],
    WHOLE: [("images", "labels"), ("x", "y")],
}
"""The keys of each split's inputs and labels, in the conventions of MedMNIST and Keras."""

IdxFiles = dict[tuple[str, str], Path]
"""The path for each split ("train" or "test") and content ("images" or "labels")."""


def _train_and_test(root: Path, read: Callable[[str], Split]) -> Splits:
    """Return the splits of a dataset whose test split also serves for validation."""
    test = partial(read, "test")
    return Splits(str(root), {"train": partial(read, "train"), "val": test, "test": test})


def _read_idx_file(path: Path, dimensions: int) -> np.ndarray:
    with path.open("rb") as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"  # browsers may unpack a download and keep its suffix
    try:
        with gzip.open(path) if is_gzipped else path.open("rb") as file:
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
        problem = "truncated" if len(body) < size else "too long"
        raise UsageError(f"{path} is {problem}: its header declares {size:,} bytes")
    return np.frombuffer(body, np.uint8).reshape(shape)


def _without_punctuation(path: Path) -> str:
    return re.sub(r"[-_.]", "", str(path).removesuffix(".gz"))


def _find_idx_files(root: Path) -> IdxFiles:
    """Search `root`, folders that are named after each file, and torchvision's `NAME/raw`."""
    for pattern in ("*", "*ubyte/*", "raw/*", "*/raw/*"):
        found: IdxFiles = {}
        for path in sorted(root.glob(pattern)):
            match = _IDX_NAME.fullmatch(path.name)
            if match and path.is_file():
                split = "train" if match[1].lower() == "train" else "test"
                first = found.setdefault((split, match[2].lower()), path)
                if _without_punctuation(first) != _without_punctuation(path):
                    raise UsageError(f"{root} holds more than one dataset, {first} and {path}; give the folder of one")
        if found:
            return found
    return {}


def _read_idx_split(root: Path, files: IdxFiles, config: DataConfig, split: str) -> Split:
    for content, dimensions in (("images", 3), ("labels", 1)):
        if (split, content) not in files:
            prefix = "t10k" if split == "test" else split
            raise UsageError(f"{root} has no {prefix}-{content}-idx{dimensions}-ubyte, gzipped or not")
    pixels = _read_idx_file(files[split, "images"], 3)
    labels = _read_idx_file(files[split, "labels"], 1)
    if len(pixels) != len(labels):
        raise UsageError(
            f"{files[split, 'images']} has {len(pixels)} images, but {files[split, 'labels']} has {len(labels)} labels"
        )
    return replace(from_arrays(pixels, labels, config), shape=None, role=split, origin=str(files[split, "labels"]))


def read_idx(root: Path, config: DataConfig) -> Splits | None:
    """Read the IDX files of MNIST or a similar dataset."""
    files = _find_idx_files(root)
    return _train_and_test(root, partial(_read_idx_split, root, files, config)) if files else None


@contextmanager
def _open_npz(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with zipfile.ZipFile(path) as listing:
            if sum(member.file_size for member in listing.infolist()) > MAX_NPZ_BYTES:
                raise UsageError("it unpacks to more than the limit of 32 GiB")
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from error
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise UsageError(f"{path} is truncated, or is not an .npz file of plain arrays: {error}") from error


def _read_npz_split(path: Path, config: DataConfig, inputs: str, labels: str) -> Split:
    with _open_npz(path) as archive:
        return replace(from_arrays(archive[inputs], archive[labels], config), origin=f"{labels} in {path}")


def _find_npz(root: Path) -> Path | None:
    """Return the only archive in a folder, or None if it has none or also has class folders."""
    found = sorted(path for path in root.glob("[!.]*") if path.suffix.lower() == ".npz")
    if not found or any(map(folders.has_images, folders.subfolders(root))):
        return None
    if len(found) > 1:
        raise UsageError(f"{root} holds both {found[0].name} and {found[1].name}; give the path of one")
    return found[0]


def read_npz(root: Path, config: DataConfig) -> Splits | None:
    """Read an .npz file, or a folder that holds one."""
    path = root if root.is_file() else _find_npz(root)
    if path is None:
        return None
    readers: dict[str, Callable[[], Split]] = {}
    with _open_npz(path) as archive:
        keys = {key.lower(): key for key in archive.files}
        for split, conventions in _NPZ_KEYS.items():
            for inputs, labels in conventions:
                if inputs not in keys:
                    continue
                if labels not in keys:
                    raise UsageError(f"it has {keys[inputs]}, but no {labels}")
                if split in readers:
                    raise UsageError(f"{keys[inputs]} is a second array of {split} images; keep one")
                readers[split] = partial(_read_npz_split, path, config, keys[inputs], keys[labels])
        if not readers:
            raise UsageError(
                "expected the keys train_images and train_labels, or x_train and y_train, "
                f"but found {', '.join(archive.files[:8]) or 'none'}"
            )
    return Splits(str(path), readers)


def _read_cifar_split(dataset_class: type[CIFAR10], folder: Path, split: str) -> Split:
    """The files are pickles, so torchvision opens them only if they have the published checksums."""
    any_folder_name = type(dataset_class.__name__, (dataset_class,), {"base_folder": ""})
    try:
        dataset = any_folder_name(folder, train=split == "train")
    except RuntimeError as error:
        raise UsageError(
            f"{folder} lacks a file of {dataset_class.__name__}, or one differs from the published file; "
            "download it again"
        ) from error
    images = Arrays(torch.from_numpy(dataset.data).movedim(3, 1), np.array(dataset.targets))
    return Split(images, dataset.classes, role=split, origin=str(folder))


def _is_cifar_folder(dataset_class: type[CIFAR10], folder: Path) -> bool:
    names = (dataset_class.meta["filename"], dataset_class.test_list[0][0])
    has_files = all((folder / name).is_file() for name in names)
    return has_files or (folder.name == dataset_class.base_folder and folder.is_dir())


def read_cifar(root: Path, config: DataConfig) -> Splits | None:
    """Read CIFAR-10 or CIFAR-100 from `root`, or from the folder that its archive unpacks into."""
    found = [
        (dataset_class, folder)
        for dataset_class in (CIFAR10, CIFAR100)
        for folder in (root, root / dataset_class.base_folder)
        if _is_cifar_folder(dataset_class, folder)
    ]
    if len(found) > 1:
        raise UsageError(f"{root} holds more than one dataset, {found[0][1]} and {found[1][1]}; give the folder of one")
    return _train_and_test(root, partial(_read_cifar_split, *found[0])) if found else None
