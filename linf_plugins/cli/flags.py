"""argparse, with one-line errors and flags made from the settings' fields."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..errors import UsageError
from ..training.settings import FIELDS, suggestion
from ..training.values import boolean


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)  # a new flag must not break an old abbreviation

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def reject(self, word: str) -> NoReturn:
        self.error(f"unknown argument {word}{suggestion(word.partition('=')[0], self._option_string_actions)}")


class _Parsed(argparse.Action):
    def __init__(self, *args: Any, parse: Callable[[Any], Any], **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parse = parse

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        try:
            setattr(namespace, self.dest, self.parse(value))
        except ValueError as error:
            parser.error(f"{option} {' '.join(value) if isinstance(value, list) else value}: {error}")


def output_file(value: str) -> Path:
    """Checked before the work starts, so that a typo loses no results."""
    path = Path(value).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError("that is a folder" if path.is_dir() else f"the folder {path.parent} does not exist")
    return path


def add_flag(parser: argparse._ActionsContainer, *names: str, parse: Callable[[Any], Any], **kwargs: Any) -> None:
    """A flag whose value goes through one of the parsers in `training.values`."""
    if parse is boolean:
        parser.add_argument(*names, action=argparse.BooleanOptionalAction, **kwargs)
        return
    if choices := getattr(parse, "choices", None):
        kwargs.setdefault("metavar", "|".join(choices))
    kwargs.setdefault("nargs", getattr(parse, "nargs", None))
    parser.add_argument(*names, action=_Parsed, parse=parse, **kwargs)


def add_settings(parser: argparse._ActionsContainer, *names: str, with_defaults: bool = True) -> None:
    """Flags that mean what they mean in `linf train`."""
    for name in names:
        entry = FIELDS[name]
        extra: dict[str, Any] = {"nargs": "?", "const": "inductor"} if name == "torchcompile" else {}
        flags = f"--{name.replace('_', '-')}", *entry.metadata["aliases"]
        default = entry.default if with_defaults else argparse.SUPPRESS
        if name.startswith("no_"):
            parser.add_argument(*flags, action="store_true", default=default, help=entry.metadata["help"])
        else:
            add_flag(
                parser, *flags, parse=entry.metadata["parse"], default=default, help=entry.metadata["help"], **extra
            )
