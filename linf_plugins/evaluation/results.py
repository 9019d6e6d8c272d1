"""What an evaluation returns, what its percentages are called, and how sure they are."""

import html
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

from ..data.readers.corruptions import ALEXNET_ERRORS, SEVERITIES
from .accuracy import Verdicts
from .attacks import ATTACKS, PGD_STEPS

_Z = 1.959964
_UNEVEN = 2
"""Balanced accuracy is shown where the largest class has more than so many times the images of the smallest."""
_MAX_ROWS_SHOWN = 33


def radius_text(eps: float) -> str:
    """As papers write it: 0.1, but 8/255."""
    steps = round(255 * eps)
    return f"{steps}/255" if math.isclose(steps, 255 * eps) and round(eps, 3) != eps else f"{eps:.4g}"


def confidence_interval(percentage: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval, for the sampling of test images alone."""
    share, prior = percentage / 100, _Z**2 / images
    centre, spread = share + prior / 2, math.sqrt(prior * share * (1 - share) + prior**2 / 4)
    return max(0.0, 100 * (centre - spread) / (1 + prior)), min(100.0, 100 * (centre + spread) / (1 + prior))


def measures_in(results: dict[str, Any]) -> dict[str, str]:
    """The keys worth showing, in order, and their labels."""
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


def has_uneven_classes(results: dict[str, Any]) -> bool:
    counts = [row["images"] for row in results.get("per_class", {}).values()]
    return bool(counts) and max(counts) > _UNEVEN * min(counts)


def notes_on(results: dict[str, Any]) -> list[str]:
    """What a reader must know of how the figures were measured."""
    notes = []
    if results.get("masked_logits"):
        notes.append(f"Only the logits of the data's {results['classes']} classes count.")
    if results.get("gradients_mislead"):
        notes.append("The model's gradients mislead, so Square ran too: trust only the worst case.")
    if skipped := results.get("autoattack_skipped"):
        notes.append(f"AutoAttack skipped {', '.join(skipped)}, which needs four classes or more.")
    if "audited" in results:
        notes.append(f"Audit: {results['audited']:,} certified images were attacked, and none broke.")
    return notes


def by_class(verdicts: Verdicts, name_of: Callable[[int], str]) -> dict[str, Any]:
    """`per_class`, its mean `balanced`, and `confusion`: for each true class, how often each class was predicted."""
    members = defaultdict(list)
    for n, label in enumerate(verdicts.labels):
        members[label].append(n)
    per_class, confusion = {}, {}
    for label, numbers in sorted(members.items()):
        name = name_of(label) if name_of(label) not in per_class else f"{name_of(label)} ({label})"
        shares = {key: 100 * sum(flags[n] for n in numbers) / len(numbers) for key, flags in verdicts.flags.items()}
        per_class[name] = {"images": len(numbers), **shares}
        predicted = Counter(verdicts.predictions[n] for n in numbers)
        confusion[name] = {name_of(guess): count for guess, count in sorted(predicted.items()) if guess >= 0}
    balanced = {key: fmean(row[key] for row in per_class.values()) for key in verdicts.flags}
    return {"balanced": balanced, "per_class": per_class, "confusion": confusion}


def over_corruptions(
    parts: Iterable[tuple[str, int, dict[str, Any]]], source: str, is_imagenet: bool
) -> dict[str, Any]:
    """mCE is defined only for ImageNet's classes, all fifteen corruptions and all five severities."""
    accuracies: dict[str, dict[str, float]] = {}
    images = 0
    for name, severity, results in parts:
        accuracies.setdefault(name, {})[str(severity)] = results["clean"]
        images += results["images"]
    means = {name: fmean(by_severity.values()) for name, by_severity in accuracies.items()}
    summary = {"corrupted": fmean(means.values()), "corrupted_images": images, "corruption_source": source}
    if is_imagenet and sum(map(len, accuracies.values())) == len(ALEXNET_ERRORS) * len(SEVERITIES):
        summary["mce"] = fmean((100 - mean) / ALEXNET_ERRORS[name] for name, mean in means.items())
    return {**summary, "corruptions": accuracies}


def html_table(caption: str, rows: Sequence[Sequence[str]]) -> str:
    """For a notebook. The first row is the header."""
    lines = [
        "<tr>" + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row) + "</tr>"
        for row, tag in zip(rows, ["th", *["td"] * len(rows)], strict=False)
    ]
    return f"<table><caption>{html.escape(caption)}</caption>{''.join(lines)}</table>"


class Results(dict[str, Any]):
    """The content of a results file. It prints as one line, and in a notebook as a table by class."""

    @property
    def title(self) -> str:
        data = f" of {self['dataset']}" if "dataset" in self else ""
        return f"{self['images']:,} images{data}" + ("" if self["eps"] is None else f", ε = {radius_text(self['eps'])}")

    def rows_by_class(self) -> list[list[str]]:
        """A header, all the images, the mean over classes, and each class."""
        measures = measures_in(self)
        groups = [("all", self)]
        if per_class := self.get("per_class"):
            groups += [("balanced", self["balanced"]), *per_class.items()]
        rows = [["class", "images", *measures.values()]]
        for name, group in groups:
            figures = (f"{group[key]:.2f}" if key in group else "" for key in measures)
            rows.append([name, f"{group['images']:,}" if "images" in group else "", *figures])
        return rows

    def __repr__(self) -> str:
        figures = "".join(f", {label} {self[key]:.2f}%" for key, label in measures_in(self).items())
        return f"Results({self.title}{figures})"

    def _repr_html_(self) -> str:
        rows, notes = self.rows_by_class(), notes_on(self)
        if len(rows) > _MAX_ROWS_SHOWN:
            notes.append("Further classes are under per_class.")
        return html_table(" ".join([f"{self.title}.", *notes]), rows[:_MAX_ROWS_SHOWN])
