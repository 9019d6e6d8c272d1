"""Runs that differ only in their seed, as one row."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from ..evaluation import measures_in
from .table import Row

_AVERAGED_COSTS = ("seconds_per_epoch", "proof_seconds_per_image")
_SHARED = ("model", "dataset", "eps", "images", "classes", "parameters", "flops", "settings")
_NOTES = ("autoattack_skipped", "corruption_source", "pgd_steps", "pgd_restarts")


def _mean_and_std(name: str, values: Sequence[float]) -> dict[str, float]:
    return {name: fmean(values), f"{name}_std": stdev(values)}


def over_seeds(rows: Sequence[Row]) -> Row:
    """Each measure's mean, and its sample standard deviation. The rows themselves are kept under `runs`."""
    first = rows[0]
    if len(rows) == 1:
        return first
    row: dict[str, Any] = {key: first[key] for key in (*_SHARED, *_NOTES) if key in first}
    for key in {*measures_in(first), *first.keys() & {"clean", "worst_case"}}:
        row |= _mean_and_std(key, [each[key] for each in rows])
    for key in _AVERAGED_COSTS:
        if all(each.get(key) is not None for each in rows):
            row[key] = fmean(each[key] for each in rows)
    if "test_sets" in first:
        row["test_sets"] = {
            label: result | _mean_and_std("score", [each["test_sets"][label]["score"] for each in rows])
            for label, result in first["test_sets"].items()
        }
    return {**dict(sorted(row.items())), "seeds": len(rows), "runs": list(rows)}
