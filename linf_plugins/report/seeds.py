"""Runs that differ only in their seed, as one row."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from ..evaluation import measures_in
from .tables import Row

_AVERAGED_COSTS = ("seconds_per_epoch", "proof_seconds_per_image")
_SHARED = ("model", "dataset", "eps", "images", "classes", "parameters", "flops", "settings")
_NOTES = ("autoattack_skipped", "corruption_source", "pgd_steps", "pgd_restarts", "masked_logits")


def _mean_and_std(name: str, values: Sequence[float]) -> dict[str, float]:
    return {name: fmean(values), f"{name}_std": stdev(values)}


def over_seeds(rows: Sequence[Row]) -> Row:
    """Each measure's mean, and its sample standard deviation. The rows themselves are kept under `runs`."""
    first = rows[0]
    if len(rows) == 1:
        return first
    row: dict[str, Any] = {key: first[key] for key in (*_SHARED, *_NOTES) if key in first}
    for key in [key for key in ("clean", *measures_in(first)) if all(key in each for each in rows)]:
        row |= _mean_and_std(key, [each[key] for each in rows])
    for key in _AVERAGED_COSTS:
        if all(each.get(key) is not None for each in rows):
            row[key] = fmean(each[key] for each in rows)
    if "balanced" in first:
        row["balanced"] = {}
        for key in first["balanced"].keys() & row.keys():
            row["balanced"] |= _mean_and_std(key, [each["balanced"][key] for each in rows])
        row["per_class"] = {name: {"images": each["images"]} for name, each in first["per_class"].items()}
        for name, figures in row["per_class"].items():
            figures |= {
                key: fmean(each["per_class"][name][key] for each in rows)
                for key in first["balanced"].keys() & row.keys()
            }
    if any(each.get("gradients_mislead") for each in rows):
        row["gradients_mislead"] = True
    if "test_sets" in first:
        row["test_sets"] = {
            label: result | _mean_and_std("score", [each["test_sets"][label]["score"] for each in rows])
            for label, result in first["test_sets"].items()
        }
    return {**dict(sorted(row.items())), "seeds": len(rows), "runs": list(rows)}
