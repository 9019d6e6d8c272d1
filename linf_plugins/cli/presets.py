"""List the presets, with the figure to expect from each, and whose it is."""

import argparse
from typing import Any

from ..evaluation.results import radius_text
from ..training.presets import presets
from .output import print_table


def add_flags(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(flags: dict[str, Any], command: str) -> None:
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
    print_table(["preset", "data", "model", "ε", "epochs", "accuracy to expect, %"], rows, justify="left")
