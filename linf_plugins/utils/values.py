"""Parsers for the values of settings.

A parser accepts command-line text, a YAML scalar or a Python value. It returns the converted value, or raises
UsageError with a description of what it expected.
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
from typing import Any, TypeGuard

from .errors import UsageError

Parser = Callable[[Any], Any]

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")


def parse_value(name: str, value: object, parse: Parser) -> Any:
    """Return `parse(value)`, and add the setting's name to any error."""
    try:
        return parse(value)
    except UsageError as error:
        raise UsageError(f"{name} is {reprlib.repr(value)}; {error}") from None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a suggestion to append to an error message, or "" if no known word is similar."""
    close = difflib.get_close_matches(word, list(known), 1)
    return f"; did you mean {close[0]}?" if close else ""


def normalize_name(name: str) -> str:
    """Return the name in lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_path(value: object) -> TypeGuard[str | os.PathLike]:
    return isinstance(value, str | os.PathLike)


def as_list(value: object) -> list:
    """Convert None, a single value or a sequence of values to a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _to_python(value: object) -> object:
    """Convert arrays and tensors to Python numbers and lists."""
    return value.tolist() if hasattr(value, "tolist") else value


def string(value: object) -> str:
    value = _to_python(value)
    if isinstance(value, bool | list | tuple | dict | None) or value == "":
        raise UsageError("expected some text")
    return str(value)


def boolean(value: object) -> bool:
    word = str(value).strip().lower()
    if word not in _TRUE + _FALSE:
        raise UsageError("expected true or false")
    return word in _TRUE


def number(low: float = 0.0, high: float = math.inf, hint: str = "") -> Callable[[object], float]:
    """Return a parser for a finite number in [low, high], written as a decimal or as a fraction such as 8/255."""
    span = ""
    if high < math.inf:
        span = f" from {low:g} to {high:g}"
    elif low > -math.inf:
        span = f" of at least {low:g}"

    def parse(value: object) -> float:
        try:
            numerator, slash, denominator = string(value).partition("/")
            result = float(numerator) / float(denominator) if slash else float(numerator)
        except (ValueError, ZeroDivisionError):
            result = math.nan
        if not (low <= result <= high and math.isfinite(result)):
            raise UsageError(f"expected a number{span}{hint}")
        return result

    return parse


def integer(low: int, high: int | None = None) -> Callable[[object], int]:
    """Return a parser for a whole number in [low, high]."""
    span = f"of at least {low}" if high is None else f"from {low} to {high:,}"

    def parse(value: object) -> int:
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
    """A parser for one word from a set. `registered` is read on each call, so it can be a registry that grows."""

    registered: Collection[str]
    also: tuple[str, ...] = ()

    @property
    def choices(self) -> tuple[str, ...]:
        return (*self.registered, *self.also)

    def __call__(self, value: object) -> str:
        word = str(value).strip().lower()
        if word not in self.choices:
            raise UsageError(f"expected one of {', '.join(self.choices)}")
        return word


def one_of(*choices: str) -> Choice:
    return Choice(choices)


@dataclass(frozen=True)
class ListOf:
    """A parser for a sequence, or for words separated by spaces. `count` fixes the length."""

    parse: Parser
    count: int | None = None

    def __call__(self, values: object) -> list:
        values = _to_python(values)
        items = values if isinstance(values, list | tuple | range) else string(values).split()
        if self.count and len(items) != self.count:
            raise UsageError(f"expected {self.count} values")
        return [self.parse(item) for item in items]


def _parse_literal(value: object) -> object:
    if isinstance(value, str):
        text = value
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):
            value = {"true": True, "false": False}.get(text, text)
    value = _to_python(value)
    return list(value) if isinstance(value, tuple) else value


def keywords(values: object) -> dict[str, object]:
    """Parse a dict, or KEY=VALUE words as timm's `--model-kwargs` accepts them."""
    if not isinstance(values, dict):
        pairs = [word.split("=", 1) for word in ListOf(string)(values)]
        if any(len(pair) != 2 for pair in pairs):
            raise UsageError("expected KEY=VALUE pairs")
        values = dict(pairs)
    result = {str(key): _parse_literal(value) for key, value in values.items()}
    for key, value in result.items():
        try:
            json.dumps(value, allow_nan=False)
        except (TypeError, ValueError):
            raise UsageError(f"{key} must be finite numbers, text or lists, so that a run can record it") from None
    return result


def value_range(value: object) -> list[float] | None:
    """Parse the minimum and maximum of an input. None, or "none", means that it is unbounded."""
    value = _to_python(value)
    if value is None or value in ("none", ["none"]):
        return None
    low, high = ListOf(number(-math.inf), 2)(value)
    if not low < high:
        raise UsageError("expected the minimum and then the maximum, or none")
    return [low, high]


fraction = number(0, 1)
radius = number(0, 1, " in pixel units, such as 0.1 or 8/255")
side = integer(1, 8192)
"""Parses the height or width of an image, in pixels."""
