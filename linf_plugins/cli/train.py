"""Train a model, and evaluate it.

With no flags, this trains a small ℓ∞-dist net on the Fashion-MNIST sample inside the package.
Flags override the preset, and the preset overrides the defaults of the model's family.
"""

import argparse
import ctypes
import platform
import re
import shlex
from dataclasses import fields
from pathlib import Path

from .. import report, training
from ..errors import UsageError
from ..evaluation import Protocol, Suite, load_subject
from ..runs import Run, write_text
from ..training.job import choose_device
from ..training.settings import FIELDS, GROUPS
from .flags import add_settings
from .output import print_results
from .plot import sample_of

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.usage = "linf train [--preset NAME] [--resume [RUN]] [FLAG ...]"
    parser.add_argument(
        "--preset", "--config", "-c", help=f"a YAML file of flags, or one of: {', '.join(training.preset_names())}"
    )
    parser.add_argument(
        "--resume",
        nargs="?",
        const="",
        metavar="RUN",
        help="go on with a run: this folder or checkpoint, OUTPUT/EXPERIMENT, or the last unfinished one",
    )
    for group in GROUPS:
        section = parser.add_argument_group(re.sub(r"\B([A-Z])", r" \1", group.__name__).lower())
        add_settings(section, *(entry.name for entry in fields(group)), with_defaults=False)


def _run_to_resume(given: str, settings: training.Settings) -> Run:
    if given:
        path = Path(given).expanduser()
        return Run(path.parent if path.is_file() else path)
    output = Path(settings.output).expanduser()
    if settings.experiment:
        return Run(output / settings.experiment)
    runs = [Run(path.parent) for path in sorted(output.glob("*/args.yaml"), key=lambda path: path.stat().st_mtime)]
    if not (unfinished := [run for run in runs if not run.finished]):
        raise UsageError(f"there is no unfinished run to resume in {output}")
    return unfinished[-1]


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and faulting them in again costs a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


def run(args: argparse.Namespace) -> None:
    _keep_freed_memory()
    flags = {name: value for name, value in vars(args).items() if name in FIELDS}
    settings = training.resolve(args.preset, flags)
    finished = (
        training.train(settings, shlex.join(args.command_line))
        if args.resume is None
        else training.resume(_run_to_resume(args.resume, settings), flags)
    )
    if finished:
        print_results(str(finished.folder), finished.results())
        if not (page := finished.folder / "report.html").exists():
            subject = load_subject(str(finished.folder), choose_device(settings.device))
            write_text(page, report.run_page(finished, subject, sample_of(subject, Suite(Protocol()))))
        print(f"Report: {page}")
