"""`plot`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..data.opening import with_data
from ..evaluation import EvalConfig, Evaluator
from ..evaluation.models import load_models
from ..loading import LoadedModel, Model
from ..runs import check_outputs, output_file
from ..utils.errors import UsageError
from ..utils.files import write_bytes
from ..utils.values import as_list, one_of, parse_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = ("training", "radius", "examples", "pyramid", "attention", "fourier", "noise")
NOT_OF_FIGURES = ("audit", "corrupt", "severities")
_FORMATS = ("png", "svg", "pdf")


def figure_file(value: Any) -> Path:
    path = output_file(value)
    if path.suffix[1:].lower() not in _FORMATS:
        raise UsageError(f"expected a name that ends in {', '.join(_FORMATS)}")
    return path


def _drawn(figure: str, models: list[LoadedModel], evaluator: Evaluator) -> "Figure":
    from . import figures

    if figure == "training":
        return figures.training_curves(models)
    samples = [figures.Sample.of(evaluator, loaded, evaluator.config.limit) for loaded in models]
    radii = evaluator.config.radii(models[0].description.eps)
    if figure == "radius":
        return figures.radius_curves(samples, [eps for eps in radii if eps])
    if not all(sample.has_images for sample in samples):
        raise UsageError(f"the {figure} figure needs grey or RGB images in [0, 1]")
    if figure in ("examples", "pyramid"):
        if len(samples) > 1 or len(radii) > 1:
            raise UsageError(f"the {figure} figure shows one model, at one radius")
        if figure == "examples":
            return figures.adversarial_examples(samples[0], radii[0])
        return figures.pyramid_levels(samples[0])
    draw = {"attention": figures.attention_maps, "fourier": figures.fourier_maps, "noise": figures.noise_curves}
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
        figure: `training`, `radius`, `examples`, `pyramid`, `attention`, `fourier` or `noise`.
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
    from .figures import render

    figure = parse_value("figure", figure, one_of(*FIGURES))
    if unused := [name for name in NOT_OF_FIGURES if name in settings]:
        raise UsageError(f"plot: unknown key {unused[0]!r}")
    config = EvalConfig.from_keywords(with_data(settings, data), "plot")
    evaluator, files = Evaluator(config, data), [parse_value("output", file, figure_file) for file in as_list(output)]
    with load_models(as_list(models), checkpoint, config) as ready:
        check_outputs(files, evaluator.inputs(ready))
        drawn = _drawn(figure, ready, evaluator)
    for file in files:
        write_bytes(file, render(drawn, file.suffix[1:].lower()))
    return drawn
