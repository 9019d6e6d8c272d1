"""From the names of a dataset's classes to a model's logits."""

import warnings
from collections.abc import Sequence

from timm.data import ImageNetInfo, infer_imagenet_subset

from ..data import Split
from ..data.class_names import CURE, all_matched, places_of
from ..data.folders import FileImages
from ..errors import UsageError


def _spellings(count: int, names: Sequence[str]) -> list[list[str]]:
    """What each class may be called: its own name, and for ImageNet its WordNet id and its English names."""
    spellings = [[name] for name in names] or [[] for _ in range(count)]
    if subset := infer_imagenet_subset({"num_classes": count}):
        info = ImageNetInfo(subset)
        ids = info.label_names()
        if not names or set(names) <= set(ids):
            english = map(info.label_name_to_description, names or ids)
            return [[id, words, *words.split(", ")] for id, words in zip(names or ids, english, strict=True)]
        for own, id in zip(spellings, ids, strict=False):
            own.append(id)
    return spellings


def _as_numbers(folders: Sequence[str], count: int) -> list[int] | None:
    numbers = [int(name) for name in folders if name.isdecimal() and int(name) < count]
    return numbers if len(set(numbers)) == len(folders) else None


def logits_for(split: Split, model: str, count: int, names: Sequence[str], usual: Sequence[str] = ()) -> list[int]:
    """The logit of each of the split's classes.

    `names` are those that the model was saved with. `usual` are those that its dataset is known by, if it has none.
    """
    folders = list(split.names or ())
    places = places_of(folders, _spellings(count, names or usual))
    if None not in places:
        return all_matched(folders, places, model)
    numbers = _as_numbers(folders, count)
    if names:  # a few numbered folders might as well start at 1
        is_whole = numbers and len(numbers) == count and not any(name.isdecimal() for name in names)
        return numbers if numbers and is_whole else all_matched(folders, places, model)
    if numbers:
        return numbers
    if len(folders) == count and all(place in (None, n) for n, place in enumerate(places)):
        if isinstance(split.items, FileImages):
            warnings.warn(
                f"{model} does not name its classes, so they are taken in the folders' order, from {folders[0]!r}; "
                "--class-map gives another",
                stacklevel=1,
            )
        return list(range(count))
    if any(place is not None for place in places):
        return all_matched(folders, places, model)
    raise UsageError(
        f"{model} has {count} unnamed classes, so the {len(folders)} class folders cannot be matched to them; {CURE}"
    )
