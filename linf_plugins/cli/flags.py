"""argparse, with one-line errors and flags made from the settings' fields. A flag that is not typed is left out."""

import argparse
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any, NoReturn

from ..utils.errors import UsageError
from ..utils.options import as_flag
from ..utils.values import Choice, ListOf, boolean, did_you_mean, keywords, value_range
from ..utils.values import Parser as ValueParser


class Parser(argparse.ArgumentParser):
    def __init__(self, **kwargs: Any) -> None:
        # A new flag must not break an old abbreviation.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def reject(self, word: str) -> NoReturn:
        self.error(f"unknown argument {word}{did_you_mean(word.partition('=')[0], self._option_string_actions)}")


def with_radii_joined(words: Sequence[str]) -> list[str]:
    """The numbers after --eps as one word. With nargs="+", argparse would take a model that follows them too."""
    joined: list[str] = []
    for word in words:
        if joined[-2:-1] == ["--eps"] and re.fullmatch(r"\.?\d[-\d./e]*", word) and not Path(word).is_dir():
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


class _Parsed(argparse.Action):
    def __init__(self, *args: Any, parse: ValueParser, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parse = parse

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, option: str | None = None
    ) -> None:
        try:
            setattr(namespace, self.dest, self.parse(value))
        except UsageError as error:
            parser.error(f"{option} {' '.join(value) if isinstance(value, list) else value}: {error}")


def add_flag(parser: argparse._ActionsContainer, *names: str, parse: ValueParser, **kwargs: Any) -> None:
    """A flag whose value goes through one of the parsers in `values`."""
    if parse is boolean:
        parser.add_argument(*names, action=argparse.BooleanOptionalAction, **kwargs)
        return
    each = parse.parse if isinstance(parse, ListOf) else parse
    if isinstance(each, Choice):
        kwargs.setdefault("metavar", "|".join(each.choices))
    if parse is keywords:
        kwargs |= {"nargs": "*", "metavar": "KEY=VALUE"}
    elif isinstance(parse, ListOf) or parse is value_range or hasattr(parse, "nargs"):
        kwargs["nargs"] = "+"
    parser.add_argument(*names, action=_Parsed, parse=parse, **kwargs)


def _shown(value: Any) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_shown, value))
    if isinstance(value, dict):
        return " ".join(f"{key}={entry}" for key, entry in value.items())
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        is_pixel_steps = 0 < value < 0.1 and abs(255 * value - round(255 * value)) < 1e-9
        return f"{round(255 * value)}/255" if is_pixel_steps else f"{value:g}"
    return str(value)


def _help(entry: Field, of_main_job: Mapping[str, Any], is_only_its: bool) -> str:
    first = of_main_job.get(entry.name, entry.default) if entry.name != "method" else None
    defaults = [] if first is None else [_shown(first)]
    if first is not None and not is_only_its and _shown(entry.default) not in defaults:
        defaults.append(f"for timm's models {'none' if entry.default is None else _shown(entry.default)}")
    return f"{entry.metadata['help']} (default: {'; '.join(defaults)})" if defaults else entry.metadata["help"]


def add_fields(
    parser: argparse._ActionsContainer,
    entries: Iterable[Field],
    of_main_job: Mapping[str, Any] | None = None,
    is_only_its: bool = False,
) -> None:
    """A flag for each field of some `Options`. The help shows the main job's default, and beside it the field's own."""
    for entry in entries:
        names = as_flag(entry.name), *entry.metadata["aliases"]
        help = _help(entry, of_main_job or {}, is_only_its)
        if entry.name.startswith("no_"):
            parser.add_argument(*names, action="store_true", help=help)
        else:
            bare = {"nargs": "?", "const": "inductor"} if entry.name == "torchcompile" else {}
            add_flag(parser, *names, parse=entry.metadata["parse"], help=help, **bare)
