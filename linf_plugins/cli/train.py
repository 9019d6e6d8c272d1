"""Train a model, and evaluate it.

  linf train                                        a small ℓ∞-dist net, on the sample inside the package
  linf train --preset mnist-long                    see linf presets; a preset finds or downloads its data
  linf train --preset cifar10 --dry-run             what it would do, and how long it would take here
  linf train --data-dir FOLDER --eps 2/255          your own images
  linf train --seed 0 1 2 --experiment mine         three runs, and their mean ± deviation
  linf train --model vit_tiny_patch16_224 --adversary pyramid --data-dir FOLDER

Flags override the preset, and the preset overrides the defaults of the model's family. The defaults below are those
of linf train with no --model, and then those of an ordinary timm model where they differ. --dry-run prints the ones
that your run would use.
"""

import argparse
import os
from dataclasses import fields
from typing import Any

from ..data import SplitConfig
from ..training.config import AugmentationConfig, LoggingConfig, RunConfig, StartConfig
from ..training.methods import AdversaryConfig, CertifiedConfig, ClassificationConfig
from ..training.optimizers import OptimizerConfig
from ..training.presets import resolve
from ..training.results import SeedRuns
from ..training.train import train
from ..utils.values import ListOf, integer
from .flags import add_fields, add_flag
from .output import print_results, print_table

_GROUPS = {
    "data": SplitConfig,
    "model": StartConfig,
    "run": RunConfig,
    "logging": LoggingConfig,
    "optimiser": OptimizerConfig,
    "augmentation": AugmentationConfig,
    "certified training": CertifiedConfig,
    "ordinary and adversarial training": ClassificationConfig,
    "adversarial training": AdversaryConfig,
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "linf train [--preset NAME] [--resume [RUN]] [FLAG ...]"
    parser.add_argument("--preset", "--config", "-c", help="a name from linf presets, or a YAML file of flags")
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="RUN",
        help="go on with a run: this folder or checkpoint, OUTPUT/EXPERIMENT, or the last unfinished one",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan and a measured time, and write nothing")
    add_flag(parser, "--seed", parse=_seeds, help="one, or several for a run each (default: 42)")
    of_main_job = resolve(None, {}).as_dict()
    for title, group in _GROUPS.items():
        entries = (entry for entry in fields(group) if entry.name != "seed")
        add_fields(
            parser.add_argument_group(title),
            entries,
            of_main_job if group is not StartConfig else {},
            group is CertifiedConfig,
        )


def _seeds(words: Any) -> int | list[int]:
    seeds = ListOf(integer(0))(words)
    return seeds[0] if len(seeds) == 1 else seeds


_seeds.nargs = "+"  # type: ignore[attr-defined]


def run(flags: dict[str, Any], command: str) -> None:
    outcome = train(command=command, **flags)
    if os.environ.get("RANK", "0") != "0":
        return
    if flags.get("dry_run"):
        for name in ("model", "data", "schedule", "time"):
            print(f"{name.title()}: {outcome[name]}")
    elif isinstance(outcome, SeedRuns):
        cells = outcome.summary()
        print_table(["seeds", *cells], [[str(len(outcome)), *cells.values()]], outcome.results.title)
        print("Runs:", *(each.folder for each in outcome))
    else:
        print_results(str(outcome.folder), outcome.results)
        print(f"Report: {outcome.folder / 'report.html'}")
