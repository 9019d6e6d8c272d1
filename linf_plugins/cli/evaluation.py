"""Commands that evaluate models and report the results."""

import argparse
from dataclasses import fields
from typing import Any

from ..evaluation import EvalConfig, evaluate
from ..evaluation.shifted import NAMED_SETS
from ..report.compare import TableConfig, compare
from ..report.formats import FORMATS
from ..report.plot import FIGURES, NOT_OF_FIGURES, figure_file, plot
from ..runs import output_file
from ..utils.values import ListOf
from .flags import add_fields, add_flag
from .output import print_results, print_table


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder, a timm name, or package.module:factory")
    parser.add_argument("--checkpoint", help="weights for the model, in place of its own")
    add_fields(parser, fields(EvalConfig))
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results here")
    add_flag(parser, "--per-image", parse=output_file, metavar="FILE", help="write each image's verdicts here, as CSV")
    parser.add_argument("--per-class", action="store_true", help="print a row for each class")


def run_eval(flags: dict[str, Any], command: str) -> None:
    """Measure clean, attacked, certified and corrupted accuracy.

    Where there is a radius, the default attack is pgd, with relaxed for ℓ∞-dist nets. Misclassified and certified
    images are not attacked. A killed evaluation goes on where it stopped.

      linf eval linf_dist_tiny.e01_fmnist                 packaged weights, on the packaged sample
      linf eval RUN --attacks autoattack --limit 1000     a run, on its own held-out images
      linf eval RUN --per-class --per-image images.csv    which classes fail, and which images
    """
    per_class = flags.pop("per_class", False)
    results = evaluate(**flags)
    for at_radius in results if isinstance(results, list) else [results]:
        print_results(flags["model"], at_radius, per_class)


def add_compare_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", default=[], metavar="MODEL", help="run folders, timm names or package.module:factory"
    )
    parser.add_argument(
        "--checkpoint", action="append", help="weights for the models that have none: once, or once for each"
    )
    add_fields(parser, (*fields(EvalConfig), *fields(TableConfig)))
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


def run_compare(flags: dict[str, Any], command: str) -> None:
    """Evaluate several models, and put them in one table.

    Where there is a radius, every attack runs by default. The table goes to the terminal, and with report.html to a
    folder as CSV, JSON, Markdown and LaTeX.

      linf compare runs/a runs/b --published      two runs, beside the papers' figures
      linf compare runs/mine-* --group-seeds      one row of mean ± deviation
      linf compare --published cifar10            only the papers' figures
    """
    comparison = compare(command=command, **flags)
    table = comparison.table
    print_table(table.header, ([cell.replace(" [", "\n[") for cell in row] for row in table.cells()))
    print(table.caption)
    if comparison.folder:
        print(f"Written to {comparison.folder}")


def add_plot_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("figure", choices=FIGURES)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders, timm names or package.module:factory")
    parser.add_argument("--checkpoint", help="weights for the model, in place of its own")
    add_fields(parser, (entry for entry in fields(EvalConfig) if entry.name not in NOT_OF_FIGURES))
    help = "PNG, SVG or PDF files; by default FIGURE.png"
    add_flag(parser, "--output", "-o", parse=ListOf(figure_file), metavar="FILE", help=help)


def run_plot(flags: dict[str, Any], command: str) -> None:
    """Draw a figure.

    radius      certified and attacked accuracy against radius
    examples    images, their adversarial twins, predictions and radii
    training    loss, accuracy and p
    pyramid     an image, each level and the result
    attention   a ViT's attention, single and averaged
    fourier     the spectra of pixel and pyramid perturbations
    noise       accuracy under low-pass and high-pass noise
    """
    files = flags.setdefault("output", [f"{flags['figure']}.png"])
    plot(**flags)
    for file in files:
        print(f"Written to {file}")


# The docstring of each `run_` function is the command's help text.
COMMANDS = {
    "eval": (add_eval_flags, run_eval),
    "compare": (add_compare_flags, run_compare),
    "plot": (add_plot_flags, run_plot),
}
