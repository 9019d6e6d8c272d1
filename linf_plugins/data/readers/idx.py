"""The IDX files of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ...utils.errors import UsageError
from ..config import DataConfig
from ..split import Split, Splits
from .arrays import from_arrays

MAX_BYTES = 4 << 30
_NAME = re.compile(r"(?!\.).*?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)


def _read(path: Path, dimensions: int) -> np.ndarray:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"  # browsers unpack downloads and keep the name
    try:
        with gzip.open(path) if zipped else path.open("rb") as file:
            header = file.read(4 + 4 * dimensions)
            if header[:4] != bytes([0, 0, 8, dimensions]) or len(header) < 4 + 4 * dimensions:
                raise UsageError(f"{path} is truncated, or is not an IDX file of bytes in {dimensions} dimension(s)")
            shape = np.frombuffer(header[4:], ">u4").tolist()
            size = math.prod(shape)
            if not 0 < size <= MAX_BYTES:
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
    pixels, labels = _read(files[split, "images"], 3), _read(files[split, "labels"], 1)
    if len(pixels) != len(labels):
        raise UsageError(
            f"{files[split, 'images']} has {len(pixels)} images, but {files[split, 'labels']} has {len(labels)} labels"
        )
    return replace(from_arrays(pixels, labels, config), shape=None, role=split, origin=str(files[split, "labels"]))


def read(root: Path, config: DataConfig) -> Splits | None:
    if not (files := _find(root)):
        return None
    train, test = (partial(_split, root, files, config, name) for name in ("train", "test"))
    return Splits(str(root), {"train": train, "val": test, "test": test})
