"""report.html: the table, the figures and the command that made them."""

import base64
from collections.abc import Sequence
from typing import Any

import jinja2
from matplotlib.figure import Figure

from .. import analysis
from ..certification import is_certifiable
from ..evaluation import Subject, costs
from ..runs import Run
from .table import Table

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
)


def _figures(samples: Sequence[analysis.Sample], radii: Sequence[float]) -> dict[str, Figure]:
    figures = {}
    if certifiable := [sample for sample in samples if is_certifiable(sample.model)]:
        figures["Certified accuracy against radius"] = analysis.radius_curves(certifiable, radii)
    if trained := [sample.subject for sample in samples if sample.subject.history]:
        figures["Training"] = analysis.training_curves(trained)
    if ordinary := [sample for sample in samples if sample.has_images and not is_certifiable(sample.model)]:
        figures[f"A pyramid attack on {ordinary[0].label}"] = analysis.pyramid_levels(ordinary[0])
    return figures


def _page(title: str, table: Table, samples: Sequence[analysis.Sample], command: str, **details: Any) -> str:
    radii = sorted({row["eps"] for row in table.rows if row["eps"] and not row.get("published")})
    figures = {
        name: base64.b64encode(analysis.render(figure, "svg")).decode()
        for name, figure in _figures(samples, radii).items()
    }
    return _TEMPLATES.get_template("report.html").render(
        title=title, table=table, figures=figures, command=command, details=details
    )


def run_page(run: Run, subject: Subject, sample: analysis.Sample | None) -> str:
    results = run.results()
    table = Table.of([{**results, **costs(subject), "model": subject.label, "dataset": subject.record.data_name}])
    classes = dict(enumerate(subject.label_names))
    settings = {
        f"--{name.replace('_', '-')}": value for name, value in results["settings"].items() if value is not None
    }
    return _page(subject.label, table, [sample] if sample else [], run.command(), Classes=classes, Settings=settings)


def comparison_page(table: Table, samples: Sequence[analysis.Sample], command: str) -> str:
    return _page("Comparison", table, samples, command)
