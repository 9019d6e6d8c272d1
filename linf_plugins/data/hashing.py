"""Identify examples by a 64-bit hash of their content.

The hash ignores an example's label, file name and position, so it survives renaming, relabelling and copying. There are
two methods. "pixels" hashes the decoded input, which is the same for a PNG file, an array and a `Dataset`. "files"
hashes a file's bytes, and is used where decoding every file would take too long.
"""

import hashlib
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from .images import Picture
from .split import Arrays, Split, spread_indices

_MAX_DECODED_EXAMPLES = 10_000
_MAX_DECODED_VALUES = 256 << 20
_MAX_WHOLE_FILE_BYTES = 32 << 10
_CHUNK_BYTES = 4 << 10
_CHUNKS_PER_FILE = 8
_VALUES_PER_BATCH = 4 << 20
_PROBED_EXAMPLES = 16


def _hash(content: bytes | np.ndarray) -> bytes:
    return hashlib.blake2b(content, digest_size=8).digest()  # type: ignore[arg-type]


def _as_array(hashes: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join(hashes), "<u8")


def _hash_file(path: str) -> bytes:
    """Hash a small file whole, and a large one by its size and some evenly spaced chunks."""
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each file would double the time)
        start = file.read(_MAX_WHOLE_FILE_BYTES)
        if len(start) < _MAX_WHOLE_FILE_BYTES:
            return _hash(start)
        size = file.seek(0, os.SEEK_END)
        chunks = [str(size).encode(), start]
        for n in range(1, _CHUNKS_PER_FILE + 1):
            file.seek((size - _CHUNK_BYTES) * n // _CHUNKS_PER_FILE)
            chunks.append(file.read(_CHUNK_BYTES))
    return _hash(b"".join(chunks))


def _channels_first(image: Picture) -> np.ndarray:
    if isinstance(image, Tensor):
        return image.numpy()
    return np.moveaxis(np.atleast_3d(np.asarray(image)), 2, 0)


def _hash_input(values: np.ndarray) -> bytes:
    """Hash one input. Grey stored as RGB counts as grey, and 8-bit pixels stored as floats count as uint8."""
    if values.ndim == 3 and len(values) == 3 and (values[0] == values[1]).all() and (values[0] == values[2]).all():
        values = values[:1]
    if values.dtype != np.uint8 and values.ndim > 1 and values.min() >= 0 and values.max() <= 1:
        levels = np.rint(255 * values)
        if (np.abs(255 * values - levels) <= 1e-5 * levels).all():
            values = levels.astype(np.uint8)
    return _hash(np.ascontiguousarray(values + values.dtype.type(0)))  # adding zero turns -0.0 into 0.0


def _hash_arrays(split: Split, columns: Sequence[str] | None) -> Iterator[bytes]:
    inputs = split.items.inputs
    names = list(split.feature_names or ())
    is_reordered = columns is not None and sorted(columns) == sorted(names) and list(columns) != names
    order = [names.index(name) for name in columns or ()] if is_reordered else slice(None)
    for positions in torch.from_numpy(split.positions()).split(1 + _VALUES_PER_BATCH // inputs[0].numel()):
        yield from map(_hash_input, inputs[positions][:, order].numpy())


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _hash_items(split: Split, positions: np.ndarray, reseed: bool) -> list[bytes]:
    """Hash the inputs before any transform. `reseed` makes random augmentation inside a `Dataset` repeatable."""
    read = getattr(split.items, "read_original", lambda position: split.items[position][0])
    hashes = []
    for position in positions.tolist():
        if reseed:
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
        hashes.append(_hash_input(_channels_first(read(position))))
    return hashes


def _has_stable_content(split: Split) -> bool:
    """Return False for a `Dataset` that draws from its own random generator, or that draws whole examples at random."""
    positions = split.positions(spread_indices(len(split), _PROBED_EXAMPLES))
    hashes = _hash_items(split, positions, reseed=True)
    are_distinct = 2 * len(set(hashes)) > len(hashes)
    return hashes == _hash_items(split, positions, reseed=are_distinct)


def _hash_examples(split: Split, method: str, columns: Sequence[str] | None) -> Iterable[bytes]:
    if method == "files":
        return [_hash_file(split.items.files[position]) for position in split.positions().tolist()]
    if isinstance(split.items, Arrays):
        return _hash_arrays(split, columns)
    if split.is_fixed:
        return _hash_items(split, split.positions(), reseed=False)
    with _preserve_random_state():
        if _has_stable_content(split):
            return _hash_items(split, split.positions(), reseed=True)
    return [_hash(f"{position} of {len(split.items)}".encode()) for position in split.positions().tolist()]


def has_files(split: Split) -> bool:
    """Return True if each example of the split is a file."""
    return bool(getattr(split.items, "files", None))


def can_hash(split: Split, method: str) -> bool:
    """Return True if the split can be indexed and, for the "files" method, consists of files."""
    return not split.streamed and (method == "pixels" or has_files(split))


def hash_examples(split: Split, method: str, columns: Sequence[str] | None = None) -> np.ndarray:
    """Return a uint64 hash for each example of an indexed split. A table is hashed in the order of `columns`."""
    key = ("hashes", id(split.items), id(split.chosen), method, tuple(columns or ()))
    if key not in split.cache:
        hashes = _as_array(_hash_examples(split, method, columns))
        split.cache[key] = (hashes, split.items, split.chosen)  # the references keep the ids in the key unique
    return split.cache[key][0]


def max_examples_to_decode(split: Split) -> int:
    """Return how many of the split's examples can be hashed by their pixels in a few seconds."""
    if isinstance(split.items, Arrays):
        return len(split)
    with _preserve_random_state():
        values = np.mean([_channels_first(image).size for image, _ in split.examples(4)])
    return min(_MAX_DECODED_EXAMPLES, 1 + int(_MAX_DECODED_VALUES / values))


def choose_hash_method(split: Split) -> str:
    """Return the method with which a training split is hashed."""
    return "files" if has_files(split) and len(split) > max_examples_to_decode(split) else "pixels"
