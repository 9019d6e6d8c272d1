"""Try every kernel, two short runs and a proof under attack on this device."""

import argparse
from typing import Any

from ..bench import check
from ..runs import output_file
from ..training.presets import FLAGS
from .flags import add_fields, add_flag
from .output import print_table


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_fields(parser, [FLAGS["device"]])
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results here, for a bug report")


def run(flags: dict[str, Any], command: str) -> None:
    results = check(**flags)
    rows = [
        [name, "passed" if outcome["passed"] else "FAILED", f"{outcome['seconds']:.0f} s", outcome["detail"]]
        for name, outcome in results["checks"].items()
    ]
    print_table(["check", "", "time", ""], rows, results["machine"], justify="left")
    if not results["passed"]:
        raise FloatingPointError("a check failed; please report it, with the file from --json")
