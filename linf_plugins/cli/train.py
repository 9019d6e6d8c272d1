"""Train a model, and evaluate it.

With no flags, this trains a small ℓ∞-dist net on the Fashion-MNIST sample inside the package.
Flags override the preset, and the preset overrides the defaults of the model's family.
"""

import argparse
import ctypes
import os
import platform
import re
from dataclasses import asdict, fields
from typing import Any

from .. import api, training
from ..training.settings import GROUPS
from .flags import add_fields
from .output import print_results

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "linf train [--preset NAME] [--resume [RUN]] [FLAG ...]"
    parser.add_argument(
        "--preset", "--config", "-c", help=f"a YAML file of flags, or one of: {', '.join(training.preset_names())}"
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="RUN",
        help="go on with a run: this folder or checkpoint, OUTPUT/EXPERIMENT, or the last unfinished one",
    )
    of_distance_nets = asdict(training.resolve(None, {"model": "linf_dist_tiny"}))
    for group in GROUPS:
        section = parser.add_argument_group(re.sub(r"\B([A-Z])", r" \1", group.__name__).lower())
        add_fields(section, fields(group), of_distance_nets)


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and faulting them in again costs a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def run(flags: dict[str, Any], command: str) -> None:
    _keep_freed_memory()
    finished = api.train(command=command, **flags)
    if os.environ.get("RANK", "0") == "0":
        print_results(str(finished.folder), finished.results)
        print(f"Report: {finished.folder / 'report.html'}")
