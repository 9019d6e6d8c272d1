"""The `plot` function, which draws a figure of one or more models."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from ..data import with_data
from ..evaluation import EvalConfig, Evaluation, input_paths, load_models
from ..loading import LoadedModel, Model
from ..runs import check_outputs, output_file
from ..utils.errors import UsageError
from ..utils.files import write_bytes
from ..utils.keywords import PlotSettings
from ..utils.options import as_flag
from ..utils.values import as_list, one_of, parse_value
from .rows import Group, RowConfig, check_same_images, group_models

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FIGURES = ("training", "radius", "examples", "pyramid", "attention", "fourier", "noise")
UNUSED_SETTINGS = ("audit", "corrupt", "severities")
"""The evaluation settings that no figure uses."""
_ATTACK_SETTINGS = ("attacks", "pgd_steps", "pgd_restarts")
_FILE_FORMATS = ("png", "svg", "pdf")


def figure_file(value: object) -> Path:
    """Parse the path of a figure to write."""
    path = output_file(value)
    if path.suffix[1:].lower() not in _FILE_FORMATS:
        raise UsageError(f"expected a name that ends in {', '.join(_FILE_FORMATS)}")
    return path


def _draw(figure: str, models: list[LoadedModel], groups: list[Group], data: object, config: EvalConfig) -> "Figure":
    from . import curves, images  # matplotlib is slow to import

    if figure == "training":
        return curves.training_curves([(group.label, [models[index] for index in group.members]) for group in groups])
    radii = config.radii(models[0].description.eps)
    if figure in ("examples", "pyramid") and (len(models) > 1 or len(radii) > 1):
        raise UsageError(f"the {figure} figure shows one model at one radius")

    evaluations = Evaluation.bind_all(models, data, config)
    series = []
    for group in groups:
        members = [evaluations[index] for index in group.members]
        check_same_images(members, "--group-seeds")
        series.append(curves.Series(group.label, members, config.limit))
    if figure == "radius":
        return curves.radius_curves(series, [eps for eps in radii if eps], sweep_attacks=True)
    if not all(evaluation.has_pixel_images for evaluation in evaluations):
        raise UsageError(f"the {figure} figure needs grey or RGB images in [0, 1]")
    if figure == "examples":
        return images.adversarial_examples(series[0], radii[0])
    if figure == "pyramid":
        return images.pyramid_levels(series[0].samples[0])
    if figure == "attention":
        check_same_images(evaluations, "the attention figure")
        return images.attention_maps(series)
    if figure == "fourier":
        return images.fourier_maps(series)
    return curves.noise_curves(series)


def plot(
    figure: str,
    models: Model | Sequence[Model],
    data: object = None,
    *,
    checkpoint: str | os.PathLike | None = None,
    output: str | os.PathLike | Sequence[str | os.PathLike] | None = None,
    **settings: Unpack[PlotSettings],
) -> "Figure":
    """Draw a figure, as `linf plot` does.

    Args:
        figure: `training`, `radius`, `examples`, `pyramid`, `attention`, `fourier` or `noise`.
        models: One model or several, each in any form that `evaluate` accepts.
        data: The images, as for `evaluate`.
        checkpoint: A file of weights, as for `evaluate`.
        output: One or more PNG, SVG or PDF files to write.
        **settings: Any other flag of `linf plot`. `group_seeds` averages the runs that differ only in their seed,
            and `labels` names the curves.

    Returns:
        The matplotlib figure.

    Examples:
        >>> figure = linf_plugins.plot("radius", "linf_dist_tiny.e01_fmnist", limit=20, output="radius.pdf")
    """
    from .curves import render

    figure = parse_value("figure", figure, one_of(*FIGURES))
    for name in settings:
        if name in UNUSED_SETTINGS:
            raise UsageError(f"plot: unknown key {name!r}")
        if name in _ATTACK_SETTINGS and figure not in ("radius", "examples"):
            raise UsageError(f"{as_flag(name)} applies only to the radius and examples figures")
    row_config = RowConfig.from_mapping(settings)
    evaluation_settings = {name: value for name, value in settings.items() if name not in RowConfig.flags()}
    config = EvalConfig.from_keywords(with_data(evaluation_settings, data), "plot")
    files = [parse_value("output", file, figure_file) for file in as_list(output)]
    with load_models(as_list(models), checkpoint, config) as loaded_models:
        check_outputs(files, input_paths(config, loaded_models))
        drawn = _draw(figure, loaded_models, group_models(loaded_models, row_config), data, config)
    for file in files:
        write_bytes(file, render(drawn, file.suffix[1:].lower()))
    return drawn
