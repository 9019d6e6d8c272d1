"""Draw a figure.

radius      certified and attacked accuracy against radius
examples    images, their adversarial twins, predictions and radii
training    loss, accuracy and p
pyramid     an image, each level and the result
attention   a ViT's attention, single and averaged
fourier     the spectra of pixel and pyramid perturbations
noise       accuracy under low-pass and high-pass noise
"""

import argparse
from dataclasses import fields
from typing import Any

from ..evaluation import EvalConfig
from ..report.plot import FIGURES, NOT_OF_FIGURES, figure_file, plot
from ..utils.values import ListOf
from .flags import add_fields, add_flag


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("figure", choices=FIGURES)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders, timm names or package.module:factory")
    parser.add_argument("--checkpoint", help="weights for the model, in place of its own")
    add_fields(parser, (entry for entry in fields(EvalConfig) if entry.name not in NOT_OF_FIGURES))
    help = "PNG, SVG or PDF files; by default FIGURE.png"
    add_flag(parser, "--output", "-o", parse=ListOf(figure_file), metavar="FILE", help=help)


def run(flags: dict[str, Any], command: str) -> None:
    files = flags.setdefault("output", [f"{flags['figure']}.png"])
    plot(**flags)
    for file in files:
        print(f"Written to {file}")
