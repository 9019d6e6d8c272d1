"""Parsers of settings.

Each takes the text of a flag, a scalar from YAML or a Python value, and raises UsageError with what it expected.
"""

import ast
import difflib
import json
import math
import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from typing import Any

from .errors import UsageError

Parser = Callable[[Any], Any]


def parse_value(name: str, value: Any, parse: Parser) -> Any:
    """`parse(value)`, with an error that names the setting."""
    try:
        return parse(value)
    except UsageError as error:
        raise UsageError(f"{name} is {reprlib.repr(value)}; {error}") from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def normalize_name(name: str) -> str:
    """Without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def as_list(value: Any) -> list:
    """None, one value or several, as a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _plain(value: Any) -> Any:
    """Arrays and tensors as Python's numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def string(value: Any) -> str:
    value = _plain(value)
    if isinstance(value, bool | list | tuple | dict | None) or value == "":
        raise UsageError("expected some text")
    return str(value)


def boolean(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise UsageError("expected true or false")
    return word in ("true", "yes", "on", "1")


def number(low: float = 0.0, high: float = math.inf, hint: str = "") -> Parser:
    """A decimal or a fraction."""
    span = ""
    if high < math.inf:
        span = f" from {low:g} to {high:g}"
    elif low > -math.inf:
        span = f" of at least {low:g}"

    def parse(value: Any) -> float:
        try:
            top, slash, bottom = string(value).partition("/")
            result = float(top) / float(bottom) if slash else float(top)
        except (ValueError, ZeroDivisionError):
            result = math.nan
        if not (low <= result <= high and math.isfinite(result)):
            raise UsageError(f"expected a number{span}{hint}")
        return result

    return parse


def integer(low: int, high: int | None = None) -> Parser:
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"

    def parse(value: Any) -> int:
        try:
            result = number(low, high or 2**53)(value)
        except UsageError:
            result = math.nan
        if not result.is_integer():
            raise UsageError(f"expected a whole number {span}")
        return int(result)

    return parse


@dataclass(frozen=True)
class Choice:
    """One of some words. `registered` may grow later, as a registry does."""

    registered: Collection[str]
    also: tuple[str, ...] = ()

    @property
    def choices(self) -> tuple[str, ...]:
        return (*self.registered, *self.also)

    def __call__(self, value: Any) -> str:
        word = str(value).strip().lower()
        if word not in self.choices:
            raise UsageError(f"expected one of {', '.join(self.choices)}")
        return word


def one_of(*choices: str) -> Choice:
    return Choice(choices)


@dataclass(frozen=True)
class ListOf:
    """A list, or words with spaces between them."""

    parse: Parser
    count: int | None = None

    def __call__(self, values: Any) -> list:
        values = _plain(values)
        if not isinstance(values, list | tuple | range):
            values = string(values).split()
        if self.count and len(values) != self.count:
            raise UsageError(f"expected {self.count} values")
        return [self.parse(value) for value in values]


def _literal(value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value)
        except (ValueError, SyntaxError):
            value = {"true": True, "false": False}.get(value, value)
    value = _plain(value)
    return list(value) if isinstance(value, tuple) else value


def keywords(values: Any) -> dict[str, Any]:
    """A mapping, or KEY=VALUE words as timm takes them."""
    if not isinstance(values, dict):
        pairs = [word.split("=", 1) for word in ListOf(string)(values)]
        if any(len(pair) != 2 for pair in pairs):
            raise UsageError("expected KEY=VALUE pairs")
        values = dict(pairs)
    result = {str(key): _literal(value) for key, value in values.items()}
    for key, value in result.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise UsageError(f"{key} must be finite numbers, text or lists, so that a run can record it") from None
    return result


def value_range(value: Any) -> list[float] | None:
    """The least and the greatest value of an input, or None for no limits."""
    if value is None or value in ("none", ["none"]):
        return None
    low, high = ListOf(number(-math.inf), 2)(value)
    if not low < high:
        raise UsageError("expected the least value and then the greatest, or none")
    return [low, high]


fraction = number(0, 1)
radius = number(0, 1, " in pixel units, such as 0.1 or 8/255")
side = integer(1, 8192)
"""Of an image, in pixels."""
