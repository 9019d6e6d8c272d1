"""Accuracy against radius, and training curves."""

import math
from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator
from torch import Tensor

from ...certification import search_radius
from ...data import Batch
from ...evaluation.results import radius_text
from ...loading import LoadedModel
from ...utils.errors import UsageError
from .canvas import Sample, finish_plot, grid, literal

History = list[dict[str, float]]


@torch.no_grad()
def _radii(sample: Sample, batches: list[Batch]) -> Tensor:
    """−1 for a wrong prediction."""
    if sample.loaded.why_not_certifiable:
        raise UsageError(f"{sample.loaded.name} has no certificates, so it has no certified radius to plot")
    images, labels = map(torch.cat, zip(*batches, strict=True))
    is_right = torch.cat([sample.model(batch).argmax(1) for batch, _ in batches]) == labels
    return search_radius(sample.model, images, 5e-4, sample.loaded.description.domain).where(is_right, -1).cpu()


def _under_attack(sample: Sample, batches: list[Batch], proved: Tensor, radii: Sequence[float]) -> list[float]:
    """The accuracy at each radius, in rising order. An image that has been broken stays so at every larger one."""
    images, labels = map(torch.cat, zip(*batches, strict=True))
    holds, accuracies = proved >= 0, []
    for eps in radii:
        for chosen in (holds & (proved < eps)).nonzero()[:, 0].split(len(batches[0][0])):
            if len(chosen):
                twins = sample.judge(eps).adversarial(images[chosen], labels[chosen])
                holds[chosen] = (sample.model(twins).argmax(1) == labels[chosen]).cpu()
        accuracies.append(100 * float(holds.float().mean()))
    return accuracies


def radius_curves(samples: Sequence[Sample], marked: Sequence[float], attacked_radii: int = 12) -> Figure:
    """The true robust accuracy lies between each model's two curves. Each radius in `marked` gets a line."""
    figure, ((axes,),) = grid(1, 1, 6.4, 3.8)
    batches = [list(sample.batches()) for sample in samples]
    radii = [_radii(*pair) for pair in zip(samples, batches, strict=True)]
    reach = max(1.2 * max(marked, default=0), 1e-3, *(1.1 * float(r.quantile(0.98)) for r in radii))
    if samples[0].has_images:
        reach = min(1.0, reach)
    across = torch.linspace(0, reach, 400)
    for radius in radii:
        axes.plot(across, 100 * (1 - torch.searchsorted(radius.sort().values, across) / len(radius)))
    attacked_at = sorted({*torch.linspace(0, reach, attacked_radii + 1).tolist(), *marked})
    for n, (sample, own, radius) in enumerate(zip(samples, batches, radii, strict=True)):
        if sample.judge(reach).attacks:
            # Steps, since a straight line between two radii could pass below the truth.
            survivors = _under_attack(sample, own, radius, attacked_at)
            axes.step(attacked_at, survivors, ".--", where="post", color=f"C{n}", linewidth=1)
    has_attacks = len(axes.lines) > len(samples)
    for eps in marked:
        axes.axvline(eps, color="grey", linestyle=":")
        where = {"xycoords": axes.get_xaxis_transform(), "xytext": (-3, 4), "textcoords": "offset points"}
        axes.annotate(f"ε = {radius_text(eps)}", (eps, 0), rotation=90, ha="right", va="bottom", **where)
    axes.set(
        xlim=(0, reach),
        ylim=(0, 100),
        title=literal(f"{min(map(len, radii)):,} images of {samples[0].pair.split.dataset}"),
    )
    measure = "certified, and under attack (dashed), %" if has_attacks else "certified accuracy (%)"
    finish_plot(axes, "ℓ∞ radius, in the input's units", measure, [sample.label for sample in samples])
    return figure


def _draw(axes: Axes, histories: Sequence[History], key: str, style: str = "-", top: float = math.inf) -> bool:
    """A line for each run that has the key, and whether there was any. ∞ is drawn at `top`."""
    before = len(axes.lines)
    for n, history in enumerate(histories):
        if points := [(row["epoch"], min(row[key], top)) for row in history if key in row]:
            axes.plot(*zip(*points, strict=True), style, marker=".", color=f"C{n}")
    return len(axes.lines) > before


def _draw_relaxation(axes: Axes, histories: Sequence[History], finite: Sequence[float]) -> None:
    """On a logarithmic axis with plain numbers, and ∞ above them."""
    least, most = min(finite), max(finite)
    top = max(2.5 * most, most * (most / least) ** 0.25)
    _draw(axes, histories, "p", top=top)
    has_temperature = _draw(axes, histories, "temperature", "--")
    axes.set_yscale("log")
    round_numbers = [
        digit * 10.0**power for power in range(-3, 10) for digit in ((1,) if most > 300 * least else (1, 2, 5))
    ]
    ticks = [tick for tick in round_numbers if least / 1.5 <= tick <= 1.3 * most] or [most]
    axes.set_yticks([*ticks, top], [*(f"{tick:g}" for tick in ticks), "∞"])
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(least / 1.6, 1.25 * top)
    axes.axhspan(math.sqrt(1.3 * most * top), 1.25 * top, color="grey", alpha=0.12, linewidth=0)
    finish_plot(axes, "epoch", "p and temperature (dashed)" if has_temperature else "p")


def training_curves(models: Sequence[LoadedModel]) -> Figure:
    if strangers := [loaded.name for loaded in models if not loaded.history]:
        raise UsageError(f"{strangers[0]} is not a run that was trained here, so it has no training curves")
    histories = [loaded.history for loaded in models]
    figure, ((loss, accuracy, schedule),) = grid(1, 3, 3.6, 3.2)
    _draw(loss, histories, "train_loss")
    finish_plot(loss, "epoch", "training loss", [loaded.label for loaded in models])
    _draw(accuracy, histories, "eval_clean")
    is_certified = _draw(accuracy, histories, "eval_certified", "--")
    finish_plot(accuracy, "epoch", "clean and certified (dashed), %" if is_certified else "clean accuracy (%)")
    values = (row.get(key, math.inf) for history in histories for row in history for key in ("p", "temperature"))
    if finite := [value for value in values if value < math.inf]:
        _draw_relaxation(schedule, histories, finite)
    else:
        _draw(schedule, histories, "lr")
        finish_plot(schedule, "epoch", "learning rate")
    for axes in (loss, accuracy, schedule):
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.set_xlim(0, 0.5 + max(map(len, histories)))
    return figure
