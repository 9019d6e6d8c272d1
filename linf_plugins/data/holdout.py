"""Hold out examples, record what a model was trained on, and keep those examples out of its evaluation.

A model's training record is a list of JSON objects, one for each training set. Users share it with the weights, so it
must not reveal whether a given example was trained on. An entry therefore lists no example. Its main parts are:

- `groups` recognises the dataset. It holds digests of triples of training examples, so a digest can be checked only by
  someone who has all three. One matching triple shows that some data overlaps the training set.
- `holdout` selects examples from data that was recognised. The range of the example hashes is divided into cells, and
  this bitmap marks the cells in which no example was trained on. Empty cells are marked as often as occupied ones.
- `signature` recognises an edited copy of the dataset. It is refused, because its hashes cannot identify the holdout.

In discrete data, equal examples need not be copies. Its entry recognises the dataset as a whole, and marks the holdout
by position.

Runs of earlier releases held out examples by position. Their entry has the fingerprint of their data instead.
"""

import base64
import hashlib
import json
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, combinations, islice
from pathlib import Path
from typing import Any

import numpy as np

from ..models.pretrained import read_packaged_record
from ..utils.errors import UsageError
from .hashing import Signature, can_hash, choose_hash_method, hash_examples, is_discrete, max_examples_to_decode
from .split import WHOLE, Split, indices_by_class, spread_indices

TrainingRecord = Sequence[dict] | None
DEFAULT_HOLDOUT = 0.1

_MIN_TRAINING_EXAMPLES = 2
_GROUP_SIZE = 3
_DIGEST_BYTES = 6
_EXAMPLES_PER_BUCKET = 8
_MAX_BUCKETS = 48
_MAX_RECORDED_PER_BUCKET = 20
_MAX_SEARCHED_PER_BUCKET = 64
_MAX_SEARCHED_GROUPS = 100_000
_MAX_CONSECUTIVE_GROUPS = 512
_GROUPS_AT_EACH_END = 32
_CELLS_PER_EXAMPLE = 16
_MIN_CELL_BITS = 15
_MAX_CELL_BITS = 22
_MIN_INTACT_GROUPS = 0.6
_MIN_EXACT_COPIES = 0.9
_RUN_LENGTH = 32
_MAX_RUNS = 256
_MIN_SHARED_EXAMPLES = 0.3
_MARGIN_OVER_CHANCE = 3
_TRAINED_FURTHER = "trained_further"
"""The key that marks an entry if the model was later trained on unknown data, which may have included the holdout."""

Group = Sequence[int]
ReadSplit = Callable[[], Split | None]
"""A function that returns the training split that accompanies some data, if there is one."""


class _UnknownHoldoutError(UsageError):
    """The data is recognised, but the model may have been trained on any of it."""


def _group_digest(group: Group) -> bytes:
    first, second, third = sorted(group)
    content = (first << 128 | second << 64 | third).to_bytes(24, "big")
    return hashlib.blake2b(content, digest_size=_DIGEST_BYTES).digest()


def _recorded(encoded_digests: str, groups: Iterable[Group]) -> Iterator[Group]:
    """Yield those of the triples whose digests are in the record."""
    digests = base64.b64decode(encoded_digests)
    recorded = {digests[start : start + _DIGEST_BYTES] for start in range(0, len(digests), _DIGEST_BYTES)}
    return (group for group in groups if _group_digest(group) in recorded)


def _bucket_count(hashes: np.ndarray) -> int:
    return max(1, len(np.unique(hashes)) // _EXAMPLES_PER_BUCKET)


def _groups_by_bucket(hashes: np.ndarray, buckets: int, max_size: int) -> Iterator[Group]:
    """Yield the triples within the first few hash buckets. They survive shuffling, additions and removals."""
    distinct = np.unique(hashes)
    bucket_of = distinct % np.uint64(buckets)
    for bucket in range(min(buckets, _MAX_BUCKETS)):
        yield from combinations(distinct[bucket_of == bucket][:max_size].tolist(), _GROUP_SIZE)


def _consecutive_groups(hashes: np.ndarray) -> np.ndarray:
    """Return the triples of neighbours. They identify a small slice of a large dataset, or one of its classes."""
    if len(hashes) < _GROUP_SIZE:
        return np.empty((0, _GROUP_SIZE), hashes.dtype)
    groups = np.lib.stride_tricks.sliding_window_view(hashes, _GROUP_SIZE)
    return groups[(groups != np.roll(groups, 1, axis=1)).all(1)]  # copies of one example would identify it


def _in_class_order(hashes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    return hashes[np.argsort(labels, kind="stable")]


def _cells(hashes: np.ndarray, cell_bits: int) -> np.ndarray:
    return (hashes >> np.uint64(64 - cell_bits)).astype(np.int64)


def _digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]


def _encode_mask(mask: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()


def _decode_mask(text: str) -> np.ndarray:
    bitmap = zlib.decompressobj().decompress(base64.b64decode(text), 1 << _MAX_CELL_BITS)
    return np.unpackbits(np.frombuffer(bitmap, np.uint8)).astype(bool)


def _check_is_not_edited_copy(signature: dict | None, split: Split, owner: str) -> None:
    if signature and len(Signature(**signature).find_copies(split)):
        raise _UnknownHoldoutError(
            f"{split.origin} is a copy of the data that {owner} was trained on, but its examples were edited or "
            "replaced, as by rounding, resizing or another augmentation, so the holdout cannot be identified; pass "
            "the data as it was in training, or new data. To score training examples, give --split train"
        )


@dataclass(frozen=True)
class _Entry:
    """One training set in a training record."""

    method: str
    """How examples are hashed: "pixels" or "files"."""
    columns: Sequence[str] | None
    buckets: int
    groups: str
    disjoint: Sequence[str]
    """A digest of each validation or test split that is known to share no example with the training set."""
    location: str | None
    """A digest of the path and the split that were trained on."""
    cell_bits: int = 0
    holdout: str | None = None
    signature: dict | None = None
    """The fields of the `Signature` of the data, including its holdout."""

    @classmethod
    def create(
        cls, train: Split, method: str, hashes: np.ndarray, others: Sequence[np.ndarray], held_cells: np.ndarray | None
    ) -> "_Entry":
        buckets = _bucket_count(hashes)
        in_order = _consecutive_groups(hashes)
        by_class = _consecutive_groups(_in_class_order(hashes, train.labels()))
        groups = chain(
            _groups_by_bucket(hashes, buckets, _MAX_RECORDED_PER_BUCKET),
            in_order[:_GROUPS_AT_EACH_END].tolist(),
            in_order[-_GROUPS_AT_EACH_END:].tolist(),
            in_order[:: 1 + len(in_order) // _MAX_CONSECUTIVE_GROUPS].tolist(),
            by_class[:: 1 + len(by_class) // _MAX_CONSECUTIVE_GROUPS].tolist(),
        )
        digests = b"".join(sorted(set(map(_group_digest, groups))))
        columns = list(train.feature_names) if train.feature_names else None
        disjoint = [_digest(np.unique(other)) for other in others if not np.isin(other, hashes).any()]
        entry = cls(method, columns, buckets, base64.b64encode(digests).decode(), disjoint, _location_digest(train))
        if held_cells is None:
            return entry
        return replace(entry, cell_bits=len(held_cells).bit_length() - 1, holdout=_encode_mask(held_cells))

    def _hashes(self, split: Split) -> np.ndarray:
        return hash_examples(split, self.method, self.columns)

    def _sample_to_search(self, split: Split) -> Split:
        """Limit the decoding of data that is far larger than the training set."""
        limit = 4 * _EXAMPLES_PER_BUCKET * self.buckets
        if self.method == "files" or len(split) <= limit:
            return split
        limit = max(limit, max_examples_to_decode(split))
        if len(split) <= limit:
            return split
        return split.subset(np.union1d(np.arange(limit // 2), spread_indices(len(split), limit // 2)))

    def _bucket_groups(self, hashes: np.ndarray) -> Iterator[Group]:
        return islice(_groups_by_bucket(hashes, self.buckets, _MAX_SEARCHED_PER_BUCKET), _MAX_SEARCHED_GROUPS)

    def _shared_groups(self, sample: Split) -> Iterator[Group]:
        hashes = self._hashes(sample)
        candidates = chain(
            self._bucket_groups(hashes),
            _consecutive_groups(hashes).tolist(),
            _consecutive_groups(_in_class_order(hashes, sample.labels())).tolist(),
        )
        return _recorded(self.groups, candidates)

    def _overlaps(self, sample: Split) -> bool:
        return any(self._shared_groups(sample))

    def _is_mostly_intact(self, sample: Split) -> bool:
        found = set(map(_group_digest, self._shared_groups(sample)))
        return len(found) * _DIGEST_BYTES >= _MIN_INTACT_GROUPS * len(base64.b64decode(self.groups))

    def _compare_with_training_split(self, split: Split, train: Split | None) -> np.ndarray | None:
        """Find examples that were copied or moved out of the training split, even if they are too few for a triple."""
        if train is None or not can_hash(train, self.method) or not self._overlaps(self._sample_to_search(train)):
            return None
        hashes = self._hashes(split)
        is_copy = np.isin(hashes, self._hashes(train))
        groups = self._bucket_groups(np.concatenate([self._hashes(train), hashes]))
        if not set(hashes[~is_copy].tolist()).isdisjoint(chain(*_recorded(self.groups, groups))):
            return np.zeros(len(split), bool)  # some were moved, and the record cannot identify them all
        return ~is_copy if is_copy.any() else None

    def _held_cells(self) -> np.ndarray:
        return _decode_mask(self.holdout or "")

    def is_valid(self) -> bool:
        base64.b64decode(self.groups, validate=True)
        has_types = isinstance(self.buckets, int) and isinstance(self.disjoint, list)
        if not has_types or self.method not in ("pixels", "files") or not 0 < self.buckets < 1 << 32:
            return False
        if self.signature is not None and not Signature(**self.signature).is_valid():
            return False
        return self.holdout is None or (
            0 < self.cell_bits <= _MAX_CELL_BITS and len(self._held_cells()) == 1 << self.cell_bits
        )

    def has_size_of(self, split: Split) -> bool:
        """Return True if the split has as many distinct examples as the training set, as far as the record tells."""
        return can_hash(split, self.method) and _bucket_count(self._hashes(split)) == self.buckets

    def find_held_out(self, split: Split, owner: str, read_train: ReadSplit) -> np.ndarray | None:
        if not can_hash(split, self.method):
            _check_is_not_edited_copy(self.signature, split, owner)
            return None
        sample = self._sample_to_search(split)
        if _digest(np.unique(self._hashes(sample))) in self.disjoint:
            return None
        if not self._overlaps(sample):
            _check_is_not_edited_copy(self.signature, split, owner)
            return self._compare_with_training_split(split, read_train())
        if self.holdout is None:
            return np.zeros(len(split), bool)
        if self.signature and self.signature["size"] == len(sample) and not self._is_mostly_intact(sample):
            _check_is_not_edited_copy(
                self.signature, split, owner
            )  # an edit such as rounding leaves some examples unchanged
        return self._held_cells()[_cells(self._hashes(split), self.cell_bits)]


def _run_digests(hashes: np.ndarray) -> np.ndarray:
    """Return a digest of each run of consecutive examples that is too varied to recur by chance."""
    if len(hashes) < _RUN_LENGTH:
        return hashes[:0]
    runs = np.lib.stride_tricks.sliding_window_view(hashes, _RUN_LENGTH)
    weights = np.cumprod(np.full(_RUN_LENGTH, 0x9E3779B97F4A7C15, np.uint64))  # a polynomial hash, modulo 2 ** 64
    changes = np.convolve(hashes[1:] != hashes[:-1], np.ones(_RUN_LENGTH - 1, int), "valid")
    return (runs @ weights)[changes >= _RUN_LENGTH // 2]


def _labelled_digest(hashes: np.ndarray, labels: np.ndarray) -> str:
    """Return a digest of the examples and their labels that does not depend on their order."""
    order = np.lexsort((labels, hashes))
    return _digest(hashes[order], labels[order].astype("<i8"))


@dataclass(frozen=True)
class _DiscreteEntry:
    """A training set in which independent examples are often equal, so that only the whole can be recognised."""

    method: str
    columns: Sequence[str] | None
    location: str | None
    size: int
    holdouts: dict[str, str]
    """The holdout's mask under a digest of the data in its own order, and again under one in sorted order."""
    contents: Sequence[str]
    """Digests of the sorted examples, without labels: all of them, and those that were trained on."""
    runs: str
    """Digests of runs of consecutive examples. They recognise a slice, or the data with examples added or removed."""
    buckets: int
    groups: str
    recurrence: float
    """The fraction of the distinct examples that occur more than once, smoothed so that it is never zero."""
    signature: dict

    @classmethod
    def create(
        cls, whole: Split, method: str, is_held: np.ndarray, trained: np.ndarray, signature: Signature
    ) -> "_DiscreteEntry":
        hashes = hash_examples(whole, method, whole.feature_names)
        labels = whole.labels()
        runs = []
        for sequence in (hashes, hashes[trained], _in_class_order(hashes, labels)):
            digests = _run_digests(sequence)
            runs.append(digests[:: 1 + len(digests) // _MAX_RUNS])
        buckets = _bucket_count(hashes)
        counts = np.unique(hashes, return_counts=True)[1]
        groups = sorted(map(_group_digest, _groups_by_bucket(hashes, buckets, _MAX_RECORDED_PER_BUCKET)))
        return cls(
            method=method,
            columns=list(whole.feature_names) if whole.feature_names else None,
            location=_location_digest(whole),
            size=len(whole),
            holdouts={
                _digest(hashes): _encode_mask(is_held),
                _labelled_digest(hashes, labels): _encode_mask(is_held[np.lexsort((labels, hashes))]),
            },
            contents=[_digest(np.sort(hashes)), _digest(np.sort(hashes[trained]))],
            runs=base64.b64encode(np.unique(np.concatenate(runs)).astype("<u8").tobytes()).decode(),
            buckets=buckets,
            groups=base64.b64encode(b"".join(groups)).decode(),
            recurrence=(1 + int((counts > 1).sum())) / (1 + len(counts)),
            signature=asdict(signature),
        )

    def _runs(self) -> np.ndarray:
        return np.frombuffer(base64.b64decode(self.runs, validate=True), "<u8")

    def is_valid(self) -> bool:
        self._runs()
        base64.b64decode(self.groups, validate=True)
        if not isinstance(self.holdouts, dict) or not isinstance(self.contents, list):
            return False
        if not all(0 < self.size <= len(_decode_mask(mask)) for mask in self.holdouts.values()):
            return False
        are_in_range = isinstance(self.buckets, int) and 0 < self.buckets < 1 << 32 and 0 <= self.recurrence <= 1
        return are_in_range and self.method in ("pixels", "files") and Signature(**self.signature).is_valid()

    def has_size_of(self, split: Split) -> bool:
        return True  # a holdout is found only in unchanged data

    def _shares_more_than_chance(self, hashes: np.ndarray) -> bool:
        """Return True if far more of the distinct training examples occur than would in independent data."""
        recorded = len(base64.b64decode(self.groups)) // _DIGEST_BYTES
        relative_size = len(np.unique(hashes)) / (_EXAMPLES_PER_BUCKET * self.buckets)
        limit = _MIN_SHARED_EXAMPLES + _MARGIN_OVER_CHANCE * self.recurrence * relative_size
        if limit >= min(1, relative_size) or self.buckets < _GROUP_SIZE:
            return False
        candidates = islice(_groups_by_bucket(hashes, self.buckets, _MAX_SEARCHED_PER_BUCKET), _MAX_SEARCHED_GROUPS)
        return len(list(_recorded(self.groups, candidates))) > recorded * limit**_GROUP_SIZE

    def overlaps(self, hashes: np.ndarray, labels: np.ndarray) -> bool:
        """Return True if the examples are, or include part of, the recorded data."""
        runs = np.concatenate([_run_digests(hashes), _run_digests(_in_class_order(hashes, labels))])
        if _digest(np.sort(hashes)) in self.contents or np.isin(self._runs(), runs).any():
            return True
        return self._shares_more_than_chance(hashes)

    def find_held_out(self, split: Split, owner: str, read_train: ReadSplit) -> np.ndarray | None:
        if can_hash(split, self.method):
            limit = len(split) if self.method == "files" else max(4 * self.size, max_examples_to_decode(split))
            sample = split if len(split) <= limit else split.subset(np.arange(limit))
            hashes = hash_examples(sample, self.method, self.columns)
            labels = sample.labels()
            if _digest(hashes) in self.holdouts:
                return _decode_mask(self.holdouts[_digest(hashes)])[: len(split)]
            sorted_mask = self.holdouts.get(_labelled_digest(hashes, labels))
            if sorted_mask is not None:
                mask = np.empty(len(split), bool)
                mask[np.lexsort((labels, hashes))] = _decode_mask(sorted_mask)[: len(split)]
                return mask
            if self.overlaps(hashes, labels):
                raise _UnknownHoldoutError(
                    f"{owner} was trained on examples in {split.origin}, but the data has changed, and its values are "
                    "too discrete to identify the holdout by; pass the data as it was in training, or only new "
                    "examples. To score training examples, give --split train"
                )
        _check_is_not_edited_copy(self.signature, split, owner)
        return None


def _source_digest(source: str | None) -> str | None:
    """Hash a path, so that a shared file does not show it."""
    return None if source is None else hashlib.sha256(source.encode(errors="replace")).hexdigest()[:16]


def _location_digest(split: Split) -> str | None:
    return None if split.source is None else _source_digest(f"{split.source}:{split.role}")


def describe_source(data_dir: str | None, dataset: str | None) -> str:
    """Return the value of `Split.source` for data that settings name."""
    return f"{dataset or ''}:{Path(data_dir).expanduser().resolve() if data_dir else ''}"


def _hold_out_by_position(count: int, fraction: float) -> np.ndarray:
    """Return the mask of the examples that earlier releases held out."""
    size = min(max(1, round(fraction * count)), count - _MIN_TRAINING_EXAMPLES)
    mask = np.zeros(count, bool)
    mask[np.random.default_rng(0).permutation(count)[: max(size, 0)]] = True
    return mask


@dataclass(frozen=True)
class _LegacyEntry:
    """A training set of a run that held out examples by position."""

    source: str | None
    fingerprint: str | None
    """The fingerprints of the training and validation splits, joined by a hyphen. Format version 1 has none."""
    fraction: float
    method: str = "position"

    def has_size_of(self, split: Split) -> bool:
        return True  # only unchanged data is recognised

    def is_valid(self) -> bool:
        return 0 <= self.fraction <= 1 and isinstance(self.fingerprint, str | None)

    def find_held_out(self, split: Split, owner: str, read_train: ReadSplit) -> np.ndarray | None:
        mask = _hold_out_by_position(len(split), self.fraction) if self.fraction else np.zeros(len(split), bool)
        is_source = self.source is not None and self.source == _source_digest(split.source)
        is_source = is_source and split.role in ("train", WHOLE)
        if self.fingerprint is None:
            return mask if is_source else None
        train, _, validation = self.fingerprint.partition("-")
        if mask.any() and split.subset(np.flatnonzero(mask)).fingerprint() == validation:
            return mask
        if split.fingerprint() == train:
            return np.zeros(len(split), bool)
        if is_source:
            raise UsageError(
                f"{split.origin} has changed since {owner} was trained on it. An earlier release chose its holdout by "
                "position, so the held-out examples can no longer be identified; restore the data, or use other data"
            )
        return None


_AnyEntry = _Entry | _DiscreteEntry | _LegacyEntry


def _parse_entry(values: dict) -> _AnyEntry:
    if values.get("method") == "position":
        return _LegacyEntry(**values)
    return _DiscreteEntry(**values) if "runs" in values else _Entry(**values)


def _parse(record: TrainingRecord, owner: str) -> list[_AnyEntry]:
    entries: list[_AnyEntry] = []
    problem = f"the training record of {owner} is damaged, or is from a newer release"
    for stored in record or ():
        values = {key: value for key, value in stored.items() if key != _TRAINED_FURTHER}
        try:
            if values.get("method") == "packaged":
                values = read_packaged_record(str(values.get("name")))
            entry = _parse_entry(values)
            is_valid = entry.is_valid()
        except (TypeError, ValueError, zlib.error) as error:
            raise UsageError(f"{problem}: {error}") from error
        if not is_valid:
            raise UsageError(problem)
        entries.append(entry)
    return entries


def legacy_record(settings: Mapping[str, Any], fingerprint: str | None, in_python: Sequence[str] = ()) -> list[dict]:
    """Return the training record of a run that stored none, from the contents of its `args.yaml`."""
    has_validation_data = settings.get("val_data_dir") or settings.get("val_split") or "val_data" in in_python
    fraction = settings.get("holdout") or (0.0 if has_validation_data else DEFAULT_HOLDOUT)
    source = None if "train_data" in in_python else describe_source(settings.get("data_dir"), settings.get("dataset"))
    return [asdict(_LegacyEntry(_source_digest(source), fingerprint, fraction))]


def without_holdouts(record: Sequence[dict]) -> list[dict]:
    """Return the record of a model that is trained further on unknown data. It still recognises the earlier data."""
    return [{**entry, _TRAINED_FURTHER: True} for entry in record]


def training_fingerprint(record: TrainingRecord) -> str | None:
    """Return a hash that is equal for models that were trained on the same data, or None if that is unknown."""
    if not record:
        return None
    # A dataset with its own random generator has a slightly different signature in each run.
    contents = [{key: entry[key] for key in entry.keys() - {"signature"}} | {"location": None} for entry in record]
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]


def _class_quotas(counts: np.ndarray, fraction: float) -> np.ndarray:
    """Divide the holdout among the classes. A class with two or more examples appears in both splits."""
    total = min(max(1, round(fraction * counts.sum())), counts.sum() - _MIN_TRAINING_EXAMPLES)
    ideal = counts * total / counts.sum()
    quotas = np.minimum(np.maximum(ideal.astype(int), 1), counts - 1)
    by_remainder = np.argsort(quotas - ideal, kind="stable")
    can_grow = by_remainder[(quotas < counts - 1)[by_remainder]]
    quotas[can_grow[: max(0, total - quotas.sum())]] += 1
    return quotas


def _choose_cells(hashes: np.ndarray, labels: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of the held-out cells. Each class contributes the examples that have its lowest hashes."""
    hashes, first_copies = np.unique(hashes, return_index=True)
    labels = np.unique(labels[first_copies], return_inverse=True)[1]
    cell_bits = min(max(_MIN_CELL_BITS, (_CELLS_PER_EXAMPLE * len(hashes)).bit_length()), _MAX_CELL_BITS)
    cells = _cells(hashes, cell_bits)

    cutoffs = []
    for members, quota in zip(indices_by_class(labels), _class_quotas(np.bincount(labels), fraction), strict=True):
        last_held = cells[members[quota - 1]] if quota else -1
        cutoffs.append((last_held + cells[members[quota]] + 1) // 2)
    cutoff_of_class = np.array(cutoffs)

    # An empty cell is given a random class, so that the mask does not show which cells are occupied.
    generator = np.random.default_rng(int(_digest(hashes), 16))
    held = np.arange(1 << cell_bits) < cutoff_of_class[generator.choice(labels, 1 << cell_bits)]
    held[cells] = False
    held[cells[cells < cutoff_of_class[labels]]] = True
    return held


def _fixed_subset(size: int, count: int | None) -> np.ndarray:
    """Return the same indices for every seed. A smaller subset is contained in a larger one."""
    if count is None:
        return np.arange(size)
    if count > size:
        raise UsageError(f"--train-subset is {count:,}, but there are only {size:,} training examples")
    return np.sort(np.random.default_rng(1).permutation(size)[:count])


def _as_holdout(split: Split, mask: np.ndarray) -> Split:
    if split.role != "holdout":
        split = replace(split, role="holdout", dataset=f"{split.dataset}, held out from training")
    return split if mask.all() else split.subset(np.flatnonzero(mask))


def _check_can_divide(train_size: int, held_out_size: int, split: Split) -> None:
    if train_size < _MIN_TRAINING_EXAMPLES or not held_out_size:
        raise UsageError(
            f"{split.origin} has too few distinct examples per class to train on some and hold others out "
            f"({len(split)} in all); add examples, or give validation data"
        )


def divide_by_position(
    train: Split, validation: Split | None, fraction: float, subset_size: int | None
) -> tuple[Split, Split]:
    """Return the training and validation splits as earlier releases chose them."""
    if validation is None:
        mask = _hold_out_by_position(len(train), fraction)
        _check_can_divide(int((~mask).sum()), int(mask.sum()), train)
        validation = replace(_as_holdout(train, mask), divided_from=train)
        train = train.subset(np.flatnonzero(~mask))
    else:
        fraction = 0.0
    if subset_size:
        train = train.subset(_fixed_subset(len(train), subset_size))
    entry = _LegacyEntry(_source_digest(train.source), f"{train.fingerprint()}-{validation.fingerprint()}", fraction)
    return replace(train, record=[asdict(entry)]), validation


def _hash_if_possible(split: Split | None, method: str, columns: Sequence[str] | None) -> np.ndarray | None:
    indexed = None if split is None else split.indexed()
    return hash_examples(indexed, method, columns) if indexed is not None and can_hash(indexed, method) else None


def _without_training_examples(validation: Split, is_copy: np.ndarray) -> Split:
    """Leave the training examples out of a validation split. If it has no others, it is labelled as training data."""
    if is_copy.all():
        return replace(validation, role="train", dataset=f"{validation.dataset}, training examples")
    return _as_holdout(validation, ~is_copy) if is_copy.any() else validation


def _has_edited_copies(other: Split | None, train: Split, signature: Signature, method: str) -> bool:
    """Return True if a validation or test split has copies of training examples that their hashes do not reveal."""
    other = None if other is None else other.indexed()
    if other is None:
        return False
    hashes = _hash_if_possible(other, method, train.feature_names)
    is_exact = np.zeros(len(other), bool)
    if hashes is not None:
        is_exact = np.isin(hashes, hash_examples(train, method, train.feature_names))
    copies = signature.find_copies(other)
    if len(copies) and is_exact[copies].mean() < _MIN_EXACT_COPIES:
        return True

    # Subsets of two versions of one dataset, such as with and without augmentation, must not share a position.
    are_subsets = other.chosen is not None or train.chosen is not None
    if not are_subsets or len(other.items) != len(train.items):
        return False
    if not np.isin(other.positions()[~is_exact], train.positions()).any():
        return False
    underlying = Signature.create(replace(train, chosen=None, relabel=None))
    return len(underlying.find_copies(replace(other, chosen=None, relabel=None))) > 0


def _sample_holdout(hashes: np.ndarray, labels: np.ndarray, fraction: float) -> np.ndarray:
    """Return the mask of a stratified random sample. Shuffling the data does not change what the sample contains."""
    order = np.lexsort((labels, hashes))[np.random.default_rng(0).permutation(len(hashes))]
    classes = indices_by_class(labels[order])
    mask = np.zeros(len(hashes), bool)
    for members, quota in zip(classes, _class_quotas(np.array(list(map(len, classes))), fraction), strict=True):
        mask[order[members[:quota]]] = True
    return mask


def _divide_discrete(
    whole: Split, validation: Split | None, fraction: float, subset_size: int | None, method: str, signature: Signature
) -> tuple[Split, Split]:
    """Divide data whose equal examples are independent, so that they may be on both sides and none is dropped."""
    hashes = hash_examples(whole, method, whole.feature_names)
    validation_hashes = _hash_if_possible(validation, method, whole.feature_names)
    is_held = np.zeros(len(whole), bool)
    if validation is None:
        is_held = _sample_holdout(hashes, whole.labels(), fraction)
        _check_can_divide(int((~is_held).sum()), int(is_held.sum()), whole)
        validation = replace(_as_holdout(whole, is_held), divided_from=whole)
    trained = np.flatnonzero(~is_held)
    trained = trained[_fixed_subset(len(trained), subset_size or None)]
    entry = _DiscreteEntry.create(whole, method, is_held, trained, signature)

    if validation_hashes is not None:
        if _digest(np.sort(validation_hashes)) in entry.contents:
            validation = _without_training_examples(validation, np.ones(len(validation_hashes), bool))
        elif entry.overlaps(validation_hashes, (validation.indexed() or validation).labels()):
            raise UsageError(
                "the validation data repeats part of the training data, whose values are too discrete to identify "
                "the copies by; validate on other examples, or hold some out with --holdout"
            )
    train = whole if len(trained) == len(whole) else whole.subset(trained)
    return replace(train, record=[asdict(entry)], digest=_digest(hashes)), validation


def divide_by_content(
    train: Split, validation: Split | None, fraction: float, subset_size: int | None, test: Split | None = None
) -> tuple[Split, Split]:
    """Return disjoint training and validation splits. The training split carries its entries for the record.

    Without `validation`, a stratified `fraction` of the training examples is held out, the same for every seed.
    """
    whole = train
    method = choose_hash_method(train)
    hashes = hash_examples(train, method, train.feature_names)
    digest = _digest(hashes)

    signature = Signature.create(train)
    if _has_edited_copies(validation, train, signature, method):
        raise UsageError(
            "the validation data has edited copies of training examples, such as the same ones without augmentation; "
            "validate on other examples, or hold some out with --holdout"
        )
    if is_discrete(train, hashes):
        return _divide_discrete(train, validation, fraction, subset_size, method, signature)
    if _has_edited_copies(test, train, signature, method):
        test = None  # it must not be recorded as disjoint, so that evaluation refuses it

    validation_hashes = _hash_if_possible(validation, method, train.feature_names)
    test_hashes = _hash_if_possible(test, method, train.feature_names)
    others = [each for each in (validation_hashes, test_hashes) if each is not None]

    # Copies are removed from the training side, so that a published test set is still evaluated whole.
    is_copy = np.isin(hashes, np.concatenate([hashes[:0], *others]))
    if 2 * is_copy.sum() > len(train):
        if validation is not None and validation_hashes is not None:
            validation = _without_training_examples(validation, np.isin(validation_hashes, hashes))
    elif is_copy.any():
        warnings.warn(
            f"{is_copy.sum():,} training example(s) also occur in the validation or test data, and are not trained on",
            stacklevel=1,
        )
        train = train.subset(np.flatnonzero(~is_copy))
        hashes = hashes[~is_copy]

    held_cells = None
    if validation is None:
        held_cells = _choose_cells(hashes, train.labels(), fraction)
        mask = held_cells[_cells(hashes, len(held_cells).bit_length() - 1)]
        _check_can_divide(int((~mask).sum()), int(mask.sum()), train)
        validation = replace(_as_holdout(train, mask), divided_from=whole)
        train = train.subset(np.flatnonzero(~mask))
        hashes = hashes[~mask]

    # A small subset would be lost among the other examples, so the pool that it came from is recorded too.
    entries = [replace(_Entry.create(train, method, hashes, others, held_cells), signature=asdict(signature))]
    if subset_size and subset_size != len(train):
        indices = _fixed_subset(len(train), subset_size)
        train = train.subset(indices)
        entries.append(_Entry.create(train, method, hashes[indices], others, held_cells))
    return replace(train, record=[asdict(entry) for entry in entries], digest=digest), validation


def _find_held_out(
    split: Split, record: TrainingRecord, owner: str, read_train: ReadSplit = lambda: None
) -> np.ndarray | None:
    """Return a mask of the examples that the model was not trained on, or None if the data is new to the model."""
    entries = _parse(record, owner)
    indexed = split.indexed() if entries else None
    if indexed is None:
        return None
    masks = [entry.find_held_out(indexed, owner, read_train) for entry in entries]
    for mask, stored in zip(masks, record or (), strict=True):
        if mask is not None and stored.get(_TRAINED_FURTHER):
            raise _UnknownHoldoutError(
                f"{owner} was trained on examples in {split.origin}, and then by a task outside train(), on data that "
                "may have included their holdout; use other data for evaluation and validation, or give --split train "
                "to score the training examples"
            )
    found = [mask for mask in masks if mask is not None]
    return np.logical_and.reduce(found) if found else None


def select_held_out(split: Split, record: TrainingRecord, owner: str, read_train: ReadSplit = lambda: None) -> Split:
    """Return the examples that the model was not trained on. Data that is new to the model is returned whole."""
    mask = _find_held_out(split, record, owner, read_train)
    location = _location_digest(split)
    if mask is None and location and any(entry.get("location") == location for entry in record or ()):
        raise UsageError(
            f"{owner} was trained on {split.origin}, but the examples there have all been edited or replaced, so its "
            "holdout cannot be identified; restore them, or move the data to another path if it is all new"
        )
    if mask is None:
        return split
    advice = (
        "The training record lists no example, so new examples that are mixed with training data may be left out too; "
        "to score them, put them in a folder or an array of their own"
    )
    if not mask.any():
        raise UsageError(
            f"{owner} was trained on examples in {split.origin}, and none of the {len(mask):,} there is known to be "
            f"held out. {advice}. To score training examples, give --split train"
        )
    left_out = (split.indexed() or split).subset(np.flatnonzero(~mask))
    if len(left_out) and not any(entry.has_size_of(left_out) for entry in _parse(record, owner)):
        warnings.warn(
            f"{len(left_out):,} of the {len(mask):,} examples in {split.origin} are left out, because {owner} may have "
            f"been trained on them. {advice}",
            stacklevel=1,
        )
    return _as_holdout(split, mask)


def select_trained_on(split: Split, record: TrainingRecord, owner: str) -> Split:
    """Return the split without the model's holdout, labelled as training data."""
    try:
        mask = _find_held_out(split, record, owner)
    except _UnknownHoldoutError:
        mask = None
    if mask is not None and mask.any() and not mask.all():
        split = split.subset(np.flatnonzero(~mask))
    return replace(split, role="train")


def _exclude_seen_examples(train: Split, held_out: Split, record: Sequence[dict], owner: str) -> Split:
    if held_out.role == "train":
        return held_out
    whole = held_out.divided_from
    if whole is None:
        mask = _find_held_out(held_out, record, owner, lambda: train)
    else:  # the holdout alone may be too small to be recognised
        mask = _find_held_out(whole, record, owner)
        mask = None if mask is None else np.isin(held_out.positions(), whole.positions()[mask])
    if mask is None or mask.all():
        return held_out
    problem = f"{owner} may have been trained on {(~mask).sum():,} of the {len(mask):,} validation examples"
    if mask.mean() < 1 / 2 and any(entry.get("method") == "position" for entry in record):
        raise UsageError(f"{problem}; give --holdout-by position to keep its holdout, or new data with --val-data-dir")
    if not mask.any():
        raise UsageError(f"{problem}; validate on the data that it held out, or give new data with --val-data-dir")
    warnings.warn(f"{problem}, which are left out", stacklevel=1)
    return _as_holdout(held_out, mask)


def inherited_record(record: TrainingRecord, train: Split) -> list[dict]:
    """Return the entries of `record` that training on `train` does not add again."""
    own = {training_fingerprint([entry]) for entry in train.record}
    return [entry for entry in record or () if training_fingerprint([entry]) not in own]


def record_training(train: Split, held_out: Split, record: TrainingRecord, owner: str) -> tuple[Split, list[dict]]:
    """Return the validation split and the training record for a run that starts from a model with `record`.

    The splits come from `training_splits`. Examples that the starting model was trained on leave the validation split.
    """
    inherited = inherited_record(record, train)
    return _exclude_seen_examples(train, held_out, inherited, owner), [*inherited, *train.record]
