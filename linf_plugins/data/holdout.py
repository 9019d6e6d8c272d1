"""Divide data into training and held-out examples, and keep a model's training examples out of its evaluation."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from ..utils.errors import UsageError
from .hashing import Signature, can_hash, choose_hash_method, hash_examples, is_discrete
from .records import (
    MAX_CELL_BITS,
    MIN_TRAINING_EXAMPLES,
    TRAINED_FURTHER,
    ContentEntry,
    DiscreteEntry,
    LegacyEntry,
    ReadSplit,
    TrainingRecord,
    UnknownHoldoutError,
    array_digest,
    cell_indices,
    hold_out_by_position,
    location_digest,
    parse_record,
    source_digest,
    training_fingerprint,
)
from .sketches import MAX_RECORDED, MAX_SEARCHED, create_sketches, has_near_copies
from .split import Split, indices_by_class

_CELLS_PER_EXAMPLE = 16
_MIN_CELL_BITS = 15
_MIN_EXACT_COPIES = 0.9


def _class_quotas(counts: np.ndarray, fraction: float) -> np.ndarray:
    """Divide the holdout among the classes. A class with two or more examples appears in both splits."""
    total = min(max(1, round(fraction * counts.sum())), counts.sum() - MIN_TRAINING_EXAMPLES)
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
    cell_bits = min(max(_MIN_CELL_BITS, (_CELLS_PER_EXAMPLE * len(hashes)).bit_length()), MAX_CELL_BITS)
    cells = cell_indices(hashes, cell_bits)

    cutoffs = []
    for members, quota in zip(indices_by_class(labels), _class_quotas(np.bincount(labels), fraction), strict=True):
        last_held = cells[members[quota - 1]] if quota else -1
        cutoffs.append((last_held + cells[members[quota]] + 1) // 2)
    cutoff_of_class = np.array(cutoffs)

    # An empty cell is given a random class, so that the mask does not show which cells are occupied.
    generator = np.random.default_rng(int(array_digest(hashes), 16))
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
    if train_size < MIN_TRAINING_EXAMPLES or not held_out_size:
        raise UsageError(
            f"{split.origin} has too few distinct examples per class to train on some and hold others out "
            f"({len(split)} in all); add examples, or give validation data"
        )


def divide_by_position(
    train: Split, validation: Split | None, fraction: float, subset_size: int | None
) -> tuple[Split, Split]:
    """Return the training and validation splits as earlier releases chose them."""
    if validation is None:
        mask = hold_out_by_position(len(train), fraction)
        _check_can_divide(int((~mask).sum()), int(mask.sum()), train)
        validation = replace(_as_holdout(train, mask), divided_from=train)
        train = train.subset(np.flatnonzero(~mask))
    else:
        fraction = 0.0
    if subset_size:
        train = train.subset(_fixed_subset(len(train), subset_size))
    entry = LegacyEntry(source_digest(train.source), f"{train.fingerprint()}-{validation.fingerprint()}", fraction)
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

    sketches = create_sketches(other.subset(np.flatnonzero(~is_exact)), MAX_SEARCHED, train.feature_names)
    if has_near_copies(sketches, create_sketches(train, MAX_RECORDED, train.feature_names), len(train)):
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
    entry = DiscreteEntry.create(whole, method, is_held, trained, signature)

    if validation_hashes is not None:
        if array_digest(np.sort(validation_hashes)) in entry.contents:
            validation = _without_training_examples(validation, np.ones(len(validation_hashes), bool))
        elif entry.overlaps(validation_hashes, (validation.indexed() or validation).labels()):
            raise UsageError(
                "the validation data repeats part of the training data, whose values are too discrete to identify "
                "the copies by; validate on other examples, or hold some out with --holdout"
            )
    train = whole if len(trained) == len(whole) else whole.subset(trained)
    return replace(train, record=[asdict(entry)], digest=array_digest(hashes)), validation


def divide_by_content(
    train: Split, validation: Split | None, fraction: float, subset_size: int | None, test: Split | None = None
) -> tuple[Split, Split]:
    """Return disjoint training and validation splits. The training split carries its entries for the record.

    Without `validation`, a stratified `fraction` of the training examples is held out, the same for every seed.
    """
    whole = train
    method = choose_hash_method(train)
    hashes = hash_examples(train, method, train.feature_names)
    digest = array_digest(hashes)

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
        mask = held_cells[cell_indices(hashes, len(held_cells).bit_length() - 1)]
        _check_can_divide(int((~mask).sum()), int(mask.sum()), train)
        validation = replace(_as_holdout(train, mask), divided_from=whole)
        train = train.subset(np.flatnonzero(~mask))
        hashes = hashes[~mask]

    # A small subset would be lost among the other examples, so the pool that it came from is recorded too.
    entries = [replace(ContentEntry.create(train, method, hashes, others, held_cells), signature=asdict(signature))]
    if subset_size and subset_size != len(train):
        indices = _fixed_subset(len(train), subset_size)
        train = train.subset(indices)
        entries.append(ContentEntry.create(train, method, hashes[indices], others, held_cells))
    return replace(train, record=[asdict(entry) for entry in entries], digest=digest), validation


def with_whole_record(train: Split) -> Split:
    """Return the split with the record of a model that was trained on all of it."""
    method = choose_hash_method(train)
    hashes = hash_examples(train, method, train.feature_names)
    signature = Signature.create(train)
    entry: ContentEntry | DiscreteEntry
    if is_discrete(train, hashes):
        entry = DiscreteEntry.create(train, method, np.zeros(len(train), bool), np.arange(len(train)), signature)
    else:
        entry = replace(ContentEntry.create(train, method, hashes, [], None), signature=asdict(signature))
    return replace(train, record=[asdict(entry)])


def _find_held_out(
    split: Split, record: TrainingRecord, owner: str, read_train: ReadSplit = lambda: None
) -> np.ndarray | None:
    """Return a mask of the examples that the model was not trained on, or None if the data is new to the model."""
    entries = parse_record(record, owner)
    indexed = split.indexed() if entries else None
    if indexed is None:
        return None
    masks = [entry.find_held_out(indexed, owner, read_train) for entry in entries]
    for mask, stored in zip(masks, record or (), strict=True):
        if mask is not None and stored.get(TRAINED_FURTHER):
            raise UnknownHoldoutError(
                f"{owner} was trained on examples in {split.origin}, and its weights then changed outside train(), "
                "perhaps by training on the holdout; use other data for evaluation and validation, such as "
                "load_dataset(train=False) if you did not train on that, or give --split train"
            )
    found = [mask for mask in masks if mask is not None]
    return np.logical_and.reduce(found) if found else None


def select_held_out(split: Split, record: TrainingRecord, owner: str, read_train: ReadSplit = lambda: None) -> Split:
    """Return the examples that the model was not trained on. Data that is new to the model is returned whole."""
    mask = _find_held_out(split, record, owner, read_train)
    location = location_digest(split)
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
    if len(left_out) and not any(entry.has_size_of(left_out) for entry in parse_record(record, owner)):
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
    except UnknownHoldoutError:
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


def _inherited_record(record: TrainingRecord, train: Split) -> list[dict]:
    """Return the entries of `record` that training on `train` does not add again."""
    own = {training_fingerprint([entry]) for entry in train.record}
    return [entry for entry in record or () if training_fingerprint([entry]) not in own]


def extend_record(record: TrainingRecord, train: Split) -> TrainingRecord:
    """Return the record of a model that has also been fitted to `train`."""
    return [*_inherited_record(record, train), *train.record] or None


def record_training(train: Split, held_out: Split, record: TrainingRecord, owner: str) -> tuple[Split, list[dict]]:
    """Return the validation split and the training record for a run that starts from a model with `record`.

    The splits come from `training_splits`. Examples that the starting model was trained on leave the validation split.
    """
    inherited = _inherited_record(record, train)
    return _exclude_seen_examples(train, held_out, inherited, owner), [*inherited, *train.record]
