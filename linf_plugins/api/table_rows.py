"""Which models share a row of a comparison, and what each row is called."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict, fields
from typing import Any

from ..errors import UsageError
from ..evaluation import Subject
from ..training.job import settings_of
from ..training.settings import Watching

_CHANGE_NO_WEIGHTS = {
    *("experiment", "output", "device", "workers", "dataset_download", "attacks", "validation_batch_size"),
    *("recovery_interval", "val_interval", *(entry.name for entry in fields(Watching))),
}
_SEED_AT_THE_END = re.compile(r"([-_. ]s|[-_. ]?seed)?[-_. =]*\d*$")


def _recipe(subject: Subject, checkpoint: Any) -> tuple[dict[str, Any], int] | None:
    """All that made the weights but the seed, and the seed. None where that is not known."""
    if not subject.run or subject.run.imported or checkpoint:
        return None
    settings = {key: value for key, value in asdict(settings_of(subject.run)).items() if key not in _CHANGE_NO_WEIGHTS}
    seed = settings.pop("seed")
    return settings, seed


def grouped_by_seed(subjects: Sequence[Subject], checkpoints: Sequence[Any]) -> list[list[int]]:
    """The places of the models in each row."""
    recipes = [_recipe(*pair) for pair in zip(subjects, checkpoints, strict=True)]
    groups: dict[int, list[int]] = {}
    for n, recipe in enumerate(recipes):
        if recipe and (twin := recipes.index(recipe)) < n:
            raise UsageError(f"{subjects[twin].name} and {subjects[n].name} have the same settings and the same seed")
        alike = (m for m, other in enumerate(recipes) if recipe and other and other[0] == recipe[0])
        groups.setdefault(next(alike, n), []).append(n)
    return list(groups.values())


def _shared_name(subjects: Sequence[Subject]) -> str:
    """What the runs' names start with, or their model where they are named by the time."""
    first = subjects[0]
    if len(subjects) == 1 or not first.run:
        return first.label
    shared = os.path.commonprefix([subject.label for subject in subjects])  # noqa: RUF071  these are no paths
    start = _SEED_AT_THE_END.sub("", shared)
    return start if re.search(r"[^\W\d_]", start) else settings_of(first.run).model


def row_labels(subjects: Sequence[Subject], groups: list[list[int]], given: list[str] | None) -> list[str]:
    """Those given. Else short ones where they differ, and numbered ones where even the full names do not."""
    if given:
        if len(given) != len(groups):
            raise UsageError(f"there are {len(given)} labels for {len(groups)} row(s); give one for each")
        return given
    short = [_shared_name([subjects[n] for n in group]) for group in groups]
    labels = [
        label if short.count(label) == 1 else subjects[group[0]].name
        for label, group in zip(short, groups, strict=True)
    ]
    return [label if labels.count(label) == 1 else f"{label} ({n})" for n, label in enumerate(labels, 1)]
