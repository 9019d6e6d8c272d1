"""Measure clean, attacked, certified and corrupted accuracy.

Where there is a radius, the default attack is pgd, with relaxed for ℓ∞-dist nets. Misclassified and certified images
are not attacked. A killed evaluation goes on where it stopped.
"""

import argparse
from dataclasses import fields
from typing import Any

from .. import api
from ..api.evaluation_settings import Measuring, output_file
from .flags import add_fields, add_flag
from .output import print_results


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder, a timm name, or package.module:factory")
    parser.add_argument("--checkpoint", help="weights for the model, in place of its own")
    add_fields(parser, fields(Measuring))
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results here")
    add_flag(parser, "--per-image", parse=output_file, metavar="FILE", help="write each image's verdicts here, as CSV")


def run(flags: dict[str, Any], command: str) -> None:
    results = api.evaluate(**flags)
    for at_radius in results if isinstance(results, list) else [results]:
        print_results(flags["model"], at_radius)
