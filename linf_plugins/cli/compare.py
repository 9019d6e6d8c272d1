"""Evaluate several models, and put them in one table.

Where there is a radius, every attack runs by default. The table goes to the terminal, and with report.html to a folder
as CSV, JSON, Markdown and LaTeX.
"""

import argparse
from dataclasses import fields
from typing import Any

from .. import api
from ..api.comparing import FORMATS
from ..api.evaluation_settings import Measuring, Tabulating, output_file
from ..evaluation.named_sets import NAMED_SETS
from .flags import add_fields, add_flag
from .output import print_tables, tables_that_fit

_MOST_TABLES = 2


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders, timm names or package.module:factory")
    parser.add_argument(
        "--checkpoint", action="append", help="weights for the models that are not folders: once, or once for each"
    )
    add_fields(parser, (*fields(Measuring), *fields(Tabulating)))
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
    from .. import report  # it brings matplotlib, which other commands need not wait for

    rows = api.compare(command=command, **flags)
    table = report.Table(rows, rows.columns)
    for shown in (table, table.without_intervals()):
        if len(parts := tables_that_fit(shown.header, shown.cells(), len(shown.leading))) <= _MOST_TABLES:
            break
    print_tables(shown.caption, parts)
    print(f"Written to {rows.folder}")
