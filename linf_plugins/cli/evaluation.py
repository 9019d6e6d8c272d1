"""Commands that evaluate models and report the results."""

import argparse
from dataclasses import fields
from typing import Any

from ..evaluation import NAMED_SETS, EvalConfig, evaluate
from ..report.compare import TableConfig, compare
from ..report.plot import FIGURES, UNUSED_SETTINGS, figure_file, plot
from ..report.rows import RowConfig
from ..report.tables import FORMATS
from ..runs import output_file
from ..utils.values import ListOf, as_list
from .flags import add_fields, add_flag
from .output import print_comparison, print_results


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a run folder, a timm name, or package.module:factory")
    parser.add_argument("--checkpoint", help="a file of weights to load into the model")
    add_fields(parser, fields(EvalConfig))
    add_flag(parser, "--json", parse=output_file, metavar="FILE", help="write the results to this file")
    add_flag(parser, "--per-image", parse=output_file, metavar="FILE", help="write each image's verdicts to this CSV")
    parser.add_argument("--per-class", action="store_true", help="print a row for each class")


def run_eval(flags: dict[str, Any], command: str) -> None:
    """Measure clean, attacked, certified and corrupted accuracy.

    If the model records a radius or --eps gives one, the pgd attack runs by default, and also the relaxed attack for
    ℓ∞-dist nets. An interrupted evaluation resumes where it stopped.

      linf eval linf_dist_tiny.e01_fmnist                 packaged weights, on the packaged sample
      linf eval RUN --attacks autoattack --limit 1000     a run, on its own held-out images
      linf eval RUN --per-class --per-image images.csv    which classes fail, and which images
    """
    per_class = flags.pop("per_class", False)
    results = evaluate(**flags)
    for results_at_radius in as_list(results):
        print_results(flags["model"], results_at_radius, per_class)


def add_compare_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models", nargs="*", default=[], metavar="MODEL", help="run folders, timm names or package.module:factory"
    )
    parser.add_argument(
        "--checkpoint", action="append", help="weights for models that have none; give one file, or one per model"
    )
    parser.add_argument(
        "--baseline",
        metavar="MODEL",
        help="one of the models, or a row's name; show every other row's paired difference from it",
    )
    add_fields(parser, (*fields(EvalConfig), *fields(TableConfig)))
    parser.add_argument(
        "--test-sets",
        nargs="+",
        metavar="NAME=FOLDER",
        help=f"add a column for each test set; these names are read as in the pyramid paper: {', '.join(NAMED_SETS)}",
    )
    parser.add_argument(
        "--published",
        nargs="?",
        const=True,
        metavar="DATASET",
        help="add published figures for this dataset; by default it is inferred from the name of the data",
    )
    parser.add_argument("--published-csv", nargs="+", metavar="FILE", help="add the published figures in these files")
    parser.add_argument("--output", help="the folder to write to; by default runs/compare-TIME")
    for name in FORMATS:
        add_flag(parser, f"--{name}", parse=output_file, metavar="FILE", help="also write the table to this file")


def run_compare(flags: dict[str, Any], command: str) -> None:
    """Evaluate several models, and compare them in one table.

    If there is a radius, every attack runs by default. The table is printed, and written to a folder as CSV, JSON,
    Markdown and LaTeX, together with report.html.

      linf compare runs/a-? runs/b-? --group-seeds --baseline runs/a-0    is b better than a?
      linf compare runs/a runs/b --published                              two runs, beside the papers' figures
      linf compare --published cifar10                                    only the papers' figures
    """
    comparison = compare(command=command, **flags)
    print_comparison(comparison.table)
    if comparison.folder:
        print(f"Written to {comparison.folder}")


def add_plot_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("figure", choices=FIGURES)
    parser.add_argument("models", nargs="+", metavar="MODEL", help="run folders, timm names or package.module:factory")
    parser.add_argument("--checkpoint", help="a file of weights to load into the model")
    add_fields(parser, (entry for entry in fields(EvalConfig) if entry.name not in UNUSED_SETTINGS))
    add_fields(parser, fields(RowConfig))
    help = "the PNG, SVG or PDF files to write; by default FIGURE.png"
    add_flag(parser, "--output", "-o", parse=ListOf(figure_file), metavar="FILE", help=help)


def run_plot(flags: dict[str, Any], command: str) -> None:
    """Draw a figure.

    radius      certified and attacked accuracy against radius
    examples    images and their adversarial examples, with predictions and certified radii
    training    loss, accuracy and p by epoch
    pyramid     images, each level of their pyramid perturbation, and the result
    attention   a ViT's attention maps, for single images and averaged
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
