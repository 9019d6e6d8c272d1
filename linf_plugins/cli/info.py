"""Commands that describe the installation: its presets, its correctness and its speed."""

import argparse
from typing import Any

from ..bench import check
from ..bench.benchmark import PARTS, benchmark
from ..evaluation.results import radius_text
from ..runs import output_file
from ..training.settings import FLAGS, presets
from ..utils.values import integer
from .flags import add_fields, add_flag
from .output import print_table


def add_presets_flags(parser: argparse.ArgumentParser) -> None:
    """Add nothing, because this command has no flags of its own."""


def run_presets(flags: dict[str, Any], command: str) -> None:
    """List the presets, with the accuracy to expect from each and its source."""
    rows = [
        [
            row["name"],
            row["dataset"],
            row["model"],
            radius_text(row["eps"]) if row["eps"] else "–",
            f"{row['epochs']:,}",
            row["expect"] or "not reported",
        ]
        for row in presets()
    ]
    print_table(["preset", "data", "model", "ε", "epochs", "expected accuracy, %"], rows, justify="left")


def add_check_flags(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, [FLAGS["device"]])
    add_flag(
        parser, "--json", parse=output_file, metavar="FILE", help="write the results to this file, for a bug report"
    )


def run_check(flags: dict[str, Any], command: str) -> None:
    """Test this device: run every kernel, train briefly, and attack some certified images."""
    results = check(**flags)
    rows = [
        [name, "passed" if outcome["passed"] else "FAILED", f"{outcome['seconds']:.0f} s", outcome["detail"]]
        for name, outcome in results["checks"].items()
    ]
    print_table(["check", "", "time", ""], rows, results["machine"], justify="left")
    if not results["passed"]:
        raise FloatingPointError("a check failed; please report it, with the file from --json")


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "parts", nargs="*", default=[], metavar="PART", help=f"any of {', '.join(PARTS)}; by default all"
    )
    add_fields(parser, [FLAGS["device"]])
    add_flag(parser, "--threads", parse=integer(1), help="the number of CPU threads; by default torch's")
    parser.add_argument("--quick", action="store_true", help="use tiny sizes, to test that the benchmark runs")
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results to this file")


def _format_cell(value: str | float | None) -> str:
    if value is None:
        return "–"
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def print_part(part: dict[str, Any]) -> None:
    """Print one part of a benchmark as a table, leaving out empty columns."""
    rows = part["rows"]
    columns = [key for key in rows[0] if any(row[key] is not None for row in rows)]
    print_table(columns, ([_format_cell(row[key]) for key in columns] for row in rows), part["title"])
    print()


def run_bench(flags: dict[str, Any], command: str) -> None:
    """Check the kernels, then time them and whole training steps against alternatives.

    Each time is a median. Keep the machine otherwise idle while it runs.
    """
    results = benchmark(on_part=print_part, **flags)
    print(f"{results['machine']}. The kernels agree with the float64 reference.")


# The docstring of each `run_` function is the command's help text.
COMMANDS = {
    "presets": (add_presets_flags, run_presets),
    "check": (add_check_flags, run_check),
    "bench": (add_bench_flags, run_bench),
}
