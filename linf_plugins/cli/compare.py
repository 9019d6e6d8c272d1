"""Evaluate several models, and put them in one table.

The table goes to the terminal, and with report.html to a folder as CSV, JSON, Markdown and LaTeX.
"""

import argparse
import math
import shlex
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .. import report
from ..certification import is_certifiable
from ..data.corruptions import stored_corruptions
from ..errors import UsageError
from ..evaluation import Subject, costs, has_relaxation
from ..evaluation.published import guess_dataset, published_figures
from ..runs import Run, write_text
from .eval import add_model_flags, add_protocol_flags, evaluation_from, subject_from
from .flags import add_flag, output_file
from .output import print_table
from .plot import sample_of


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders or timm names")
    add_model_flags(parser)
    add_protocol_flags(parser, "all, where there is a radius")
    parser.add_argument(
        "--published",
        nargs="?",
        const="",
        metavar="DATASET",
        help="add published figures for this dataset, by default the one that the data's name suggests",
    )
    parser.add_argument("--published-csv", nargs="+", type=Path, default=[], metavar="FILE", help="more of them")
    parser.add_argument("--output", type=Path, help="the folder; by default runs/compare-TIME")
    for name in report.FORMATS:
        add_flag(parser, f"--{name}", parse=output_file, metavar="FILE", help="also write the table here")


def _shared_radius(subjects: Sequence[Subject]) -> float | None:
    radii = sorted({subject.eps for subject in subjects if subject.eps is not None})
    if radii and not math.isclose(radii[0], radii[-1]):
        raise UsageError(
            f"the models were made for different radii, {radii[0]:.4g} and {radii[-1]:.4g}; choose one with --eps"
        )
    return radii[0] if radii else None


def _published(args: argparse.Namespace, subjects: Sequence[Subject], eps: float | None) -> list[dict[str, Any]]:
    if args.published is None and not args.published_csv:
        return []
    if eps is None:
        raise UsageError("published figures need a radius: give --eps")
    data = vars(args) if args.data_dir or args.dataset or not subjects[0].run else subjects[0].run.args()
    dataset = args.published or guess_dataset(data["data_dir"], data["dataset"])
    if not (rows := published_figures(dataset, eps, args.published_csv)):
        print(f"There are no published figures for {dataset} at eps {eps:.4g}.", file=sys.stderr)
    return rows


def run(args: argparse.Namespace) -> None:
    subjects = [subject_from(args, name) for name in args.models]
    eps = _shared_radius(subjects) if args.eps is None else args.eps
    published = _published(args, subjects, eps)
    folder = (args.output or Path("runs", f"compare-{time.strftime('%Y%m%d-%H%M%S')}")).expanduser()
    if Run(folder).started or folder.is_file():
        raise UsageError(f"--output {folder} is a file or a run, which would be overwritten")
    if args.audit and not any(is_certifiable(subject.model) for subject in subjects):
        raise UsageError("--audit checks certificates, and none of these models has any")
    stored = bool(stored_corruptions(args.data_dir))
    attacks = args.attacks or ["pgd", "relaxed", "autoattack"] * (eps is not None and not stored)
    suites = [
        evaluation_from(
            args,
            eps,
            [name for name in attacks if name != "relaxed" or has_relaxation(subject.model)],
            args.audit and is_certifiable(subject.model),
        )
        for subject in subjects
    ]
    # Opening every model's data first finds a mistake before hours of attacks, not after.
    samples = [] if stored else [sample_of(subject, suite) for subject, suite in zip(subjects, suites, strict=True)]
    folder.mkdir(parents=True, exist_ok=True)
    labels = [subject.label for subject in subjects]
    rows = [
        {
            **suite.run(subject)[0],
            **costs(subject),
            "model": subject.label if labels.count(subject.label) == 1 else subject.name,
        }
        for subject, suite in zip(subjects, suites, strict=True)
    ]
    table = report.Table.of(rows + published)
    print_table(table.header, table.cells(), table.caption)
    for name, (extension, writer) in report.FORMATS.items():
        for path in filter(None, (folder / f"comparison.{extension}", getattr(args, name))):
            write_text(path, writer(table))
    write_text(folder / "report.html", report.comparison_page(table, samples, shlex.join(args.command_line)))
    for suite in suites:
        suite.discard_journals()
    print(f"Written to {folder}")
