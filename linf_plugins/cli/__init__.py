"""The `linf` command: flags in, tables out."""

import io
import shlex
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import UsageError
from ..evaluation import BrokenCertificate
from ..version import __version__
from . import bench, compare, eval, import_, plot, train
from .flags import Parser

__all__ = ["main"]

_STATUS = {BrokenCertificate: 3, FloatingPointError: 1, OSError: 2, UsageError: 2, torch.OutOfMemoryError: 2}
"""What gets one line, and its exit status. Any other exception is a bug, and keeps its traceback."""


def _say(kind: str, message: Any) -> None:
    print(f"linf: {kind}:", " ".join(str(message).split()), file=sys.stderr)


def _parser() -> Parser:
    parser = Parser(prog="linf", description="Certified ℓ∞-dist nets and pyramid adversarial training.")
    parser.add_argument("--version", action="version", version=f"linf-plugins {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, eval, compare, plot, import_, bench):
        name = command.__name__.rpartition(".")[2].removesuffix("_")
        summary = str(command.__doc__).splitlines()[0]
        subparser = commands.add_parser(name, help=summary, description=command.__doc__)
        command.add_flags(subparser)
        subparser.set_defaults(_run=command.run, _parser=subparser)
    return parser


def _run(words: list[str]) -> None:
    args, unknown = _parser().parse_known_args(words)
    given = vars(args)
    run, parser = given.pop("_run"), given.pop("_parser")
    if unknown:
        parser.reject(unknown[0])
    run(given, shlex.join(["linf", *words]))


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every locale has ε and ∞
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            _run(list(sys.argv[1:] if argv is None else argv))
    except KeyboardInterrupt:
        return 130
    except tuple(_STATUS) as error:
        _say("error", error)
        return next(status for kind, status in _STATUS.items() if isinstance(error, kind))
    return 0
