"""Means over seeds, 95% confidence intervals, and paired differences between models.

An accuracy has two sources of error: the test images are a sample, and so are the training seeds. Every interval here
covers the first, and also the second when there are several seeds.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any, TypedDict

import numpy as np
from scipy import special  # scipy.stats has the same quantiles, but is several times slower to import

from ..evaluation import confidence_interval, measures_in

Row = dict[str, Any]
"""The results of one model at one radius, their mean over seeds, or a paper's published figures."""

_UPPER_QUANTILE = 0.975
_CHANCE_QUANTILE = 0.995
_AVERAGED_KEYS = ("seconds_per_epoch", "proof_seconds_per_image")
_SHARED_KEYS = ("model", "dataset", "split", "eps", "images", "classes", "parameters", "flops", "settings")
_NOTE_KEYS = ("autoattack_skipped", "corruption_source", "pgd_steps", "pgd_restarts", "masked_logits")


class Difference(TypedDict):
    """A difference in accuracy and its 95% confidence interval, in percentage points."""

    mean: float
    low: float
    high: float


def _mean_and_std(key: str, rows: Sequence[Row]) -> dict[str, float]:
    values = [row[key] for row in rows]
    return {key: fmean(values), f"{key}_std": stdev(values)}


def _summarize_classes(runs: Sequence[Row], measures: Sequence[str]) -> Row:
    """Return the means over seeds of the balanced and per-class accuracies."""
    measures = [key for key in measures if key in runs[0]["balanced"]]
    balanced: dict[str, float] = {}
    for key in measures:
        balanced |= _mean_and_std(key, [run["balanced"] for run in runs])
    per_class = {}
    for name, figures in runs[0]["per_class"].items():
        means = {key: fmean(run["per_class"][name][key] for run in runs) for key in measures}
        per_class[name] = {"images": figures["images"], **means}
    return {"balanced": balanced, "per_class": per_class}


def summarize_seeds(runs: Sequence[Row]) -> Row:
    """Return one row with the mean of each measure over runs that differ only in their seed.

    `MEASURE_std` holds the sample standard deviation over the seeds, and `runs` holds the original results.
    """
    first = runs[0]
    if len(runs) == 1:
        return dict(first)
    row = {key: first[key] for key in (*_SHARED_KEYS, *_NOTE_KEYS) if key in first}
    measures = [key for key in dict.fromkeys(["clean", *measures_in(first)]) if all(key in run for run in runs)]
    for key in measures:
        row |= _mean_and_std(key, runs)
    for key in _AVERAGED_KEYS:
        if all(run.get(key) is not None for run in runs):
            row[key] = fmean(run[key] for run in runs)
    if "balanced" in first:
        row |= _summarize_classes(runs, measures)
    if any(run.get("gradients_mislead") for run in runs):
        row["gradients_mislead"] = True
    if "test_sets" in first:
        row["test_sets"] = {
            label: {**result, **_mean_and_std("score", [run["test_sets"][label] for run in runs])}
            for label, result in first["test_sets"].items()
        }
    return {**row, "seeds": len(runs), "runs": list(runs)}


def _t_quantile(variances: Sequence[tuple[float, float]]) -> float:
    """Return Student's quantile for a sum of (variance, degrees of freedom) terms, by Satterthwaite's approximation."""
    total = sum(variance for variance, _ in variances)
    spread = sum(variance**2 / degrees for variance, degrees in variances)
    return float(special.stdtrit(total**2 / spread, _UPPER_QUANTILE))


def accuracy_interval(accuracy: float, images: float, std: float = 0.0, seeds: int = 1) -> tuple[float, float]:
    """Return the 95% interval of an accuracy, or of its mean over seeds, in percent.

    For one seed this is Wilson's interval. The variance between seeds widens it by lowering the effective number of
    images (Korn and Graubard's method). It needs no per-image verdicts, so it also applies to saved results. It is
    slightly conservative, because noise that is specific to one seed and one image enters both variances.

    Args:
        accuracy: The accuracy in percent.
        images: The number of test images.
        std: The sample standard deviation of the accuracy over the seeds.
        seeds: The number of seeds.
    """
    if std > 0:
        image_variance = accuracy * (100 - accuracy) / images
        seed_variance = std**2 / seeds
        quantile = _t_quantile([(image_variance, math.inf), (seed_variance, seeds - 1)])
        images *= image_variance / (image_variance + seed_variance)
        images *= (float(special.ndtri(_UPPER_QUANTILE)) / quantile) ** 2
    return confidence_interval(accuracy, images)


def _residual_variance(scores: np.ndarray) -> float:
    """Return the variance that noise specific to one seed and one image adds to the mean of `scores`."""
    seeds, images = scores.shape
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    return float(np.square(residuals).sum()) / ((seeds - 1) * (images - 1) * scores.size)


def paired_difference(scores: np.ndarray, baseline: np.ndarray) -> Difference:
    """Return the mean of `scores` minus that of `baseline`, with a 95% interval over test images and seeds.

    Seeds and images are crossed random effects. Each side's seeds contribute the variance of their accuracies. The
    images contribute the variance of the per-image difference, in which the difficulty of an image cancels. A side
    with one seed counts as a fixed model.

    Args:
        scores: Scores in [0, 1], of shape (seeds, images).
        baseline: The baseline's scores on the same images in the same order. Its number of seeds may differ.
    """
    images = scores.shape[1]
    differences = scores.mean(0) - baseline.mean(0)
    mean = 100 * float(differences.mean())
    if images < 2:
        return Difference(mean=mean, low=-100.0, high=100.0)

    variances: list[tuple[float, float]] = []
    image_variance = float(differences.var(ddof=1)) / images
    for side in (scores, baseline):
        seeds = len(side)
        if seeds > 1:
            variances.append((float(side.mean(1).var(ddof=1)) / seeds, seeds - 1))
            image_variance -= _residual_variance(side)  # the variance between seeds already includes it
    # Agreement on a small sample may be due to chance. As in Bonett and Price's interval, count one more
    # disagreement in each direction. A score that averages many verdicts changes in smaller steps than a verdict.
    is_binary = np.isin(scores, (0, 1)).all() and np.isin(baseline, (0, 1)).all()
    smoothing = 2 / images**2 / min(len(scores), len(baseline)) if is_binary else 1e-12
    variances.append((max(image_variance, 0.0) + smoothing, images - 1))

    margin = 100 * _t_quantile(variances) * math.sqrt(sum(variance for variance, _ in variances))
    return Difference(mean=mean, low=max(mean - margin, -100.0), high=min(mean + margin, 100.0))


def is_at_chance(results: Mapping[str, Any]) -> bool:
    """Return True if the model's predictions agree with the labels no better than guessing would.

    This is the one-sided test of Cohen's kappa. Unlike a comparison with 1 / classes, it recognises a model that
    always predicts the majority class.
    """
    confusion: dict[str, dict[str, int]] = results.get("confusion") or {}
    if len(confusion) < 2:
        return False
    images = results["images"]
    predictions: Counter[str] = Counter()
    for counts in confusion.values():
        predictions.update(counts)
    label_shares = np.array([sum(counts.values()) for counts in confusion.values()]) / images
    prediction_shares = np.array([predictions[name] for name in confusion]) / images
    agreement = label_shares * prediction_shares
    expected = agreement.sum()
    variance = (expected + expected**2 - (agreement * (label_shares + prediction_shares)).sum()) / images
    threshold = expected + special.ndtri(_CHANCE_QUANTILE) * math.sqrt(max(variance, 1e-18))
    return bool(results["clean"] / 100 <= threshold)
