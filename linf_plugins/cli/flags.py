"""Build argparse flags from config classes. Errors are one line, and flags that are not given are left out."""

import argparse
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any, NoReturn

from ..data import PYTHON_ONLY
from ..utils.errors import UsageError
from ..utils.options import as_flag
from ..utils.values import Choice, ListOf, boolean, did_you_mean, keywords, value_range
from ..utils.values import Parser as ValueParser


class Parser(argparse.ArgumentParser):
    """An argument parser that raises UsageError instead of exiting."""

    def __init__(self, **kwargs: Any) -> None:
        # Abbreviations are off, because a new flag could make an old abbreviation ambiguous.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message)

    def reject(self, word: str) -> NoReturn:
        """Raise for an unknown argument, and suggest the nearest flag."""
        self.error(f"unknown argument {word}{did_you_mean(word.partition('=')[0], self._option_string_actions)}")


def with_radii_joined(words: Sequence[str]) -> list[str]:
    """Join the numbers after --eps into one word. With nargs="+", argparse would also consume a model after them."""
    joined: list[str] = []
    for word in words:
        if joined[-2:-1] == ["--eps"] and re.fullmatch(r"\.?\d[-\d./e]*", word) and not Path(word).is_dir():
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


class _ParseAction(argparse.Action):
    """Stores a flag's value after passing all of its words through one parser."""

    def __init__(self, parse: ValueParser, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.parse = parse

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: object, option: str | None = None
    ) -> None:
        try:
            setattr(namespace, self.dest, self.parse(value))
        except UsageError as error:
            parser.error(f"{option} {' '.join(value) if isinstance(value, list) else value}: {error}")


def add_flag(parser: argparse._ActionsContainer, *names: str, parse: ValueParser, **kwargs: Any) -> None:
    """Add a flag whose value is converted by `parse`. A parser with an `nargs` attribute accepts several words."""
    if parse is boolean:
        parser.add_argument(*names, action=argparse.BooleanOptionalAction, **kwargs)
        return
    item_parser = parse.parse if isinstance(parse, ListOf) else parse
    if isinstance(item_parser, Choice):
        kwargs.setdefault("metavar", "|".join(item_parser.choices))
    if parse is keywords:
        kwargs |= {"nargs": "*", "metavar": "KEY=VALUE"}
    elif isinstance(parse, ListOf) or parse is value_range or hasattr(parse, "nargs"):
        kwargs["nargs"] = "+"
    parser.add_argument(*names, action=_ParseAction, parse=parse, **kwargs)


def _format_default(value: object) -> str:
    if isinstance(value, list | tuple):
        return " ".join(map(_format_default, value))
    if isinstance(value, dict):
        return " ".join(f"{key}={entry}" for key, entry in value.items())
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        is_pixel_steps = 0 < value < 0.1 and abs(255 * value - round(255 * value)) < 1e-9
        return f"{round(255 * value)}/255" if is_pixel_steps else f"{value:g}"
    return "none" if value is None else str(value)


def _help_text(entry: Field, defaults: Mapping[str, object], certified_only: bool) -> str:
    default = defaults.get(entry.name, entry.default)
    if default is None:
        return entry.metadata["help"]
    text = _format_default(default)
    if not certified_only and _format_default(entry.default) != text:
        text += f"; for timm's models {_format_default(entry.default)}"
    return f"{entry.metadata['help']} (default: {text})"


def add_fields(
    parser: argparse._ActionsContainer,
    entries: Iterable[Field],
    defaults: Mapping[str, object] | None = None,
    certified_only: bool = False,
) -> None:
    """Add a flag for each field of a config class.

    Args:
        parser: The parser, or one of its groups.
        entries: The fields.
        defaults: The settings of the default run. The help shows these, and the field's own default if that differs.
        certified_only: Whether the flags do not apply to timm's models, so that the field's own default is not shown.
    """
    for entry in entries:
        if entry.name in PYTHON_ONLY:
            continue
        names = [as_flag(entry.name), *entry.metadata["aliases"]]
        help = _help_text(entry, defaults or {}, certified_only)
        if entry.name.startswith("no_"):
            parser.add_argument(*names, action="store_true", help=help)
        else:
            optional_value = {"nargs": "?", "const": "inductor"} if entry.name == "torchcompile" else {}
            add_flag(parser, *names, parse=entry.metadata["parse"], help=help, **optional_value)
