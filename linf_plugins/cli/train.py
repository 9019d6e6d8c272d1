"""Train a model, and evaluate it.

  linf train                                        a small ℓ∞-dist net, on the packaged sample
  linf train --preset mnist-long                    see linf presets; a preset finds or downloads its data
  linf train --preset cifar10 --dry-run             what it would do, and how long it would take here
  linf train --data-dir FOLDER --eps 2/255          your own images
  linf train --seed 0 1 2 --experiment mine         three runs, and their mean
  linf train --sweep lr=0.02,0.05 p-end=100,300     a grid of runs, ranked on validation data
  linf train --model vit_tiny_patch16_224 --adversary pyramid --data-dir FOLDER

Flags override the preset, and the preset overrides the defaults of the model's family. Each flag below shows its
default in a run with no --model, and then the default for an ordinary timm model if that differs.
"""

import argparse
import os
from dataclasses import fields

from ..data import AugmentationConfig, SplitConfig
from ..training.config import ClassificationConfig, LoggingConfig, RunConfig, StartConfig
from ..training.methods.certified import CertifiedConfig
from ..training.methods.pyramid import AdversaryConfig
from ..training.optimizers import OptimizerConfig
from ..training.results import SeedRuns, SweepRuns
from ..training.settings import resolve
from ..training.train import train
from ..utils.options import Values
from ..utils.values import ListOf, integer
from .flags import add_fields, add_flag
from .output import print_comparison, print_results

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
        help="continue a run or a sweep: this folder, or else OUTPUT/EXPERIMENT, or else the last unfinished run",
    )
    parser.add_argument(
        "--sweep",
        nargs="+",
        action="extend",
        metavar="FLAG=A,B",
        help="train every combination of these values with every seed, such as lr=0.02,0.05 model-kwargs.width=64,128",
    )
    parser.add_argument("--dry-run", action="store_true", help="print the plan and a measured time, and write nothing")
    parser.add_argument("--quiet", action="store_true", help="print only the results")
    add_flag(parser, "--seed", parse=_parse_seeds, nargs="+", help="one seed, or several for a run each (default: 42)")

    # The help of the method and of the model's flags describes their defaults in words.
    default_run = resolve(None, {}).as_dict() | {"method": None}
    lse_run = resolve(None, {"relaxation": "lse"}).as_dict()  # the only kind of run that has a temperature
    default_run |= {name: lse_run[name] for name in ("temperature_start", "temperature_end")}
    for title, config in _GROUPS.items():
        entries = [entry for entry in fields(config) if entry.name != "seed"]
        defaults = {} if config is StartConfig else default_run
        add_fields(parser.add_argument_group(title), entries, defaults, certified_only=config is CertifiedConfig)


def _parse_seeds(words: list[str]) -> int | list[int]:
    seeds = ListOf(integer(0))(words)
    return seeds[0] if len(seeds) == 1 else seeds


def run(flags: Values, command: str) -> None:
    outcome = train(command=command, **flags)
    if os.environ.get("RANK", "0") != "0":
        return
    if isinstance(outcome, dict):  # a dry run
        for name in ("model", "data", "schedule", "time"):
            print(f"{name.title()}: {outcome[name]}")
    elif isinstance(outcome, SweepRuns):
        print_comparison(outcome.table)
        print(outcome.conclusion())
        print(f"Sweep: {outcome.folder}")
    elif isinstance(outcome, SeedRuns):
        print_comparison(outcome.table)
        print("Runs:", *(each.folder for each in outcome))
    else:
        print_results(str(outcome.folder), outcome.results)
        print(f"Report: {outcome.folder / 'report.html'}")
