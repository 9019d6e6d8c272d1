"""report.html: the tables, the figures and the command that made them."""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2

from ..evaluation import Evaluator, Results
from ..evaluation.cost import costs
from ..loading import LoadedModel
from ..runs import Run
from ..utils.files import write_text
from ..utils.options import as_flag
from .tables import Table

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)
_MAX_CLASSES_IN_A_MATRIX = 50


def _figures(models: Sequence[tuple[LoadedModel, Evaluator | None]], radii: Sequence[float]) -> dict[str, str]:
    """By their titles, as SVG in base 64. A model with no evaluator has no images to show."""
    from . import figures

    samples, drawn = [figures.Sample.of(evaluator, loaded) for loaded, evaluator in models if evaluator], {}
    if provable := [sample for sample in samples if not sample.loaded.why_not_certifiable]:
        drawn["Accuracy against radius"] = figures.radius_curves(provable, radii, attacked_radii=3)
    if trained := [loaded for loaded, _ in models if loaded.history]:
        drawn["Training"] = figures.training_curves(trained)
    if ordinary := [sample for sample in samples if sample.has_images and sample.loaded.why_not_certifiable]:
        drawn[f"A pyramid attack on {ordinary[0].label}"] = figures.pyramid_levels(ordinary[0])
    return {name: base64.b64encode(figures.render(figure, "svg")).decode() for name, figure in drawn.items()}


def _by_class(results: Results) -> dict[str, Any]:
    """The table by class, and the confusion matrix with a row for each true class."""
    confusion = results["confusion"]
    names = list(dict.fromkeys([*confusion, *(name for row in confusion.values() for name in row)]))
    shown = confusion if len(names) <= _MAX_CLASSES_IN_A_MATRIX else {}
    return {
        "model": results["model"],
        "eps": results["eps"],
        "rows": results.rows_by_class(),
        "names": names,
        "matrix": {label: [row.get(name, 0) for name in names] for label, row in shown.items()},
    }


def page(
    title: str, table: Table, models: Sequence[tuple[LoadedModel, Evaluator | None]], command: str, **details: Any
) -> str:
    radii = sorted({row["eps"] for row in table.rows if row["eps"] and not row.get("published")})
    return _TEMPLATES.get_template("report.html").render(
        title=title,
        table=table,
        by_class=[_by_class(Results(row)) for row in table.rows if "confusion" in row],
        figures=_figures(models, radii),
        command=command,
        details=details,
    )


def write_run_page(run: Run, loaded: LoadedModel, evaluator: Evaluator | None) -> None:
    results = run.results()
    table = Table.of([{**results, **costs(loaded), "model": loaded.label}])
    settings = {as_flag(name): value for name, value in results["settings"].items() if value is not None}
    classes = dict(enumerate(loaded.description.label_names or ()))
    text = page(loaded.label, table, [(loaded, evaluator)], run.command(), Classes=classes, Settings=settings)
    write_text(run.folder / "report.html", text)
