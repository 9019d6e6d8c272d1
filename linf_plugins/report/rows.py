"""Which models share a row of a comparison, and what each row is called."""

import os
import re
from collections.abc import Sequence
from typing import Any

from ..loading import LoadedModel
from ..utils.errors import UsageError

_CHANGES_NO_WEIGHTS = re.compile(
    r"experiment|output|device|workers|dataset_download|attacks|validation_batch_size|(recovery|val)_interval"
    r"|log_.*|wandb_.*|eval_metric|checkpoint_hist"
)
_SEED_AT_THE_END = re.compile(r"([-_. ]s|[-_. ]?seed)?[-_. =]*\d*$")


def _recipe(loaded: LoadedModel) -> tuple[dict[str, Any], int] | None:
    """All that made the weights but the seed, and the seed. None where that is not known."""
    run = loaded.run
    if not run or not run.started or run.imported or loaded.files:
        return None
    settings = {key: value for key, value in run.args().items() if not _CHANGES_NO_WEIGHTS.fullmatch(key)}
    seed = settings.pop("seed")
    return settings | {"data": run.record().data_fingerprint}, seed


def grouped_by_seed(models: Sequence[LoadedModel]) -> list[list[int]]:
    """The places of the models in each row."""
    recipes = [_recipe(loaded) for loaded in models]
    groups: dict[int, list[int]] = {}
    for n, recipe in enumerate(recipes):
        if recipe and (twin := recipes.index(recipe)) < n:
            raise UsageError(f"{models[twin].name} and {models[n].name} have the same settings and the same seed")
        alike = (m for m, other in enumerate(recipes) if recipe and other and other[0] == recipe[0])
        groups.setdefault(next(alike, n), []).append(n)
    return list(groups.values())


def _shared_name(models: Sequence[LoadedModel]) -> str:
    """What the runs' names start with, or their model where they are named by the time."""
    first = models[0]
    if len(models) == 1 or not first.run:
        return first.label
    shared = os.path.commonprefix([loaded.label for loaded in models])  # noqa: RUF071  these are no paths
    start = _SEED_AT_THE_END.sub("", shared)
    return start if re.search(r"[^\W\d_]", start) else first.run.args()["model"] or start


def row_labels(models: Sequence[LoadedModel], groups: list[list[int]], given: list[str] | None) -> list[str]:
    """Those given. Else short ones where they differ, and numbered ones where even the full names do not."""
    if given:
        if len(given) != len(groups):
            raise UsageError(f"there are {len(given)} labels for {len(groups)} row(s); give one for each")
        return given
    short = [_shared_name([models[n] for n in group]) for group in groups]
    labels = [
        label if short.count(label) == 1 else models[group[0]].name for label, group in zip(short, groups, strict=True)
    ]
    return [label if labels.count(label) == 1 else f"{label} ({n})" for n, label in enumerate(labels, 1)]
