"""Line plots: accuracy against radius, training curves, and accuracy under band-limited noise."""

import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullLocator
from torch import Tensor

from ..evaluation import ATTACKS, Evaluation, describe_data, radius_text
from ..loading import LoadedModel
from ..utils.errors import UsageError

ATTACKED_RADII = 40
NOISE_RMS = 0.1
NOISE_CUTOFFS = (0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1.0)
MAX_LEGEND_CHARACTERS = 60
MAX_MARKED_EPOCHS = 30
_MARKERS = {"-": ".", "--": "x"}  # a curve of one point shows no line style

History = list[dict[str, float]]


@dataclass(frozen=True)
class Series:
    """One curve: a single model, or several seeds that are averaged."""

    label: str
    evaluations: Sequence[Evaluation]
    sample_size: int | None = None

    @property
    def samples(self) -> list[Evaluation]:
        """Each model on a representative sample of its images."""
        return [evaluation.sample(self.sample_size) for evaluation in self.evaluations]


def escape_math(text: str) -> str:
    """Escape dollar signs, between which matplotlib would parse the text as a formula."""
    return text.replace("$", r"\$")


def create_grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """Return a figure and a 2-d array of axes, each about `width` by `height` inches."""
    figure = Figure((columns * width, rows * height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def render(figure: Figure, file_format: str) -> bytes:
    """Return the figure as the content of a PNG, SVG or PDF file."""
    content = io.BytesIO()
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a name may use glyphs that the font lacks
        figure.savefig(content, format=file_format, dpi=130)
    return content.getvalue()


def _label_axes(axes: Axes, x_label: str, y_label: str) -> None:
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _add_legend(figure: Figure, curves: Sequence[tuple[str, int]], styles: Sequence[Line2D] = ()) -> None:
    """Name each (label, number of seeds) curve and each line style below the axes, where no data can be hidden."""
    handles = []
    for index, (label, seeds) in enumerate(curves):
        text = label if seeds == 1 else f"{label}: mean and range of {seeds} seeds"
        handles.append(Line2D([], [], color=f"C{index}", label=textwrap.fill(text, MAX_LEGEND_CHARACTERS)))
    handles += styles
    texts = [str(handle.get_label()) for handle in handles]
    longest = max(len(line) for text in texts for line in text.splitlines())
    column_inches = 0.7 + 0.07 * longest
    columns = max(1, min(len(handles), int(figure.get_figwidth() / column_inches)))
    lines = sum(text.count("\n") + 1 for text in texts)
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(lines / columns))
    labels = list(map(escape_math, texts))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize="small")


def _plot_mean(
    axes: Axes, x: Sequence[float] | np.ndarray, seeds: np.ndarray, index: int, style: str = "-", marker: str = ""
) -> None:
    """Draw the mean of the rows of `seeds` in the colour of curve `index`, and shade their range."""
    axes.plot(x, seeds.mean(0), linestyle=style, marker=marker, color=f"C{index}")
    if len(seeds) > 1:
        axes.fill_between(x, seeds.min(0), seeds.max(0), color=f"C{index}", alpha=0.2, linewidth=0)


def _measured_survival(evaluation: Evaluation, sample: Evaluation, radii: Sequence[float]) -> dict[float, float]:
    """Return the sample's accuracy under attack at each radius, from the verdicts that the evaluation already has."""
    accuracies = {}
    for eps in radii:
        outcomes = evaluation.outcomes(eps)
        if outcomes and "worst_case" in outcomes.verdicts:
            if sample.image_ids is None:  # the sample of a stream is its start
                in_sample = np.arange(len(outcomes)) < len(sample.certified_radii())
            else:
                in_sample = np.isin(outcomes.image_ids, sample.image_ids)
            accuracies[eps] = 100 * float(outcomes.verdicts["worst_case"][in_sample].mean())
    return accuracies


def _swept_survival(sample: Evaluation, radii: Sequence[float]) -> dict[float, float]:
    """Attack the sample at each radius, and return its accuracies. The result is empty if no attack is configured."""
    names = sample.attack_names(radii[-1])
    for name in names:
        if not ATTACKS[name].within_eps:
            raise UsageError(f"the {name} attack has its own budget, so it cannot be plotted against the radius")
    if not names:
        return {}
    return dict(zip(radii, 100 * sample.survival(radii).mean(1), strict=True))


def radius_curves(series: Sequence[Series], marked: Sequence[float], sweep_attacks: bool) -> Figure:
    """Plot certified accuracy against radius as a line, and accuracy under attack as points.

    The true robust accuracy lies between the two. The points are not joined, because an attack gives an upper bound
    only at the radius where it ran.

    Args:
        series: The curves.
        marked: Radii that get a vertical line.
        sweep_attacks: Whether to attack at many radii. Otherwise only the results at the marked radii are shown.
    """
    samples = [sample for curve in series for sample in curve.samples]
    largest = max(float(np.quantile(sample.certified_radii(), 0.98)) for sample in samples)
    x_max = max(1.2 * max(marked, default=0), 1.1 * largest, 1e-3)
    if samples[0].has_pixel_images:
        x_max = min(x_max, 1.0)
    grid = np.linspace(0, x_max, 400)
    attacked_radii = sorted({*np.linspace(0, x_max, ATTACKED_RADII + 1).tolist(), *marked})

    figure, ((axes,),) = create_grid(1, 1, 6.4, 3.8)
    has_attacks = False
    for index, curve in enumerate(series):
        certified = [100 * (sample.certified_radii()[:, None] >= grid).mean(0) for sample in curve.samples]
        _plot_mean(axes, grid, np.array(certified), index)
        if sweep_attacks:
            attacked = [_swept_survival(sample, attacked_radii) for sample in curve.samples]
        else:
            pairs = zip(curve.evaluations, curve.samples, strict=True)
            attacked = [_measured_survival(evaluation, sample, marked) for evaluation, sample in pairs]
        if all(attacked):
            has_attacks = True
            mean = np.mean([list(accuracies.values()) for accuracies in attacked], axis=0)
            size = 3 if sweep_attacks else 6
            axes.plot(list(attacked[0]), mean, "o", markersize=size, fillstyle="none", color=f"C{index}")
    for eps in marked:
        axes.axvline(eps, color="grey", linestyle=":")
        axes.annotate(
            f"ε = {radius_text(eps)}",
            (eps, 0),
            xycoords=axes.get_xaxis_transform(),
            xytext=(-3, 4),
            textcoords="offset points",
            rotation=90,
            ha="right",
            va="bottom",
        )
    datasets = dict.fromkeys(
        f"{len(sample.certified_radii()):,} images of {describe_data(sample.split.dataset, sample.split.role)}"
        for sample in samples
    )
    axes.set(xlim=(0, x_max), ylim=(0, 100), title=escape_math("\n".join(datasets)))
    _label_axes(axes, "ℓ∞ radius, in the input's units", "accuracy (%)" if has_attacks else "certified accuracy (%)")
    styles = [
        Line2D([], [], color="black", label="certified"),
        Line2D([], [], color="black", linestyle="", marker="o", fillstyle="none", label="under attack"),
    ]
    _add_legend(figure, [(curve.label, len(curve.evaluations)) for curve in series], styles if has_attacks else ())
    return figure


def _plot_histories(
    axes: Axes, curves: Sequence[Sequence[History]], key: str, style: str = "-", infinity: float = math.inf
) -> bool:
    """Plot `key` by epoch, with ∞ at the height `infinity`. Return True if any run logged that key."""
    has_values = False
    for index, histories in enumerate(curves):
        by_epoch = defaultdict(list)
        for history in histories:
            for row in history:
                if key in row:
                    by_epoch[row["epoch"]].append(min(row[key], infinity))
        epochs = [epoch for epoch, values in by_epoch.items() if len(values) == len(histories)]
        if epochs:
            has_values = True
            marker = _MARKERS[style] if len(epochs) <= MAX_MARKED_EPOCHS else ""
            _plot_mean(axes, epochs, np.array([by_epoch[epoch] for epoch in epochs]).T, index, style, marker)
    return has_values


def _plot_relaxation(axes: Axes, curves: Sequence[Sequence[History]], finite: Sequence[float]) -> None:
    """Plot p and the temperature on a logarithmic axis, with ∞ in a band at the top."""
    lowest = min(finite)
    highest = max(finite)
    infinity = highest * max(2.5, (highest / lowest) ** 0.25)
    _plot_histories(axes, curves, "p", infinity=infinity)
    has_temperature = _plot_histories(axes, curves, "temperature", "--", infinity)
    axes.set_yscale("log")
    digits = (1,) if highest > 300 * lowest else (1, 2, 5)
    round_numbers = [digit * 10.0**power for power in range(-3, 10) for digit in digits]
    ticks = [tick for tick in round_numbers if lowest / 1.5 <= tick <= 1.3 * highest] or [highest]
    axes.set_yticks([*ticks, infinity], [*(f"{tick:g}" for tick in ticks), "∞"])
    axes.yaxis.set_minor_locator(NullLocator())
    axes.set_ylim(lowest / 1.6, 1.25 * infinity)
    axes.axhspan(math.sqrt(1.3 * highest * infinity), 1.25 * infinity, color="grey", alpha=0.12, linewidth=0)
    axes.set_title("p, and temperature (×, dashed)" if has_temperature else "p", fontsize="medium")


def training_curves(models: Sequence[tuple[str, Sequence[LoadedModel]]]) -> Figure:
    """Plot the loss, the accuracy and the schedule by epoch, for each label and its seeds."""
    for _, seeds in models:
        for loaded in seeds:
            if not loaded.history:
                raise UsageError(f"{loaded.name} is not a run of linf train, so it has no training curves")
    curves = [[loaded.history for loaded in seeds] for _, seeds in models]
    rows = [row for histories in curves for history in histories for row in history]

    figure, ((loss, accuracy, schedule),) = create_grid(1, 3, 3.6, 3.0)
    _plot_histories(loss, curves, "train_loss")
    loss.set_title("Training loss", fontsize="medium")
    _plot_histories(accuracy, curves, "eval_clean")
    has_certified = _plot_histories(accuracy, curves, "eval_certified", "--")
    title = "Accuracy (%): clean, certified (×, dashed)" if has_certified else "Clean accuracy (%)"
    accuracy.set_title(title, fontsize="medium")
    finite = [row[key] for row in rows for key in ("p", "temperature") if row.get(key, math.inf) < math.inf]
    if finite:
        _plot_relaxation(schedule, curves, finite)
    else:
        _plot_histories(schedule, curves, "lr")
        schedule.set_title("Learning rate", fontsize="medium")
    for axes in (loss, accuracy, schedule):
        _label_axes(axes, "epoch", "")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.set_xlim(0, 0.5 + max(row["epoch"] for row in rows))
    _add_legend(figure, [(label, len(seeds)) for label, seeds in models])
    return figure


def band_noise(like: Tensor, cutoff: float, low_pass: bool, generator: torch.Generator) -> Tensor:
    """Return Gaussian noise of a fixed power, within `cutoff` of the lowest or of the highest frequency."""
    rows, columns = (2 * torch.fft.fftfreq(side).abs() for side in like.shape[-2:])
    if not low_pass:
        rows = rows.max() - rows
        columns = columns.max() - columns
    in_band = rows[:, None].maximum(columns) <= cutoff
    white = torch.randn(like.shape, generator=generator)
    noise = torch.fft.ifft2(torch.fft.fft2(white) * in_band).real
    return (NOISE_RMS * noise / noise.square().mean((1, 2, 3), keepdim=True).sqrt()).to(like)


@torch.no_grad()
def _accuracy_under_noise(sample: Evaluation, low_pass: bool) -> np.ndarray:
    """Return the accuracy at each of `NOISE_CUTOFFS`. Every model sees the same noise."""
    generator = torch.Generator().manual_seed(0)
    correct = []
    for images, labels in sample.batches():
        noisy = ((images + band_noise(images, cutoff, low_pass, generator)).clamp(0, 1) for cutoff in NOISE_CUTOFFS)
        correct.append(torch.stack([sample.model(batch).argmax(1) == labels for batch in noisy], 1))
    return 100 * torch.cat(correct).float().mean(0).cpu().numpy()


def noise_curves(series: Sequence[Series]) -> Figure:
    """Plot accuracy against the bandwidth of low-pass and of high-pass noise."""
    figure, (panels,) = create_grid(1, 2, 4.4, 3.4)
    for axes, low_pass in zip(panels, (True, False), strict=True):
        for index, curve in enumerate(series):
            accuracies = np.array([_accuracy_under_noise(sample, low_pass) for sample in curve.samples])
            _plot_mean(axes, NOISE_CUTOFFS, accuracies, index, marker=".")
        axes.set_title(f"{'Low' if low_pass else 'High'}-pass noise, RMS {NOISE_RMS}")
        _label_axes(axes, "bandwidth, as a fraction of all frequencies", "accuracy (%)")
    panels[1].sharey(panels[0])
    panels[1].autoscale()
    _add_legend(figure, [(curve.label, len(curve.evaluations)) for curve in series])
    return figure
