"""timm's `--class-map`: a file that says which class each folder is."""

import pickle
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from timm.data.readers.class_map import load_class_map

from ..errors import UsageError, refusals_of
from ..spreadsheets import read_text
from .class_names import places_of
from .folders import FileImages
from .split import Split

_MEBIBYTES = 4
_MOST_CLASSES = 10**7


def locate(class_map: str, data_dir: str | None) -> Path:
    """As in timm, a relative path may start at the data's folder."""
    given = Path(class_map).expanduser()
    for path in (given, Path(data_dir or "").expanduser() / given):
        if path.is_file():
            return path
    raise UsageError(f"the class map {class_map} does not exist")


def _from_lines(path: Path) -> dict[str, int]:
    """timm's own reader would keep a byte-order mark, and count blank lines as classes."""
    numbers: dict[str, int] = {}
    for number, line in enumerate(read_text(path, _MEBIBYTES).rstrip().splitlines()):
        if not (name := line.strip()):
            raise UsageError(f"{path}, line {number + 1} is blank, but a line's place is its class; delete or fill it")
        if numbers.setdefault(name, number) != number:
            raise UsageError(f"{path}, line {number + 1}: {name!r} is there twice")
    return numbers


def _from_pickle(path: Path) -> dict[str, int]:
    """timm's unpickler admits no code."""
    if path.stat().st_size > _MEBIBYTES << 20:
        raise UsageError(f"{path} is larger than the {_MEBIBYTES} MiB that such a file may have")
    with refusals_of(f"{path} is not a pickled dict of names and numbers", EOFError, pickle.UnpicklingError):
        numbers = load_class_map(str(path))
    if not all(isinstance(number, int) and 0 <= number < _MOST_CLASSES for number in numbers.values()):
        raise UsageError(f"{path} must map each name to a class number")
    return {str(name): number for name, number in numbers.items()}


def read(path: Path) -> dict[str, int]:
    numbers = _from_pickle(path) if path.suffix.lower() == ".pkl" else _from_lines(path)
    if not numbers:
        raise UsageError(f"the class map {path} is empty")
    return numbers


def mapped(split: Split, path: Path) -> Split:
    """The images of the classes that the file lists, under its numbers. Classes with no names go by their numbers."""
    numbers = read(path)
    listed, own = list(numbers), split.names or [str(n) for n in range(split.num_classes or 0)]
    places = places_of(own, [[name] for name in listed])
    new = np.array([-1 if place is None else numbers[listed[place]] for place in places])
    if left_out := [name for name, number in zip(own, new, strict=True) if number < 0]:
        if len(left_out) == len(own):
            raise UsageError(f"{path} lists none of the classes of {split.origin}, such as {own[0]!r}")
        warnings.warn(
            f"{path} does not list {len(left_out)} class(es), such as {left_out[0]!r}; they are left out", stacklevel=1
        )
    items, chosen = split.items, None
    if isinstance(items, FileImages):
        items = FileImages([(file, int(new[label])) for file, label in items.files if new[label] >= 0])
    else:
        items = replace(items, labels=new[items.labels])
        chosen = np.flatnonzero(items.labels >= 0) if left_out else None
    first_names = {number: name for name, number in reversed(numbers.items())}
    names = [first_names.get(n, f"unused {n}") for n in range(max(first_names) + 1)]
    return replace(split, items=items, chosen=chosen, num_classes=len(names), names=names, is_mapped=True)
