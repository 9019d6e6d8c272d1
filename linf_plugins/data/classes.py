"""Which logit each of a dataset's classes is."""

import pickle
import re
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.data.readers.class_map import load_class_map

from ..models.pretrained import CLASS_NAMES
from ..utils.errors import UsageError, as_usage_error
from ..utils.files import check_size, read_text
from ..utils.values import normalize_name
from .split import Split

_CURE = "rename them, or give --class-map FILE with their names, one on each line, in the order of the logits"
_CLASS_MAP_MEBIBYTES = 4
_MAX_CLASSES = 10**7


def _without_number(name: str) -> str:
    return normalize_name(re.sub(r"^\d+[\W_]+", "", name))


def _find(names: Sequence[str], classes: Sequence[Sequence[str]]) -> list[int | None]:
    """For each name, the one class that it means. Each class is a list of its spellings.

    An exact name wins. Then case, spaces and punctuation are ignored, and then a number in front, as in `03_dress`.
    A class that one name has taken is not given to another.
    """
    found: list[int | None] = [None] * len(names)
    for spell in (str, normalize_name, _without_number):
        owners, claimants, taken = defaultdict(set), defaultdict(list), set(found)
        for number, spellings in enumerate(classes):
            for key in filter(None, map(spell, spellings)):
                owners[key].add(number)
        for n, name in enumerate(names):
            if found[n] is None and len(candidates := owners[spell(name)]) == 1:
                claimants[min(candidates)].append(n)
        for number, (first, *rivals) in claimants.items():
            if not rivals and number not in taken:
                found[first] = number
    return found


def _spellings(names: Sequence[str] | None, count: int) -> list[list[str]]:
    """What each class may be called: its own name, and for ImageNet its WordNet id and its English names."""
    if subset := infer_imagenet_subset({"num_classes": count}):
        info = ImageNetInfo(subset)
        ids = names or info.label_names()
        if set(ids) <= set(info.label_names()):
            english = map(info.label_name_to_description, ids)
            return [[id, words, *words.split(", ")] for id, words in zip(ids, english, strict=True)]
    return [[name] for name in names or ()]


def _only_numbers(names: Sequence[str] | None) -> bool:
    """Whether the names say no more than the labels do."""
    return not names or list(names) == [str(n) for n in range(len(names))]


def _by_number(split: Split, names: Sequence[str] | None, count: int) -> list[int] | None:
    """The logits of classes that are named by number, or that the data numbers for a model that names none."""
    own = split.names or []
    if not all(name.isdecimal() for name in own):
        return list(range(count)) if split.is_numbered and _only_numbers(names) and len(own) == count else None
    numbers = [int(name) for name in own]
    if max(numbers) >= count or len(set(numbers)) < len(numbers):
        return None
    if split.is_numbered and numbers != list(range(len(numbers))):  # as ImageFolder puts 10 before 2: which is meant?
        return None
    if _only_numbers(names) or list(names or ()) in CLASS_NAMES.values():
        return numbers
    # The model's order is its own, so a few numbered folders might as well start at 1.
    is_whole = len(numbers) == count or split.is_numbered
    return numbers if is_whole and not any(name.isdecimal() for name in names or ()) else None


def match_classes(split: Split, names: Sequence[str] | None, count: int, owner: str) -> Split:
    """The split, with its labels numbered as the `count` logits of `owner` are, whose classes may have `names`.

    Classes go by name. They go by number where one side has no names and the other is numbered.
    """
    if not (split.names or _only_numbers(names)) and all(name.isdecimal() for name in names or ()):
        raise UsageError(
            f"{owner} has classes that are named by numbers in another order, {', '.join((names or ())[:12])}, so the "
            f"labels of {split.origin} could mean either; give --class-map FILE with those numbers, one on each line"
        )
    if not split.names or split.is_mapped:
        return replace(split, names=split.names or names)
    found = _find(split.names, _spellings(names, count))
    numbers = [number for number in found if number is not None]
    if None in found:
        if (by_number := _by_number(split, names, count)) is None:
            unknown = split.names[found.index(None)]
            if names or numbers:
                cause = f"the class {unknown!r} of {split.origin} is not a class of {owner}, or is several"
            else:
                cause = f"{owner} does not name its {count} classes, and {split.origin} has names such as {unknown!r}"
            raise UsageError(f"{cause}, so the classes cannot be matched; {_CURE}")
        numbers = by_number
    matched = dict(zip(numbers, split.names, strict=True))
    return split.relabelled(numbers, names or [matched.get(n, str(n)) for n in range(count)])


def count_classes_in(split: Split) -> int | None:
    """None for a stream that does not say."""
    if split.names or split.streamed:
        return len(split.names) if split.names else None
    present = np.unique(split.labels())
    if (largest := int(present[-1])) > 2 * len(present) + 10:
        raise UsageError(
            f"{split.origin} has the label {largest:,}, but only {len(present):,} different ones; "
            "number the classes from 0, or give --num-classes if so many are meant"
        )
    return largest + 1


def ordered_class_names(names: Mapping[int, str], classes: int = 0) -> list[str]:
    """From the names of some classes, by number, to a name for each of at least so many."""
    return [names.get(n, f"unused {n}") for n in range(max(classes, max(names) + 1))]


def locate_class_map(class_map: str, data_dir: str | None) -> Path:
    """As in timm, a relative path may start at the data's folder."""
    given = Path(class_map).expanduser()
    for path in (given, Path(data_dir or "").expanduser() / given):
        if path.is_file():
            return path
    raise UsageError(f"the class map {class_map} does not exist")


def read_class_map(path: Path) -> dict[str, int]:
    if path.suffix.lower() == ".pkl":  # timm's unpickler admits no code
        check_size(path, _CLASS_MAP_MEBIBYTES)
        with as_usage_error(f"{path} is not a pickled dict of names and numbers", EOFError, pickle.UnpicklingError):
            numbers = {str(name): number for name, number in load_class_map(str(path)).items()}
    else:  # timm's reader of text would keep a byte-order mark, and count a blank line as a class
        names = [line.strip() for line in read_text(path, _CLASS_MAP_MEBIBYTES).rstrip().splitlines()]
        numbers = {name: number for number, name in enumerate(names)}
        if odd := [n for n, name in enumerate(names) if not name or numbers[name] != n]:
            raise UsageError(f"{path}, line {odd[0] + 1} is blank, or is there twice, but a line's place is its class")
    if not numbers or not all(isinstance(n, int) and 0 <= n < _MAX_CLASSES for n in numbers.values()):
        raise UsageError(f"the class map {path} is empty, or does not map each name to a class number")
    return numbers


def apply_class_map(split: Split, path: Path) -> Split:
    """The images of the classes that the file lists, under its numbers. Classes with no names go by their numbers."""
    if split.is_mapped:  # by timm
        return split
    if split.streamed:
        raise UsageError("--class-map needs data that can be indexed, and not batches")
    numbers = read_class_map(path)
    listed, own = list(numbers), split.names or [str(n) for n in range(count_classes_in(split) or 0)]
    new = [-1 if found is None else numbers[listed[found]] for found in _find(own, [[name] for name in listed])]
    first_names = {number: name for name, number in reversed(numbers.items())}
    names = ordered_class_names(first_names)
    mapped = replace(split.relabelled(new, names), is_mapped=True)
    if not (left_out := [name for name, number in zip(own, new, strict=True) if number < 0]):
        return mapped
    if len(left_out) == len(own):
        raise UsageError(f"{path} lists none of the classes of {split.origin}, such as {own[0]!r}")
    warnings.warn(
        f"{path} does not list {len(left_out)} class(es), such as {left_out[0]!r}; they are left out", stacklevel=1
    )
    partial_name = f"{split.dataset}, {len(own) - len(left_out)} of {len(own)} classes"
    return replace(mapped, dataset=partial_name).subset(np.flatnonzero(mapped.labels() >= 0))
