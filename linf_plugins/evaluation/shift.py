"""Accuracy over a family of corruptions."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from ..data import Split
from ..data.corruptions import ALEXNET_ERRORS, SEVERITIES, Corrupted


def corruption_results(
    parts: Corrupted, measure: Callable[[str, Split], dict[str, Any]], source: str, on_imagenet: bool
) -> dict[str, Any]:
    """mCE is defined only for ImageNet's classes, all fifteen corruptions and all five severities."""
    accuracies: dict[str, dict[str, float]] = {}
    images = 0
    for name, severity, split in parts:
        results = measure(f"{name} {severity}", split)
        accuracies.setdefault(name, {})[str(severity)] = results["clean"]
        images += results["images"]
    means = {name: fmean(by_severity.values()) for name, by_severity in accuracies.items()}
    summary = {
        "corrupted": fmean(means.values()),
        "corrupted_images": images,
        "corruption_source": source,
        "corruptions": accuracies,
    }
    if (
        on_imagenet
        and means.keys() == ALEXNET_ERRORS.keys()
        and all(len(row) == len(SEVERITIES) for row in accuracies.values())
    ):
        summary["mce"] = fmean((100 - mean) / ALEXNET_ERRORS[name] for name, mean in means.items())
    return summary
