"""`plot`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from ..evaluation import Protocol
from ..files import write_bytes
from ..values import one_of, parsed
from .evaluation_settings import Loading, output_file
from .subjects import Loaded, Model, loaded, sample_of, with_data_dir

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = ("training", "radius", "pyramid", "attention", "fourier", "noise")
_FORMATS = ("png", "svg", "pdf")


def figure_file(value: Any) -> Path:
    path = output_file(value)
    if path.suffix[1:].lower() not in _FORMATS:
        raise UsageError(f"expected a name that ends in {', '.join(_FORMATS)}")
    return path


def _drawn(figure: str, models: Loaded) -> "Figure":
    from .. import analysis

    subjects, settings = models.subjects, models.settings
    if figure == "training":
        return analysis.training_curves(subjects)
    samples = [sample_of(subject, models.suite(Protocol()), settings.limit) for subject in subjects]
    if figure == "radius":
        return analysis.radius_curves(samples, [eps for eps in settings.radii(subjects[0].eps) if eps])
    if not all(sample.has_images for sample in samples):
        raise UsageError(f"the {figure} figure needs grey or RGB images in [0, 1]")
    if figure == "pyramid":
        if len(samples) > 1:
            raise UsageError("the pyramid figure shows one model")
        return analysis.pyramid_levels(samples[0])
    draw = {"attention": analysis.attention_maps, "fourier": analysis.fourier_maps, "noise": analysis.noise_curves}
    return draw[figure](samples)


def plot(
    figure: str,
    models: Model | Sequence[Model],
    data: Any = None,
    *,
    checkpoint: str | os.PathLike | None = None,
    output: Any = None,
    **settings: Any,
) -> "Figure":
    """Draw a figure, as `linf plot` does.

    Args:
        figure: `training`, `radius`, `pyramid`, `attention`, `fourier` or `noise`.
        models: One model or several, each as for `evaluate`.
        data: As for `evaluate`.
        checkpoint: As for `evaluate`.
        output: A PNG, SVG or PDF file to write, or several.
        **settings: Any other flag of `linf plot`.

    Returns:
        The matplotlib figure.

    Example:
        >>> figure = linf_plugins.plot("radius", "linf_dist_tiny.e01_fmnist", limit=20, output="radius.pdf")
    """
    from .. import analysis

    figure = parsed("figure", figure, one_of(*FIGURES))
    chosen = Loading(**Loading.parse(with_data_dir(settings, data), "plot"))
    outputs = output if isinstance(output, list | tuple) else filter(None, [output])
    files = [parsed("output", file, figure_file) for file in outputs]
    several: list[Any] = list(models) if isinstance(models, list | tuple) else [models]
    with loaded(several, [checkpoint] * len(several), data, chosen) as opened:
        drawn = _drawn(figure, opened)
    for file in files:
        write_bytes(file, analysis.render(drawn, file.suffix[1:].lower()))
    return drawn
