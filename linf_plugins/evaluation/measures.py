"""What the percentages in a results file are called, and how sure they are."""

import math
from typing import Any

from .adversaries import ATTACKS, PGD_STEPS

ON = "on "
"""In a table, this and a test set's label are the key of its column."""
_Z = 1.959964


def radius_text(eps: float) -> str:
    """As papers write it: 0.1, but 8/255."""
    steps = round(255 * eps)
    return f"{steps}/255" if math.isclose(steps, 255 * eps) and round(eps, 3) != eps else f"{eps:.4g}"


def measures_in(results: dict[str, Any]) -> dict[str, str]:
    """The keys worth showing, in order, and their labels."""
    attacks = {name: attack.label for name, attack in ATTACKS.items()}
    known = {"clean": "clean", **attacks, "worst_case": "worst case", "certified": "certified"}
    known |= {"corrupted": "corrupted", "mce": "mCE"}
    restarts = results.get("pgd_restarts", 1)
    known["pgd"] = f"PGD-{results.get('pgd_steps', PGD_STEPS)}" + (f" × {restarts}" if restarts > 1 else "")
    labels = {key: label for key, label in known.items() if key in results}
    if sum(name in labels and attack.within_eps for name, attack in ATTACKS.items()) < 2:
        labels.pop("worst_case", None)
    if results.get("corruption_source") == "stored":
        del labels["clean"]
    elif "corrupted" in labels:
        labels |= {key: f"{labels[key]} (on the fly)" for key in labels.keys() & {"corrupted", "mce"}}
    return labels


def confidence_interval(percentage: float, images: int) -> tuple[float, float]:
    """Wilson's 95% interval, for the sampling of test images alone."""
    share, prior = percentage / 100, _Z**2 / images
    centre, spread = share + prior / 2, math.sqrt(prior * share * (1 - share) + prior**2 / 4)
    return max(0.0, 100 * (centre - spread) / (1 + prior)), min(100.0, 100 * (centre + spread) / (1 + prior))
