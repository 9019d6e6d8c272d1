"""Join certifiable models into one, whose logits are their mean."""

import argparse
from typing import Any

from ..ensembling import ensemble


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders or timm names")
    parser.add_argument("--output", required=True, metavar="FOLDER", help="a new folder to save it in")


def run(flags: dict[str, Any], command: str) -> None:
    ensemble(**flags)
    print(f"Written to {flags['output']}")
