"""Identify examples by a 64-bit hash of their content.

The hash ignores an example's label, file name and position, so it survives renaming, relabelling and copying. There are
two methods. "pixels" hashes the decoded input, which is the same for a PNG file, an array and a `Dataset`. "files"
hashes a file's bytes, and is used where decoding every file would take too long.

The slightest edit changes a hash, so a `Signature` recognises an edited copy of a whole dataset. In discrete
data, independent examples are often equal, so a hash does not identify one; `is_discrete` detects that.
"""

import hashlib
import math
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .images import MAX_8_BIT, Picture
from .split import Arrays, Split, indices_by_class, spread_indices

_MAX_DECODED_EXAMPLES = 10_000
_MAX_DECODED_VALUES = 256 << 20
_MAX_WHOLE_FILE_BYTES = 32 << 10
_CHUNK_BYTES = 4 << 10
_CHUNKS_PER_FILE = 8
_VALUES_PER_BATCH = 4 << 20
_PROBED_EXAMPLES = 16
_AUGMENTED_EXAMPLES = 64
_SIGNATURE_EXAMPLES = 256
_MIN_SIGNATURE_EXAMPLES_PER_CLASS = 32
_MAX_UNLISTED_LABELS = 1024
_MIN_CORRELATION = 0.6
_MIN_LEAD_OVER_SHIFTED = 0.35
_MAX_P_VALUE = 1e-10
_MAX_EXAMPLES_FOR_COINCIDENCES = 4096
_MIN_COINCIDENCE_RATE = 0.005
_MAX_EXCESS_FROM_CORRELATION = 1000
_MAX_SMALL_INPUT_VALUES = 256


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


def column_order(split: Split, columns: Sequence[str] | None) -> list[int] | slice:
    """Return the index that puts a table's columns in the order of `columns`, if it has exactly those."""
    names = list(split.feature_names or ())
    is_reordered = columns is not None and sorted(columns) == sorted(names) and list(columns) != names
    return [names.index(name) for name in columns or ()] if is_reordered else slice(None)


def _hash_arrays(split: Split, columns: Sequence[str] | None) -> Iterator[bytes]:
    inputs = split.items.inputs
    order = column_order(split, columns)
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


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def _read_originals(split: Split, positions: np.ndarray, reseed: bool) -> Iterator[np.ndarray]:
    """Yield the inputs before any transform. `reseed` makes random augmentation inside a `Dataset` repeatable."""
    read = getattr(split.items, "read_original", lambda position: split.items[position][0])
    for position in positions.tolist():
        if reseed:
            _seed_generators(0)
        yield _channels_first(read(position))


def read_inputs(split: Split, indices: np.ndarray) -> Iterator[np.ndarray]:
    """Yield some inputs, channels first and before any transform. The global generators are left as they were."""
    with _preserve_random_state():
        yield from _read_originals(split, split.positions(indices), reseed=not split.is_fixed)


def _hash_items(split: Split, positions: np.ndarray, reseed: bool) -> list[bytes]:
    return list(map(_hash_input, _read_originals(split, positions, reseed)))


def _has_stable_content(split: Split) -> bool:
    """Return False for a `Dataset` that draws from its own random generator, or that draws whole examples at random."""
    # Evenly spaced positions could all be one example of a dataset that repeats itself.
    positions = np.random.default_rng(0).permutation(np.unique(split.positions()))[:_PROBED_EXAMPLES]
    hashes = _hash_items(split, positions, reseed=True)
    are_distinct = 2 * len(set(hashes)) > len(hashes)
    return hashes == _hash_items(split, positions, reseed=are_distinct)


def describe_transform(split: Split) -> str:
    """Return text that is equal for two versions of a `Dataset` only if they augment its examples alike.

    It is a hash of some augmented examples. If those cannot be repeated, it is the printed form of the `transform`.
    """

    def hash_augmented() -> bytes:
        hashes = []
        for seed, position in enumerate(split.positions(spread_indices(len(split), _AUGMENTED_EXAMPLES)).tolist()):
            _seed_generators(seed)
            hashes.append(_hash_input(_channels_first(split.items[position][0])))
        return _hash(b"".join(hashes))

    if split.is_fixed or split.streamed:
        return ""
    with _preserve_random_state():
        digest = hash_augmented()
        if digest == hash_augmented():
            return digest.hex()
    return str(getattr(getattr(split.items, "dataset", None), "transform", ""))


def _hash_parts(split: Split) -> list[bytes]:
    """Hash each part of a concatenation on its own, so that a part that is repeated has the same hashes each time."""
    positions = split.positions()
    hashes = np.empty(len(positions), "<u8")
    for part, end in zip(split.items.parts, split.items.ends, strict=True):
        start = end - len(part)
        is_inside = (start <= positions) & (positions < end)
        if is_inside.any():
            hashes[is_inside] = hash_examples(part.subset(positions[is_inside] - start), "pixels")
    return [hashes.tobytes()]


def _hash_examples(split: Split, method: str, columns: Sequence[str] | None) -> Iterable[bytes]:
    if method == "files":
        return [_hash_file(split.items.files[position]) for position in split.positions().tolist()]
    if isinstance(split.items, Arrays):
        return _hash_arrays(split, columns)
    if hasattr(split.items, "parts"):
        return _hash_parts(split)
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


def _chance_of_equality(rows: np.ndarray) -> float:
    """Return the fraction of the pairs of rows that are equal."""
    counts = np.unique(_as_array(_hash(row.tobytes()) for row in rows), return_counts=True)[1]
    return float((counts * (counts - 1)).sum() / max(1, len(rows) * (len(rows) - 1)))


def is_discrete(split: Split, hashes: np.ndarray) -> bool:
    """Return True if independent examples are often equal, as in a table of small integers.

    Equal examples alone do not show this, because they may be copies. Where examples coincide by chance, distinct ones
    also share half of their features, and how often they do gives an estimate that copies cannot affect.
    """
    _, firsts, counts = np.unique(hashes, return_index=True, return_counts=True)
    twin_rate = counts[counts > 1].sum() / len(hashes)
    if twin_rate < _MIN_COINCIDENCE_RATE and (split.shape is None or math.prod(split.shape) > _MAX_SMALL_INPUT_VALUES):
        return False

    # The examples are in the order of their hashes, so the first ones are a random sample.
    inputs: list[np.ndarray] = []
    positions = split.positions(firsts[:_MAX_EXAMPLES_FOR_COINCIDENCES])
    with _preserve_random_state():
        for values in _read_originals(split, positions, reseed=not split.is_fixed):
            if inputs and (values.size != inputs[0].size or len(inputs) * values.size > _VALUES_PER_BATCH):
                break
            inputs.append(values.ravel() + values.dtype.type(0))
    if len(inputs) < 2:
        return False
    rows = np.stack(inputs)
    rows = rows[:, (rows != rows[0]).any(0)]

    # A single round number or a one-hot vector cannot be halved, but it recurs by chance too.
    is_simple = (np.count_nonzero(rows, axis=1) <= 1) & np.isclose(rows, rows.round(2), rtol=1e-7, atol=0).all(1)
    sampled_counts = counts[: len(rows)]
    if sampled_counts[is_simple & (sampled_counts > 1)].sum() >= _MIN_COINCIDENCE_RATE * sampled_counts.sum():
        return True

    left, right = np.array_split(rows, 2, axis=1)
    expected_rate = len(counts) * _chance_of_equality(left) * _chance_of_equality(right)
    are_twins_explained = _MIN_COINCIDENCE_RATE <= twin_rate <= _MAX_EXCESS_FROM_CORRELATION * expected_rate
    return bool(expected_rate >= _MIN_COINCIDENCE_RATE or are_twins_explained)


def _members_by_class(split: Split) -> dict[int, np.ndarray]:
    """Return the indices of each class. If labels must be read one by one, only the first examples are listed."""
    if not split.lists_labels and len(split) > _MAX_UNLISTED_LABELS:
        split = split.subset(np.arange(_MAX_UNLISTED_LABELS))
    with _preserve_random_state():
        labels = split.labels()
    return {int(labels[members[0]]): members for members in indices_by_class(labels) if len(members) > 1}


def _compare_neighbours(split: Split, classes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return, for each sequence of indices, whether each example is brighter or larger than the one before it."""
    inputs = read_inputs(split, np.concatenate(classes))
    summaries = [values if values.ndim == 1 else np.array([_brightness(values)]) for values in inputs]
    ends = np.cumsum([len(members) for members in classes])
    if len({len(summary) for summary in summaries}) > 1:
        summaries = [summary.mean(keepdims=True) for summary in summaries]
    steps = [np.diff(rows, axis=0) for rows in np.split(np.array(summaries, float), ends[:-1])]
    scale = np.abs(np.concatenate(steps)).mean(0)  # each feature counts equally, whatever its units
    return [(step / np.where(scale > 0, scale, 1)).sum(1) > 0 for step in steps]


def _brightness(image: np.ndarray) -> float:
    return float(image.mean()) / (MAX_8_BIT if image.dtype == np.uint8 else 1)


def _correlation(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> float:
    bits = np.stack([np.concatenate(first), np.concatenate(second)])
    return float(np.corrcoef(bits)[0, 1]) if bits.size and bits.std(1).all() else 0.0


def _p_value(first: np.ndarray, second: np.ndarray) -> float:
    """Return the probability that two sequences of bits would agree this well after shuffling (Fisher's exact test)."""
    ones = int(first.sum())
    drawn = int(second.sum())
    overlaps = range(int((first & second).sum()), min(ones, drawn) + 1)
    ways = sum(math.comb(ones, n) * math.comb(len(first) - ones, drawn - n) for n in overlaps)
    return ways / math.comb(len(first), drawn)


def _bits_agree(recorded: Sequence[np.ndarray], found: Sequence[np.ndarray]) -> bool:
    correlation = _correlation(recorded, found)
    if correlation < _MIN_CORRELATION or _p_value(np.concatenate(recorded), np.concatenate(found)) > _MAX_P_VALUE:
        return False
    # New data can share a trend or a period with the old, but then it also agrees when one of them is shifted.
    shifted = (
        _correlation([bits[shift:] for bits in recorded], [bits[:-shift] for bits in found])
        for shift in range(1, 2 + max(map(len, found)) // 2)
    )
    return correlation - max(shifted) >= _MIN_LEAD_OVER_SHIFTED


@dataclass(frozen=True)
class Signature:
    """A description of a dataset that survives noise, rounding and resizing, but not shuffling.

    For the first examples of each class, one bit says whether an example is brighter than the one before it, or has
    larger features. It holds no value of any example. Comparing within a class keeps the labels from causing a match.
    """

    size: int
    bits: dict[str, str]
    """A string of 0s and 1s for each label."""

    @classmethod
    def create(cls, split: Split) -> "Signature":
        members = _members_by_class(split)
        per_class = max(_MIN_SIGNATURE_EXAMPLES_PER_CLASS, _SIGNATURE_EXAMPLES // max(1, len(members)))
        chosen: dict[str, np.ndarray] = {}
        for label, indices in members.items():
            if sum(map(len, chosen.values())) < _SIGNATURE_EXAMPLES:
                chosen[str(label)] = indices[:per_class]
        compared = _compare_neighbours(split, list(chosen.values())) if chosen else []
        texts = ("".join(map(str, bits.astype(int))) for bits in compared)
        return cls(len(split), dict(zip(chosen, texts, strict=True)))

    def is_valid(self) -> bool:
        if not isinstance(self.bits, dict) or not all(isinstance(text, str) for text in self.bits.values()):
            return False
        text = "".join(self.bits.values())
        return all(self.bits.values()) and set(text) <= {"0", "1"} and len(text) <= 2 * _SIGNATURE_EXAMPLES

    def find_copies(self, split: Split) -> np.ndarray:
        """Return the indices of the compared examples if they are copies, exact or edited, and otherwise none."""
        recorded = []
        classes = []
        for label, indices in _members_by_class(split).items():
            if str(label) in self.bits:
                bits = np.array(list(self.bits[str(label)][: len(indices) - 1])) == "1"
                recorded.append(bits)
                classes.append(indices[: len(bits) + 1])
        if classes and _bits_agree(recorded, _compare_neighbours(split, classes)):
            return np.concatenate(classes)
        return np.empty(0, int)
