"""Which class a folder's name stands for."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ..errors import UsageError
from ..spreadsheets import plain

CURE = "rename the folders, or give --class-map FILE with their names, one on each line, in the order of the classes"


def _without_number(name: str) -> str:
    return plain(re.sub(r"^\d+[\W_]+", "", name))


def places_of(folders: Sequence[str], classes: Sequence[Sequence[str]]) -> list[int | None]:
    """For each folder, the one class that it names. Each class is a list of its spellings.

    An exact name wins. Then case, spaces and punctuation are ignored, and then a number in front, as in `03_dress`.
    A class that one folder has taken is not given to another.
    """
    places: list[int | None] = [None] * len(folders)
    for spell in (str, plain, _without_number):
        owners, claimants, taken = defaultdict(set), defaultdict(list), set(places)
        for number, spellings in enumerate(classes):
            for key in filter(None, map(spell, spellings)):
                owners[key].add(number)
        for n, folder in enumerate(folders):
            if places[n] is None and len(candidates := owners[spell(folder)]) == 1:
                claimants[min(candidates)].append(n)
        for number, (first, *rivals) in claimants.items():
            if not rivals and number not in taken:
                places[first] = number
    return places


def all_matched(folders: Sequence[str], places: Sequence[int | None], owner: str) -> list[int]:
    if None in places:
        unknown = folders[places.index(None)]
        raise UsageError(
            f"the class folder {unknown!r} is not a class of {owner}, or is several, so it cannot be matched; {CURE}"
        )
    return [place for place in places if place is not None]
