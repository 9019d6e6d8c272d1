"""What an evaluation returns: an outcome for each image, and the percentages that summarise them."""

import html
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ..data.readers.corruptions import ALEXNET_ERRORS, SEVERITIES
from ..data.split import WHOLE
from .attacks import ATTACKS, PGD_STEPS

_MAX_CLASS_IMBALANCE = 2
"""Balanced accuracy is shown if the largest class has more than this many times the images of the smallest."""
_MAX_ROWS_SHOWN = 33
_SPLIT_LABELS = {"val": "validation split", "holdout": "held out from training", "train": "training examples"}


class AdversarialExamples(NamedTuple):
    """Example images, on the CPU: up to eight each of broken, surviving, unattacked and misclassified ones."""

    rows: Tensor
    """The position of each image in the arrays of `Outcomes`."""
    images: Tensor
    adversarial: Tensor
    """The adversarial example, or the image itself where `attacked` is False."""
    labels: Tensor
    predictions: Tensor
    adversarial_predictions: Tensor
    attacked: Tensor


@dataclass(frozen=True, eq=False)
class Outcomes:
    """The outcome of an evaluation for each image. Every array has one entry per image, in the order of the data."""

    eps: float | None
    image_ids: np.ndarray
    """Unique integers that identify the images across models, whatever their preprocessing."""
    indices: np.ndarray
    """The position of each image in its dataset."""
    labels: np.ndarray
    predictions: np.ndarray
    """The predicted class, or -1 where a logit is NaN."""
    radii: np.ndarray | None
    """The certified radius of each prediction, right or wrong, as `certify` returns it."""
    verdicts: dict[str, np.ndarray]
    """Whether each image counts as correct, by measure: `clean`, each attack, `worst_case` and `certified`."""
    corruptions: dict[tuple[str, int], np.ndarray] = field(default_factory=dict)
    """Whether each image is classified correctly, by corruption and severity."""
    examples: AdversarialExamples | None = None
    spot_checked: int = 0
    """The number of certified images that the spot check attacked."""

    def __len__(self) -> int:
        return len(self.labels)

    def scores(self, measure: str) -> np.ndarray:
        """Return each image's score in [0, 1]. For `corrupted`, it is the mean over corruptions and severities."""
        if measure == "corrupted" and self.corruptions:
            return np.mean(list(self.corruptions.values()), axis=0)
        return self.verdicts[measure].astype(float)

    def percentages(self, rows: np.ndarray | slice = slice(None)) -> dict[str, float]:
        """Return the number of images, and each measure as a percentage, optionally for some rows only."""
        count = len(self.labels[rows])
        figures = {name: 100 * int(verdicts[rows].sum()) / count for name, verdicts in self.verdicts.items()}
        return {"images": count, **figures}

    def by_class(self, class_name: Callable[[int], str]) -> dict[str, dict]:
        """Return `per_class`, its mean `balanced`, and `confusion`, which counts each true class's predictions."""
        rows_by_label = defaultdict(list)
        for row, label in enumerate(self.labels.tolist()):
            rows_by_label[label].append(row)
        per_class: dict[str, dict[str, float]] = {}
        confusion = {}
        for label, rows in sorted(rows_by_label.items()):
            name = class_name(label)
            if name in per_class:
                name = f"{name} ({label})"
            per_class[name] = self.percentages(np.array(rows))
            counts = Counter(self.predictions[rows].tolist())
            confusion[name] = {class_name(guess): count for guess, count in sorted(counts.items()) if guess >= 0}
        balanced = {name: fmean(figures[name] for figures in per_class.values()) for name in self.verdicts}
        return {"balanced": balanced, "per_class": per_class, "confusion": confusion}


class Results(dict[str, Any]):
    """The content of a results file. It prints as one line, and in a notebook as a table by class."""

    outcomes: Outcomes | None = None
    """The outcome for each image. It is not saved, so it is None for results that were read from a file."""

    @property
    def title(self) -> str:
        title = f"{self['images']:,} images"
        if "dataset" in self:
            title += f" of {describe_data(self['dataset'], self.get('split'))}"
        if self["eps"] is not None:
            title += f", ε = {radius_text(self['eps'])}"
        return title

    def rows_by_class(self) -> list[list[str]]:
        """Return a table with a header, a row for all images, the mean over classes, and a row for each class."""
        measures = measures_in(self)
        groups = [("all", self)]
        if self.get("per_class"):
            groups += [("balanced", self["balanced"]), *self["per_class"].items()]
        rows = [["class", "images", *measures.values()]]
        for name, group in groups:
            figures = (f"{group[key]:.2f}" if key in group else "" for key in measures)
            rows.append([name, f"{group['images']:,}" if "images" in group else "", *figures])
        return rows

    def __repr__(self) -> str:
        if "eps" not in self:  # the score on a named test set
            return super().__repr__()
        figures = "".join(f", {label} {self[key]:.2f}%" for key, label in measures_in(self).items())
        return f"Results({self.title}{figures})"

    def _repr_html_(self) -> str:
        rows = self.rows_by_class()
        notes = notes_on(self)
        if len(rows) > _MAX_ROWS_SHOWN:
            notes.append("Further classes are under per_class.")
        return html_table(" ".join([f"{self.title}.", *notes]), rows[:_MAX_ROWS_SHOWN])


def summarize_corruptions(
    verdicts: Mapping[tuple[str, int], np.ndarray], source: str, is_imagenet: bool
) -> dict[str, object]:
    """Return the corrupted accuracy. mCE is added only for ImageNet, with all corruptions at all severities."""
    accuracies: dict[str, dict[str, float]] = defaultdict(dict)
    for (name, severity), is_correct in verdicts.items():
        accuracies[name][str(severity)] = 100 * int(is_correct.sum()) / len(is_correct)
    means = {name: fmean(by_severity.values()) for name, by_severity in accuracies.items()}
    summary = {
        "corrupted": fmean(means.values()),
        "corrupted_images": sum(map(len, verdicts.values())),
        "corruption_source": source,
    }
    if is_imagenet and len(verdicts) == len(ALEXNET_ERRORS) * len(SEVERITIES):
        summary["mce"] = fmean((100 - mean) / ALEXNET_ERRORS[name] for name, mean in means.items())
    return {**summary, "corruptions": dict(accuracies)}


def describe_data(dataset: str, split: str | None) -> str:
    """Return the name of the data and of its split, as every table, figure and summary shows it."""
    if not split or split == WHOLE:
        return dataset
    label = _SPLIT_LABELS.get(split, f"{split} split")
    name = dataset.removesuffix(f" ({split})")
    return name if f", {label}" in name else f"{name}, {label}"


def radius_text(eps: float) -> str:
    """Format a radius as papers do: 0.1, but 8/255."""
    steps = round(255 * eps)
    return f"{steps}/255" if math.isclose(steps, 255 * eps) and round(eps, 3) != eps else f"{eps:.4g}"


def confidence_interval(percentage: float, images: float) -> tuple[float, float]:
    """Return Wilson's 95% interval, which covers only the sampling of test images."""
    fraction = percentage / 100
    prior = NormalDist().inv_cdf(0.975) ** 2 / images
    centre = 100 * (fraction + prior / 2) / (1 + prior)
    half_width = 100 * math.sqrt(prior * fraction * (1 - fraction) + prior**2 / 4) / (1 + prior)
    return max(0.0, centre - half_width), min(100.0, centre + half_width)


def measures_in(results: Mapping[str, Any]) -> dict[str, str]:
    """Return the keys of the percentages in the results, in display order, with their labels."""
    attacks = {name: attack.label for name, attack in ATTACKS.items()}
    known = {"worst_case": "worst case", "clean": "clean", **attacks, "certified": "certified"}
    known |= {"corrupted": "corrupted", "mce": "mCE"}
    restarts = results.get("pgd_restarts", 1)
    known["pgd"] = f"PGD-{results.get('pgd_steps', PGD_STEPS)}" + (f" × {restarts}" if restarts > 1 else "")
    labels = {key: label for key, label in known.items() if key in results}
    if results.get("corruption_source") == "stored":
        del labels["clean"]
    elif "corrupted" in labels:
        labels |= {key: f"{labels[key]} (on the fly)" for key in labels.keys() & {"corrupted", "mce"}}
    return labels


def has_uneven_classes(results: Mapping[str, Any]) -> bool:
    """Return True if the class sizes differ enough for balanced accuracy to be shown."""
    counts = [row["images"] for row in results.get("per_class", {}).values()]
    return bool(counts) and max(counts) > _MAX_CLASS_IMBALANCE * min(counts)


def notes_on(results: Mapping[str, Any]) -> list[str]:
    """Return the sentences that a reader needs in order to interpret the figures."""
    notes = []
    if results.get("masked_logits"):
        notes.append(f"Only the logits of the data's {results['classes']} classes count.")
    if results.get("gradients_mislead"):
        notes.append("The model's gradients are masked, so the Square attack also ran: trust only the worst case.")
    if results.get("autoattack_skipped"):
        skipped = ", ".join(results["autoattack_skipped"])
        notes.append(f"AutoAttack skipped {skipped}, which needs four classes or more.")
    if "audited" in results:
        notes.append(f"Audit: {results['audited']:,} certified images were attacked, and none broke.")
    return notes


def html_table(caption: str, rows: Sequence[Sequence[str]]) -> str:
    """Return an HTML table for a notebook. The first row is the header."""
    lines = []
    for number, row in enumerate(rows):
        tag = "td" if number else "th"
        cells = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
        lines.append(f"<tr>{cells}</tr>")
    return f"<table><caption>{html.escape(caption)}</caption>{''.join(lines)}</table>"
