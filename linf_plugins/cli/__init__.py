"""The `linf` command, which parses arguments, calls the library and prints the results."""

import argparse
import gc
import inspect
import io
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..evaluation import BrokenCertificate
from ..utils.errors import UsageError
from ..utils.system import import_plugins, keep_freed_memory
from ..version import __version__
from . import evaluation, info, models, train
from .flags import Parser, with_radii_joined

__all__ = ["main", "parse_flags"]

Flags = dict[str, Any]
RunCommand = Callable[[Flags, str], None]

_EXIT_STATUS = {BrokenCertificate: 3, FloatingPointError: 1, OSError: 2, UsageError: 2, torch.OutOfMemoryError: 2}
"""The exceptions that are reported in one line. Any other exception is a bug, and keeps its traceback."""
_INTERRUPTED = 130


def _add_plugin_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--plugin",
        dest="plugins",
        action="append",
        metavar="MODULE",
        help="import this module first, so that it can register models, layers, methods and attacks; repeatable",
    )


def _named_plugins(words: Sequence[str]) -> list[str]:
    """Return the values of --plugin. They are needed before the real parser, whose choices plugins can extend."""
    parser = Parser(add_help=False)
    _add_plugin_flag(parser)
    args, _ = parser.parse_known_args(words)
    return getattr(args, "plugins", [])


def _build_parser(selected: str | None) -> Parser:
    """Return a parser that lists every command, but has only the flags of the selected one."""
    parser = Parser(prog="linf", description="Certified ℓ∞-dist nets and pyramid adversarial training.")
    parser.add_argument("--version", action="version", version=f"linf-plugins {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    commands = {"train": (train.add_flags, train.run), **evaluation.COMMANDS, **models.COMMANDS, **info.COMMANDS}
    for name, (add_flags, run) in commands.items():
        description = inspect.getdoc(run) if name != "train" else inspect.getdoc(train)
        subparser = subparsers.add_parser(
            name,
            help=str(description).partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        if name == selected:
            add_flags(subparser)
            _add_plugin_flag(subparser)
        subparser.set_defaults(_run=run, _parser=subparser)
    return parser


def _parse(words: Sequence[str]) -> tuple[RunCommand, Flags]:
    """Import the plugins that a command line names, and return the function that runs it together with its flags."""
    command = words[0] if words else None
    if command and command.startswith("--plugin"):
        raise UsageError("--plugin comes after the command, as in: linf train --plugin my_plugin")
    import_plugins(_named_plugins(words))
    args, unknown = _build_parser(command).parse_known_args(with_radii_joined(words))
    flags = vars(args)
    run = flags.pop("_run")
    parser = flags.pop("_parser")
    if unknown:
        parser.reject(unknown[0])
    if command != "train":  # A run records its plugins. The other commands only need them to be imported.
        flags.pop("plugins", None)
    return run, flags


def parse_flags(argv: Sequence[str]) -> Flags:
    """Convert a command line to the keyword arguments of its Python call, for scripts that forward their own flags.

    Args:
        argv: The command's name, followed by its arguments. Flags that are not given are left out of the result.
            Modules named by `--plugin` are imported.

    Examples:
        >>> linf_plugins.parse_flags(["train", "--eps", "1/4", "-b", "64"])
        {'eps': 0.25, 'batch_size': 64}
    """
    _, flags = _parse(argv)
    return flags


def _print_message(kind: str, message: object) -> None:
    print(f"linf: {kind}:", " ".join(str(message).split()), file=sys.stderr)


@contextmanager
def _terminal_output() -> Iterator[None]:
    """Print each warning as one line, and escape characters such as ε and ∞ where the locale cannot encode them."""
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.showwarning = lambda message, *_, **__: _print_message("warning", message)
        if isinstance(sys.stdout, io.TextIOWrapper):
            stack.callback(sys.stdout.reconfigure, errors=sys.stdout.errors)
            sys.stdout.reconfigure(errors="backslashreplace")
        yield


def main(argv: Sequence[str] | None = None) -> int:
    """Run a `linf` command, and return its exit status.

    Args:
        argv: The command's name, followed by its arguments. By default they come from `sys.argv`, and the process's
            memory allocator and garbage collector are then tuned for training.

    Examples:
        >>> linf_plugins.main(["train", "--epochs", "0"])
        2
    """
    if argv is None:
        argv = sys.argv[1:]
        gc.freeze()  # The imported modules live until the process exits, so the collector need not scan them.
        keep_freed_memory()
    try:
        with _terminal_output():
            run, flags = _parse(argv)
            run(flags, shlex.join(["linf", *argv]))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except tuple(_EXIT_STATUS) as error:
        _print_message("error", error)
        return next(status for kind, status in _EXIT_STATUS.items() if isinstance(error, kind))
    return 0
