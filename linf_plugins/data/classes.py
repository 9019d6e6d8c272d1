"""Match the classes of a dataset to the logits of a model."""

import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.data.readers.class_map import load_class_map

from ..utils.class_names import are_indices, class_key, has_standard_order
from ..utils.errors import UsageError, as_usage_error
from ..utils.files import check_size, read_text
from .split import Split

_MAX_CLASS_MAP_MEBIBYTES = 4
_MAX_CLASSES = 10**7
_MIN_EXAMPLES_PER_CLASS = {100: 2, 10_000: 10}
"""Above each number of classes, labels that average fewer examples than this are taken for identifiers."""


def _key_without_number(name: str) -> str:
    """Return the key of `dress` for `03_dress`."""
    return class_key(re.sub(r"^\d+[-_.) ]+(?=[^\W\d_])", "", name))


# A number is removed from only one of two names, so that `1_star` never matches `5_star`.
_COMPARISONS: tuple[tuple[Callable[[str], str], Callable[[str], str]], ...] = (
    (str, str),
    (class_key, class_key),
    (_key_without_number, class_key),
    (class_key, _key_without_number),
)


def _match_aliases(names: Sequence[str], classes: Sequence[Sequence[str]]) -> list[int | None]:
    """Return the index of the one class that each name means, or None. Each class is a list of its aliases."""
    matches: list[int | None] = [None] * len(names)
    for name_key, alias_key in _COMPARISONS:
        classes_by_key = defaultdict(set)
        for index, aliases in enumerate(classes):
            for key in filter(None, map(alias_key, aliases)):
                classes_by_key[key].add(index)
        claims = defaultdict(list)
        for n, name in enumerate(names):
            candidates = classes_by_key[name_key(name)]
            if matches[n] is None and len(candidates) == 1:
                claims[min(candidates)].append(n)
        taken = set(matches)
        for index, claimants in claims.items():
            if len(claimants) == 1 and index not in taken:
                matches[claimants[0]] = index
    return matches


def match_names(names: Sequence[str], known: Sequence[str]) -> list[int | None]:
    """Return the index in `known` of each name, or None where no class or several classes match.

    An exact match wins. Next, `class_key` is compared, and then a leading number is ignored on one side. Two names
    never get the same index.
    """
    return _match_aliases(names, [[name] for name in known])


def _aliases(names: Sequence[str] | None, count: int) -> list[list[str]]:
    """Return each class's own name, and for ImageNet its WordNet id and English names."""
    subset = infer_imagenet_subset({"num_classes": count})
    if subset:
        info = ImageNetInfo(subset)
        ids = names or info.label_names()
        if set(ids) <= set(info.label_names()):
            english = map(info.label_name_to_description, ids)
            return [[id, words, *words.split(", ")] for id, words in zip(ids, english, strict=True)]
    return [[name] for name in names or ()]


def _match_by_number(split: Split, names: Sequence[str] | None, count: int) -> list[int] | None:
    """Return the logit of each class where numbers identify it, or None if that would be a guess."""
    data_names = split.names or []
    if not all(name.isdecimal() for name in data_names):
        is_same_numbering = split.is_numbered and are_indices(names) and len(data_names) == count
        return list(range(count)) if is_same_numbering else None
    numbers = [int(name) for name in data_names]
    if not names and numbers == list(range(1, count + 1)):  # the folders count from 1
        return list(range(count))
    if max(numbers) >= count or len(set(numbers)) < len(numbers):
        return None
    has_other_labels = split.is_numbered and numbers != list(range(len(numbers)))
    if has_other_labels and (len(numbers) == count or not are_indices(names)):
        return None  # ImageFolder puts "10" before "2", and the model may follow either the names or the labels
    if has_standard_order(names):
        return numbers
    # The model has its own class order, and an incomplete set of numbered folders might count from 1.
    is_complete = len(numbers) == count or split.is_numbered
    return numbers if is_complete and not any(name.isdecimal() for name in names or ()) else None


def _relabel(split: Split, logits: Sequence[int], names: Sequence[str] | None, count: int) -> Split:
    data_names = dict(zip(logits, split.names or (), strict=True))
    return split.relabelled(logits, names or [data_names.get(n, str(n)) for n in range(count)])


def _match_integer_labels(split: Split, names: Sequence[str], owner: str) -> Split:
    """Match labels to classes whose names are numbers. They may be those numbers or the indices, but not both."""
    numbers = [int(name) for name in names]
    if not split.streamed and len(set(numbers)) == len(numbers):
        labels = np.unique(split.labels()).tolist()
        logits = {number: logit for logit, number in enumerate(numbers)}
        are_names = all(label in logits for label in labels)
        fit_as_indices = labels[-1] < len(names)
        if are_names and not fit_as_indices and labels[-1] < _MAX_CLASSES:
            return split.relabelled([logits.get(label, -1) for label in range(labels[-1] + 1)], names)
        if fit_as_indices and not are_names and numbers == sorted(numbers):
            return replace(split, names=names)
    raise UsageError(
        f"the classes of {owner} are named {', '.join(names[:12])}, so the labels of {split.origin} may be either "
        "those numbers or their indices; pass the labels as text, or give --class-map FILE with one label per line, "
        "in the order of the logits"
    )


def _match_mapped_classes(split: Split, names: Sequence[str] | None, count: int, owner: str) -> Split:
    """Keep the numbering of a class map, unless it contradicts the names that the model has."""
    if are_indices(names):
        return split
    mapped_names = split.names or ()
    matches = match_names(mapped_names, names or ())
    moved = [n for n, logit in enumerate(matches) if logit not in (None, n)]
    if not moved:
        return split
    logits = [logit for logit in matches if logit is not None]
    if len(logits) == len(matches) and logits == sorted(logits):  # the map only leaves classes out
        return _relabel(split, logits, names, count)
    raise UsageError(
        f"the class map makes {mapped_names[moved[0]]!r} class {moved[0]}, but it is class {matches[moved[0]]} of "
        f"{owner}; list the classes in the model's order, or leave out --class-map"
    )


def _contradicts(wrapped_names: Sequence[str], names: Sequence[str] | None, count: int) -> bool:
    """Return True if a class is at another index than the model's, or if classes are missing and none matches."""
    matches = _match_aliases(wrapped_names, _aliases(names, count))
    if all(logit is None for logit in matches):
        return len(wrapped_names) < count
    return any(logit not in (None, n) for n, logit in enumerate(matches))


def match_classes(split: Split, names: Sequence[str] | None, count: int, owner: str) -> Split:
    """Return the split with labels that index the `count` logits of `owner`, whose classes may have `names`.

    Classes are matched by name. They are matched by number where one side has no names and the other is numbered.
    """
    if not split.names and split.wrapped_names and list(split.wrapped_names) == list(names or ()):
        return replace(split, names=names)
    if not split.names and split.wrapped_names and _contradicts(split.wrapped_names, names, count):
        split = replace(split, names=split.wrapped_names)
    if not split.names:
        if names and not are_indices(names) and all(name.isdecimal() for name in names):
            return _match_integer_labels(split, names, owner)
        return replace(split, names=names)
    if split.is_mapped:
        return _match_mapped_classes(split, names, count, owner)
    matches = _match_aliases(split.names, _aliases(names, count))
    logits = [logit for logit in matches if logit is not None]
    if len(logits) == len(matches):
        return _relabel(split, logits, names, count)
    by_number = _match_by_number(split, names, count)
    if by_number is not None:
        return _relabel(split, by_number, names, count)
    unknown = split.names[matches.index(None)]
    if names or logits:
        cause = f"the class {unknown!r} of {split.origin} is not a class of {owner}, or matches several"
    else:
        cause = f"{owner} does not name its {count} classes, and {split.origin} has names such as {unknown!r}"
    raise UsageError(
        f"{cause}, so the classes cannot be matched; rename them, or give --class-map FILE with their names, "
        "one per line, in the order of the logits"
    )


def check_names_are_distinct(names: Sequence[str], origin: str) -> None:
    """Raise if several class names look like spellings of one. Single letters may differ by case alone."""
    spellings = defaultdict(list)
    for name in names:
        spellings[name.strip() if len(name.strip()) == 1 else (class_key(name),)].append(name)
    for group in spellings.values():
        if len(group) > 1:
            raise UsageError(
                f"the classes {', '.join(map(repr, group[:10]))} of {origin} differ only in case, spaces or "
                "punctuation; give them one spelling if they are one class, or else clearly different names"
            )


def check_training_classes(split: Split) -> None:
    """Raise if the labels cannot be the classes that the user means to train on."""
    for name in split.names or ():
        if any("\ud800" <= character <= "\udfff" for character in name):
            raise UsageError(f"the name of the class folder {name!a} in {split.origin} is not UTF-8; rename it")
    if not split.is_numbered:
        check_names_are_distinct(split.names or (), split.origin)
    if split.streamed:
        return
    classes = len(np.unique(split.labels()))
    if classes == 1:
        raise UsageError(f"the data has one class, and training needs at least two; check the labels of {split.origin}")
    are_identifiers = any(
        classes > threshold and len(split) < minimum * classes for threshold, minimum in _MIN_EXAMPLES_PER_CLASS.items()
    )
    if are_identifiers and not getattr(split.items, "files", None):
        raise UsageError(
            f"{split.origin} has {classes:,} different labels for {len(split):,} examples, so they look like "
            "identifiers; pass the labels that hold the classes"
        )


def count_classes_in(split: Split) -> int | None:
    """Return the number of classes, or None for a stream that does not name them."""
    if split.names:
        return len(split.names)
    if split.streamed:
        return None
    present = np.unique(split.labels())
    largest = int(present[-1])
    if largest > 2 * len(present) + 10:
        raise UsageError(
            f"{split.origin} has the label {largest:,}, but only {len(present):,} different labels; "
            "number the classes from 0, or give --num-classes if there really are that many"
        )
    return largest + 1


def ordered_class_names(names: Mapping[int, str], classes: int = 0) -> list[str]:
    """Return a list of at least `classes` names, with a placeholder for each index that `names` lacks."""
    return [names.get(n, f"unused {n}") for n in range(max(classes, max(names) + 1))]


def locate_class_map(class_map: str, data_dir: str | None) -> Path:
    """Return the path of a class map. As in timm, it may be relative to the data folder."""
    given = Path(class_map).expanduser()
    for path in (given, Path(data_dir or "").expanduser() / given):
        if path.is_file():
            return path
    raise UsageError(f"the class map {class_map} does not exist")


def read_class_map(path: Path) -> dict[str, int]:
    """Return the class index of each name in a text file or a pickled dict."""
    if path.suffix.lower() == ".pkl":  # timm's unpickler runs no code
        check_size(path, _MAX_CLASS_MAP_MEBIBYTES)
        with as_usage_error(f"{path} is not a pickled dict of names and numbers", EOFError, pickle.UnpicklingError):
            numbers = {str(name): number for name, number in load_class_map(str(path)).items()}
    else:  # timm's text reader would keep a byte-order mark, and count a blank line as a class
        names = [line.strip() for line in read_text(path, _MAX_CLASS_MAP_MEBIBYTES).rstrip().splitlines()]
        numbers = {name: number for number, name in enumerate(names)}
        for n, name in enumerate(names):
            if not name or numbers[name] != n:
                raise UsageError(f"{path}, line {n + 1} is blank or occurs twice; each line must name one class")
    if not numbers or not all(isinstance(n, int) and 0 <= n < _MAX_CLASSES for n in numbers.values()):
        raise UsageError(f"the class map {path} is empty, or does not map each name to a class index")
    return numbers


def apply_class_map(split: Split, path: Path) -> Split:
    """Return the examples of the classes that the file lists, with its indices. Unnamed classes match by number."""
    if split.is_mapped:  # timm has applied it already
        return split
    if split.streamed:
        raise UsageError("--class-map needs a dataset that can be indexed, not a stream of batches")
    numbers = read_class_map(path)
    listed = list(numbers)
    data_names = split.names or [str(n) for n in range(count_classes_in(split) or 0)]
    labels = [-1 if match is None else numbers[listed[match]] for match in match_names(data_names, listed)]
    first_names = {number: name for name, number in reversed(numbers.items())}
    mapped = replace(split.relabelled(labels, ordered_class_names(first_names)), is_mapped=True)
    unlisted = [name for name, label in zip(data_names, labels, strict=True) if label < 0]
    if not unlisted:
        return mapped
    kept = np.flatnonzero(mapped.labels() >= 0)
    if not len(kept):
        raise UsageError(f"{path} lists none of the classes of {split.origin}, such as {data_names[0]!r}")
    warnings.warn(
        f"{path} does not list {len(unlisted)} class(es), such as {unlisted[0]!r}; they are left out", stacklevel=1
    )
    dataset = f"{split.dataset}, {len(data_names) - len(unlisted)} of {len(data_names)} classes"
    return replace(mapped, dataset=dataset).subset(kept)
