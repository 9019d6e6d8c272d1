"""Certified accuracy against radius, and training curves."""

import math
from collections.abc import Sequence

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from ..certification import certified_radius, is_certifiable
from ..errors import UsageError
from ..evaluation import Subject
from .canvas import Sample, finish_plot, grid


@torch.no_grad()
def _radii(sample: Sample) -> Tensor:
    """−1 for a wrong prediction."""
    if not is_certifiable(sample.model):
        raise UsageError(f"{sample.subject.name} has no certificates, so it has no certified radius to plot")
    model = sample.model
    return torch.cat(
        [
            certified_radius(model, images, 5e-4, sample.subject.record.domain).where(
                model(images).argmax(1) == labels, -1
            )
            for images, labels in sample.batches()
        ]
    ).cpu()


def radius_curves(samples: Sequence[Sample], eps: float | None) -> Figure:
    figure, ((axes,),) = grid(1, 1, 6.4, 3.8)
    radii = [_radii(sample) for sample in samples]
    reach = max(1.2 * (eps or 0), 1e-3, *(1.1 * float(r.quantile(0.98)) for r in radii))
    if samples[0].has_images:
        reach = min(1.0, reach)
    across = torch.linspace(0, reach, 400)
    for radius in radii:
        axes.plot(across, 100 * (1 - torch.searchsorted(radius.sort().values, across) / len(radius)))
    if eps:
        axes.axvline(eps, color="grey", linestyle=":")
    axes.set(xlim=(0, reach), ylim=(0, 100), title=f"Certified accuracy on {min(map(len, radii)):,} images")
    finish_plot(axes, "ℓ∞ radius, in pixel units", "certified accuracy (%)", [sample.label for sample in samples])
    return figure


def training_curves(subjects: Sequence[Subject]) -> Figure:
    if strangers := [subject.name for subject in subjects if not subject.history]:
        raise UsageError(f"{strangers[0]} is not a run that was trained here, so it has no training curves")
    histories = [subject.history for subject in subjects]
    relaxed = any(row.get("p", math.inf) < math.inf for history in histories for row in history)
    figure, ((loss, accuracy, schedule),) = grid(1, 3, 3.6, 3.2)
    panels = [(loss, "train_loss", "-"), (accuracy, "eval_clean", "-"), (accuracy, "eval_certified", "--")]
    panels += [(schedule, "p", "-"), (schedule, "temperature", "--")] if relaxed else [(schedule, "lr", "-")]
    drawn = set()
    for axes, key, style in panels:
        for n, history in enumerate(histories):
            if points := [(row["epoch"], row[key]) for row in history if math.isfinite(row.get(key, math.nan))]:
                axes.plot(*zip(*points, strict=True), style, marker=".", color=f"C{n}")
                drawn.add(key)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlim(0, 0.5 + max(map(len, histories)))
    finish_plot(loss, "epoch", "training loss", [subject.label for subject in subjects])
    finish_plot(
        accuracy, "epoch", "clean and certified (dashed), %" if "eval_certified" in drawn else "clean accuracy (%)"
    )
    finish_plot(
        schedule,
        "epoch",
        "p and temperature (dashed)" if "temperature" in drawn else "p, until it is ∞" if relaxed else "learning rate",
    )
    schedule.set_yscale("log" if relaxed else "linear")
    return figure
