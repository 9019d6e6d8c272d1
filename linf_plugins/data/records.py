"""The record of what a model was trained on, which recognises that data later and identifies its holdout.

A model's training record is a list of JSON objects, one for each training set. Users share it with the weights, so it
must not reveal whether a given example was trained on. An entry therefore lists no example. Its main parts are:

- `groups` recognises the dataset. It holds digests of triples of training examples, so a digest can be checked only by
  someone who has all three. One matching triple shows that some data overlaps the training set.
- `holdout` selects examples from data that was recognised. The range of the example hashes is divided into cells, and
  this bitmap marks the cells in which no example was trained on. Empty cells are marked as often as occupied ones.
- `signature` recognises an edited copy of the dataset. It is refused, because its hashes cannot identify the holdout.

In discrete data, equal examples need not be copies. Its entry recognises the dataset as a whole, and marks the holdout
by position.

No shared file could recognise a few scattered examples without revealing them. So the hashes of the examples are kept
in the user's cache folder, where they recognise any part of the training set on the machine that trained the model.
So are the sketches of a sample, which recognise edited copies in any order.

Runs of earlier releases held out examples by position. Their entry has the fingerprint of their data instead.
"""

import base64
import hashlib
import json
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain, combinations, islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from ..models.pretrained import read_packaged_record
from ..utils.errors import UsageError
from ..utils.files import cache_folder, write_bytes
from .hashing import Signature, can_hash, hash_examples, max_examples_to_decode
from .sketches import MAX_RECORDED, MAX_SEARCHED, create_sketches, has_near_copies
from .split import WHOLE, Split, spread_indices

TrainingRecord = Sequence[dict] | None
DEFAULT_HOLDOUT = 0.1

MIN_TRAINING_EXAMPLES = 2
_GROUP_SIZE = 3
_DIGEST_BYTES = 6
_EXAMPLES_PER_BUCKET = 8
_MAX_BUCKETS = 48
_MAX_RECORDED_PER_BUCKET = 20
_MAX_SEARCHED_PER_BUCKET = 64
_MAX_SEARCHED_GROUPS = 100_000
_MAX_CONSECUTIVE_GROUPS = 512
_GROUPS_AT_EACH_END = 32
MAX_CELL_BITS = 22
_MIN_INTACT_GROUPS = 0.6
_RUN_LENGTH = 32
_MAX_RUNS = 256
_MIN_SHARED_EXAMPLES = 0.3
_MARGIN_OVER_CHANCE = 3
_MIN_EXCESS_OF_RARE_EXAMPLES = 2
_MAX_P_VALUE = 1e-4
TRAINED_FURTHER = "trained_further"
"""The key that marks an entry if the model was later trained on unknown data, which may have included the holdout."""

Group = Sequence[int]
ReadSplit = Callable[[], Split | None]
"""A function that returns the training split that accompanies some data, if there is one."""


class UnknownHoldoutError(UsageError):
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


def cell_indices(hashes: np.ndarray, cell_bits: int) -> np.ndarray:
    return (hashes >> np.uint64(64 - cell_bits)).astype(np.int64)


def array_digest(*arrays: np.ndarray) -> str:
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:32]


def _encode_mask(mask: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.packbits(mask).tobytes())).decode()


def _decode_mask(text: str) -> np.ndarray:
    bitmap = zlib.decompressobj().decompress(base64.b64decode(text), 1 << MAX_CELL_BITS)
    return np.unpackbits(np.frombuffer(bitmap, np.uint8)).astype(bool)


def _cache_path(key: str) -> Path:
    return cache_folder("examples") / hashlib.sha256(key.encode()).hexdigest()[:32]


def _read_cached_hashes(key: str) -> np.ndarray:
    with suppress(OSError, ValueError):
        return np.frombuffer(_cache_path(key).read_bytes(), "<u8")
    return np.empty(0, "<u8")


def _write_cached_hashes(key: str, hashes: np.ndarray) -> None:
    with suppress(OSError):
        _cache_path(key).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        write_bytes(_cache_path(key), hashes.astype("<u8").tobytes())


def _edited_copy_error(split: Split, owner: str) -> UnknownHoldoutError:
    return UnknownHoldoutError(
        f"{split.origin} is a copy of the data that {owner} was trained on, but its examples were edited or "
        "replaced, as by rounding, rescaling, resizing or another augmentation, so the holdout cannot be identified; "
        "pass the data as it was in training, or new data. To score training examples, give --split train"
    )


def _check_is_not_edited_copy(signature: dict | None, split: Split, owner: str) -> None:
    if signature and len(Signature(**signature).find_copies(split)):
        raise _edited_copy_error(split, owner)


@dataclass(frozen=True)
class ContentEntry:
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
    ) -> "ContentEntry":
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
        disjoint = [array_digest(np.unique(other)) for other in others if not np.isin(other, hashes).any()]
        entry = cls(method, columns, buckets, base64.b64encode(digests).decode(), disjoint, location_digest(train))
        entry._remember_examples(train, hashes)
        if held_cells is None:
            return entry
        return replace(entry, cell_bits=len(held_cells).bit_length() - 1, holdout=_encode_mask(held_cells))

    @property
    def _cache_key(self) -> str:
        return f"{self.method} {self.groups}"

    def _remember_examples(self, train: Split, hashes: np.ndarray) -> None:
        """Store hashes and sketches in the cache folder. Similar training sets may share a file, so no hash is lost."""
        known = _read_cached_hashes(self._cache_key)
        if self.groups and not np.isin(hashes, known).all():
            _write_cached_hashes(self._cache_key, np.union1d(known, hashes))
            sketches = create_sketches(train, MAX_RECORDED, self.columns)
            _write_cached_hashes(f"sketches {self._cache_key}", sketches)

    def _check_has_no_near_copies(self, sample: Split, known: np.ndarray, owner: str) -> None:
        """Raise if the examples whose hashes are not `known` include edited copies of training examples."""
        recorded = _read_cached_hashes(f"sketches {self._cache_key}")
        if not len(recorded):
            return
        if can_hash(sample, self.method):
            sample = sample.subset(np.flatnonzero(~np.isin(self._hashes(sample), known)))
        sketches = create_sketches(sample, MAX_SEARCHED, self.columns)
        if has_near_copies(sketches, recorded, _EXAMPLES_PER_BUCKET * self.buckets):
            raise _edited_copy_error(sample, owner)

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
            0 < self.cell_bits <= MAX_CELL_BITS and len(self._held_cells()) == 1 << self.cell_bits
        )

    def has_size_of(self, split: Split) -> bool:
        """Return True if the split has as many distinct examples as the training set, as far as the record tells."""
        return can_hash(split, self.method) and _bucket_count(self._hashes(split)) == self.buckets

    def find_held_out(self, split: Split, owner: str, read_train: ReadSplit) -> np.ndarray | None:
        known = _read_cached_hashes(self._cache_key)
        if not can_hash(split, self.method):
            _check_is_not_edited_copy(self.signature, split, owner)
            self._check_has_no_near_copies(split, known, owner)
            return None
        sample = self._sample_to_search(split)
        if array_digest(np.unique(self._hashes(sample))) in self.disjoint:
            return None
        self._check_has_no_near_copies(sample, known, owner)
        if not self._overlaps(sample):
            _check_is_not_edited_copy(self.signature, split, owner)
            if np.isin(self._hashes(sample), known).any():
                return ~np.isin(self._hashes(split), known)
            return self._compare_with_training_split(split, read_train())
        if self.holdout is None:
            return np.zeros(len(split), bool)
        if self.signature and self.signature["size"] == len(sample) and not self._is_mostly_intact(sample):
            # An edit such as rounding leaves some examples unchanged.
            _check_is_not_edited_copy(self.signature, split, owner)
        return self._held_cells()[cell_indices(self._hashes(split), self.cell_bits)]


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
    return array_digest(hashes[order], labels[order].astype("<i8"))


def _repeats_rare_examples(hashes: np.ndarray, trained: np.ndarray) -> bool:
    """Return True if far more of the examples that were trained on only once recur than would in independent data.

    By the Good–Turing estimate, a new example equals one of those with probability 2 · pairs / len(trained), where
    `pairs` counts the examples that were trained on twice. Both counts are random, so a binomial test compares them.
    """
    distinct, counts = np.unique(trained, return_counts=True)
    matches = int(np.isin(distinct[counts == 1], hashes).sum())
    pairs = int((counts == 2).sum())
    if matches * len(trained) <= _MIN_EXCESS_OF_RARE_EXAMPLES * 2 * pairs * len(hashes):
        return False
    chance = len(hashes) / (len(hashes) + len(trained) / 2)
    return bool(special.bdtrc(matches - 1, matches + pairs, chance) < _MAX_P_VALUE)


@dataclass(frozen=True)
class DiscreteEntry:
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
    ) -> "DiscreteEntry":
        hashes = hash_examples(whole, method, whole.feature_names)
        labels = whole.labels()
        runs = []
        for sequence in (hashes, hashes[trained], _in_class_order(hashes, labels)):
            digests = _run_digests(sequence)
            runs.append(digests[:: 1 + len(digests) // _MAX_RUNS])
        buckets = _bucket_count(hashes)
        counts = np.unique(hashes, return_counts=True)[1]
        groups = sorted(map(_group_digest, _groups_by_bucket(hashes, buckets, _MAX_RECORDED_PER_BUCKET)))
        trained_digest = array_digest(np.sort(hashes[trained]))
        _write_cached_hashes(trained_digest, hashes[trained])
        return cls(
            method=method,
            columns=list(whole.feature_names) if whole.feature_names else None,
            location=location_digest(whole),
            size=len(whole),
            holdouts={
                array_digest(hashes): _encode_mask(is_held),
                _labelled_digest(hashes, labels): _encode_mask(is_held[np.lexsort((labels, hashes))]),
            },
            contents=[array_digest(np.sort(hashes)), trained_digest],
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
        if [type(digest) for digest in self.contents] != [str, str]:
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
        if array_digest(np.sort(hashes)) in self.contents or np.isin(self._runs(), runs).any():
            return True
        trained = _read_cached_hashes(self.contents[-1])
        return self._shares_more_than_chance(hashes) or _repeats_rare_examples(hashes, trained)

    def find_held_out(self, split: Split, owner: str, read_train: ReadSplit) -> np.ndarray | None:
        if can_hash(split, self.method):
            limit = len(split) if self.method == "files" else max(4 * self.size, max_examples_to_decode(split))
            sample = split if len(split) <= limit else split.subset(np.arange(limit))
            hashes = hash_examples(sample, self.method, self.columns)
            labels = sample.labels()
            if array_digest(hashes) in self.holdouts:
                return _decode_mask(self.holdouts[array_digest(hashes)])[: len(split)]
            sorted_mask = self.holdouts.get(_labelled_digest(hashes, labels))
            if sorted_mask is not None:
                mask = np.empty(len(split), bool)
                mask[np.lexsort((labels, hashes))] = _decode_mask(sorted_mask)[: len(split)]
                return mask
            if self.overlaps(hashes, labels):
                raise UnknownHoldoutError(
                    f"{owner} was trained on examples in {split.origin}, but the data has changed, and its values are "
                    "too discrete to identify the holdout by; pass the data as it was in training, or only new "
                    "examples. To score training examples, give --split train"
                )
        _check_is_not_edited_copy(self.signature, split, owner)
        return None


def source_digest(source: str | None) -> str | None:
    """Hash a path, so that a shared file does not show it."""
    return None if source is None else hashlib.sha256(source.encode(errors="replace")).hexdigest()[:16]


def location_digest(split: Split) -> str | None:
    return None if split.source is None else source_digest(f"{split.source}:{split.role}")


def describe_source(data_dir: str | None, dataset: str | None) -> str:
    """Return the value of `Split.source` for data that settings name."""
    return f"{dataset or ''}:{Path(data_dir).expanduser().resolve() if data_dir else ''}"


def hold_out_by_position(count: int, fraction: float) -> np.ndarray:
    """Return the mask of the examples that earlier releases held out."""
    size = min(max(1, round(fraction * count)), count - MIN_TRAINING_EXAMPLES)
    mask = np.zeros(count, bool)
    mask[np.random.default_rng(0).permutation(count)[: max(size, 0)]] = True
    return mask


@dataclass(frozen=True)
class LegacyEntry:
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
        mask = hold_out_by_position(len(split), self.fraction) if self.fraction else np.zeros(len(split), bool)
        is_source = self.source is not None and self.source == source_digest(split.source)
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


_AnyEntry = ContentEntry | DiscreteEntry | LegacyEntry


def _parse_entry(values: dict) -> _AnyEntry:
    if values.get("method") == "position":
        return LegacyEntry(**values)
    return DiscreteEntry(**values) if "runs" in values else ContentEntry(**values)


def parse_record(record: TrainingRecord, owner: str) -> list[_AnyEntry]:
    entries: list[_AnyEntry] = []
    problem = f"the training record of {owner} is damaged, or is from a newer release"
    for stored in record or ():
        values = {key: value for key, value in stored.items() if key != TRAINED_FURTHER}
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
    return [asdict(LegacyEntry(source_digest(source), fingerprint, fraction))]


def without_holdouts(record: Sequence[dict]) -> list[dict]:
    """Return the record of a model that is trained further on unknown data. It still recognises the earlier data."""
    return [{**entry, TRAINED_FURTHER: True} for entry in record]


def training_fingerprint(record: TrainingRecord) -> str | None:
    """Return a hash that is equal for models that were trained on the same data, or None if that is unknown."""
    if not record:
        return None
    # A dataset with its own random generator has a slightly different signature in each run.
    contents = [{key: entry[key] for key in entry.keys() - {"signature"}} | {"location": None} for entry in record]
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()[:16]
