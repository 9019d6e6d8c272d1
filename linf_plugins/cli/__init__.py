"""The `linf` command: flags in, tables out."""

import io
import sys
from collections.abc import Sequence

from ..errors import UsageError
from ..evaluation import BrokenCertificate
from . import bench, compare, eval, import_, plot, train
from .flags import Parser

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # not every locale has ε and ∞
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = Parser(prog="linf", description="Certified ℓ∞-dist nets and pyramid adversarial training.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (train, eval, compare, plot, import_, bench):
        name = command.__name__.rpartition(".")[2].removesuffix("_")
        summary = str(command.__doc__).splitlines()[0]
        subparser = commands.add_parser(name, help=summary, description=command.__doc__)
        command.add_flags(subparser)
        subparser.set_defaults(_run=command.run, _parser=subparser)
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args, unknown = parser.parse_known_args(words)
        if unknown:
            args._parser.reject(unknown[0])
        args.command_line = ["linf", *words]
        args._run(args)
    except KeyboardInterrupt:
        return 130
    except (BrokenCertificate, FloatingPointError, OSError, UsageError) as error:
        print("linf: error:", " ".join(str(error).split()), file=sys.stderr)
        return 3 if isinstance(error, BrokenCertificate) else 1 if isinstance(error, FloatingPointError) else 2
    return 0
