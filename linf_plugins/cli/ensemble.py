"""Join certifiable models into one, whose logits are their mean or median."""

import argparse
from typing import Any

from ..ensembling import ensemble


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders or timm names")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new folder to save it in")
    parser.add_argument("--median", action="store_true", help="take each class's median, which certifies more")
    parser.add_argument(
        "--data-dir", dest="data", metavar="DIR", help="training data, for the median; by default the first run's own"
    )


def run(flags: dict[str, Any], command: str) -> None:
    ensemble(**flags)
    print(f"Written to {flags['output']}")
