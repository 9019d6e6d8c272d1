"""Measure clean, attacked, certified and corrupted accuracy.

Where there is a radius, the default attack is pgd, with relaxed for ℓ∞-dist nets. Misclassified and certified images
are not attacked. A killed evaluation goes on where it stopped.

  linf eval linf_dist_tiny.e01_fmnist                 packaged weights, on the packaged sample
  linf eval RUN --attacks autoattack --limit 1000     a run, on its own held-out images
  linf eval RUN --per-class --per-image images.csv    which classes fail, and which images
"""

import argparse
from dataclasses import fields
from typing import Any

from ..evaluation import EvalConfig, evaluate
from ..runs import output_file
from .flags import add_fields, add_flag
from .output import print_results


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder, a timm name, or package.module:factory")
    parser.add_argument("--checkpoint", help="weights for the model, in place of its own")
    add_fields(parser, fields(EvalConfig))
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results here")
    add_flag(parser, "--per-image", parse=output_file, metavar="FILE", help="write each image's verdicts here, as CSV")
    parser.add_argument("--per-class", action="store_true", help="print a row for each class")


def run(flags: dict[str, Any], command: str) -> None:
    per_class = flags.pop("per_class", False)
    results = evaluate(**flags)
    for at_radius in results if isinstance(results, list) else [results]:
        print_results(flags["model"], at_radius, per_class)
