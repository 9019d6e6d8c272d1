"""The self-contained report.html of a run or a comparison."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import jinja2

from ..evaluation import Evaluation, Results, costs
from ..loading import LoadedModel
from ..runs import Run
from ..utils.files import write_text
from ..utils.options import as_flag
from .tables import Table

MAX_CONFUSION_CLASSES = 50

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)


@dataclass(frozen=True)
class PageEntry:
    """The models behind one row of the table."""

    label: str
    models: Sequence[LoadedModel]
    evaluations: Sequence[Evaluation]
    """The evaluations that produced the row. Empty if there are no images to draw figures from."""


def _draw_figures(entries: Sequence[PageEntry], radii: Sequence[float]) -> dict[str, str]:
    """Return each figure's title and its SVG in base 64."""
    from . import curves, images  # matplotlib is slow to import

    figures = {}
    series = [curves.Series(entry.label, entry.evaluations) for entry in entries if entry.evaluations]
    certifiable = [curve for curve in series if not curve.evaluations[0].loaded.why_not_certifiable]
    if certifiable:
        figures["Accuracy against radius"] = curves.radius_curves(certifiable, radii, sweep_attacks=False)
    trained = [(entry.label, entry.models) for entry in entries if entry.models[0].history]
    if trained:
        figures["Training"] = curves.training_curves(trained)
    for curve in series:
        evaluation = curve.evaluations[0]
        if evaluation.has_pixel_images and evaluation.loaded.why_not_certifiable:
            figures[f"A pyramid attack on {curve.label}"] = images.pyramid_levels(
                evaluation.sample(images.PYRAMID_CANDIDATES)
            )
            break
    return {title: base64.b64encode(curves.render(figure, "svg")).decode() for title, figure in figures.items()}


def _class_details(results: Results) -> dict[str, object]:
    """Return the per-class table, and the confusion matrix with a row for each true class."""
    confusion = results.get("confusion", {})  # a mean over seeds has none
    names = list(dict.fromkeys([*confusion, *(name for row in confusion.values() for name in row)]))
    shown = confusion if len(names) <= MAX_CONFUSION_CLASSES else {}
    return {
        "model": results["model"],
        "title": results.title,
        "rows": results.rows_by_class(),
        "names": names,
        "matrix": {label: [row.get(name, 0) for name in names] for label, row in shown.items()},
    }


def render_page(
    title: str,
    table: Table,
    entries: Sequence[PageEntry],
    command: str,
    details: Mapping[str, Mapping[str, object]] | None = None,
) -> str:
    """Return the HTML of a report. Each of `details` becomes a collapsed table under its title."""
    radii = sorted({row["eps"] for row in table.rows if row["eps"] and not row.get("published")})
    return _TEMPLATES.get_template("report.html").render(
        title=title,
        table=table,
        by_class=[_class_details(Results(row)) for row in table.rows if "per_class" in row],
        figures=_draw_figures(entries, radii),
        command=command,
        details=details or {},
    )


def write_run_page(run: Run, loaded: LoadedModel, evaluation: Evaluation | None) -> None:
    """Write a finished run's report.html. Without an evaluation, it has no figures that need images."""
    results = run.results()
    table = Table.from_results([{**results, **costs(loaded), "model": loaded.label}])
    entry = PageEntry(loaded.label, [loaded], [evaluation] if evaluation else [])
    details: dict[str, Mapping[str, object]] = {
        "Classes": {str(index): name for index, name in enumerate(loaded.description.label_names or ())},
        "Settings": {as_flag(name): value for name, value in results["settings"].items() if value is not None},
    }
    write_text(run.folder / "report.html", render_page(loaded.label, table, [entry], run.command(), details))
