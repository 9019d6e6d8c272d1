"""Evaluate several models, and put them in one table.

Where there is a radius, every attack runs by default. The table goes to the terminal, and with report.html to a folder
as CSV, JSON, Markdown and LaTeX.

  linf compare runs/a runs/b --published      two runs, beside the papers' figures
  linf compare runs/mine-* --group-seeds      one row of mean ± deviation
  linf compare --published cifar10            only the papers' figures
"""

import argparse
from dataclasses import fields
from typing import Any

from ..evaluation import EvalConfig
from ..evaluation.shifted import NAMED_SETS
from ..report.compare import TableConfig, compare
from ..report.formats import FORMATS
from ..runs import output_file
from .flags import add_fields, add_flag
from .output import print_table


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", default=[], metavar="MODEL", help="run folders, timm names or package.module:factory"
    )
    parser.add_argument(
        "--checkpoint", action="append", help="weights for the models that have none: once, or once for each"
    )
    add_fields(parser, (*fields(EvalConfig), *fields(TableConfig)))
    parser.add_argument(
        "--test-sets",
        nargs="+",
        metavar="NAME=FOLDER",
        help=f"a column for each; these names are read as in the pyramid paper: {', '.join(NAMED_SETS)}",
    )
    parser.add_argument(
        "--published",
        nargs="?",
        const=True,
        metavar="DATASET",
        help="add published figures for this dataset, by default the one that the data's name suggests",
    )
    parser.add_argument("--published-csv", nargs="+", metavar="FILE", help="more of them")
    parser.add_argument("--output", help="the folder; by default runs/compare-TIME")
    for name in FORMATS:
        add_flag(parser, f"--{name}", parse=output_file, metavar="FILE", help="also write the table here")


def run(flags: dict[str, Any], command: str) -> None:
    comparison = compare(command=command, **flags)
    table = comparison.table
    print_table(table.header, ([cell.replace(" [", "\n[") for cell in row] for row in table.cells()))
    print(table.caption)
    if comparison.folder:
        print(f"Written to {comparison.folder}")
