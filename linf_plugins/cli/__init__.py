"""The `linf` command: flags in, tables out."""

import argparse
import gc
import inspect
import io
import shlex
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..evaluation import BrokenCertificate
from ..utils.errors import UsageError
from ..utils.system import keep_freed_memory
from ..version import __version__
from . import evaluation, info, models, train
from .flags import Parser, with_radii_joined

__all__ = ["main", "parse_flags"]

_STATUS = {BrokenCertificate: 3, FloatingPointError: 1, OSError: 2, UsageError: 2, torch.OutOfMemoryError: 2}
"""What gets one line, and its exit status. Any other exception is a bug, and keeps its traceback."""


def _say(kind: str, message: Any) -> None:
    print(f"linf: {kind}:", " ".join(str(message).split()), file=sys.stderr)


def _build_parser(selected: str | None) -> Parser:
    """Return a parser that lists every command, but has only the flags of the selected one."""
    parser = Parser(prog="linf", description="Certified ℓ∞-dist nets and pyramid adversarial training.")
    parser.add_argument("--version", action="version", version=f"linf-plugins {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {"train": (train.add_flags, train.run), **evaluation.COMMANDS, **models.COMMANDS, **info.COMMANDS}
    for name, (add_flags, run) in commands.items():
        description = inspect.getdoc(run) or inspect.getdoc(inspect.getmodule(run)) or ""
        subparser = subparsers.add_parser(
            name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == selected:
            add_flags(subparser)
        subparser.set_defaults(_run=run, _parser=subparser)
    return parser


def _parsed(words: Sequence[str]) -> tuple[Callable[[dict[str, Any], str], None], dict[str, Any]]:
    args, unknown = _build_parser(words[0] if words else None).parse_known_args(with_radii_joined(words))
    flags = vars(args)
    run, parser = flags.pop("_run"), flags.pop("_parser")
    if unknown:
        parser.reject(unknown[0])
    return run, flags


def parse_flags(argv: Sequence[str]) -> dict[str, Any]:
    """A command line as the keywords of its Python call, for a script that passes its own flags on.

    Args:
        argv: The command's name, and then its arguments. A flag that is not typed is left out.

    Example:
        >>> linf_plugins.parse_flags(["train", "--eps", "1/4", "-b", "64"])
        {'eps': 0.25, 'batch_size': 64}
    """
    return _parsed(argv)[1]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `linf` command, and return its exit status.

    Args:
        argv: The command's name, and then its arguments. By default the program's own.

    Example:
        >>> linf_plugins.main(["train", "--epochs", "0"])
        2
    """
    if argv is None:  # the process is ours, and its modules stay to the end, so the collector need not walk them
        gc.freeze()
    keep_freed_memory()
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every locale has ε and ∞
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            run, flags = _parsed(words)
            run(flags, shlex.join(["linf", *words]))
    except KeyboardInterrupt:
        return 130
    except tuple(_STATUS) as error:
        _say("error", error)
        return next(status for kind, status in _STATUS.items() if isinstance(error, kind))
    return 0
