"""Check the kernels, then time them and whole steps beside their peers.

Each time is a median. Run nothing else meanwhile.
"""

import argparse
from typing import Any

from ..bench.benchmark import PARTS, benchmark
from ..runs import output_file
from ..training.presets import FLAGS
from ..utils.values import integer
from .flags import add_fields, add_flag
from .output import print_table


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "parts", nargs="*", default=[], metavar="PART", help=f"any of {', '.join(PARTS)}; by default all"
    )
    add_fields(parser, [FLAGS["device"]])
    add_flag(parser, "--threads", parse=integer(1), help="by default torch's")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results here")


def _cell(value: str | float | None) -> str:
    if value is None:
        return "–"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_part(part: dict[str, Any]) -> None:
    rows = part["rows"]
    columns = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    print_table(columns, ([_cell(row[key]) for key in columns] for row in rows), part["title"])
    print()


def run(flags: dict[str, Any], command: str) -> None:
    results = benchmark(on_part=print_part, **flags)
    print(f"{results['machine']}. The kernels agree with the float64 reference.")
