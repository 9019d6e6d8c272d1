"""Parsers of flag values.

Each takes the text of a flag or a scalar from YAML, and raises ValueError with what it expected.
"""

import ast
import math
from collections.abc import Callable
from typing import Any

from ..errors import UsageError

Parser = Callable[[Any], Any]


def text(value: Any) -> str:
    if isinstance(value, bool | list | dict | None) or value == "":
        raise UsageError("expected some text")
    return str(value)


def boolean(value: Any) -> bool:
    if (word := str(value).strip().lower()) not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise UsageError("expected true or false")
    return word in ("true", "yes", "on", "1")


def number(low: float = 0.0, high: float = math.inf, hint: str = "") -> Parser:
    """A decimal or a fraction."""

    def parse(value: Any) -> float:
        try:
            top, slash, bottom = text(value).partition("/")
            result = float(top) / (float(bottom) if slash else 1)
        except (ValueError, ZeroDivisionError):
            result = math.nan
        if not (low <= result <= high and math.isfinite(result)):
            span = (
                f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
            )
            raise UsageError(f"expected a number{span}{hint}")
        return result

    return parse


def whole(low: int) -> Parser:
    def parse(value: Any) -> int:
        try:
            if (result := number(low, 2**53)(value)).is_integer():
                return int(result)
        except ValueError:
            pass
        raise UsageError(f"expected a whole number of at least {low}")

    return parse


def one_of(*choices: str) -> Parser:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise UsageError(f"expected one of {', '.join(choices)}")
        return word

    parse.choices = choices  # type: ignore[attr-defined]
    return parse


def several(parse: Parser, count: int | None = None) -> Parser:
    def parse_all(values: Any) -> list:
        values = values if isinstance(values, list) else text(values).split()
        if count and len(values) != count:
            raise UsageError(f"expected {count} values")
        return [parse(value) for value in values]

    parse_all.nargs = "+"  # type: ignore[attr-defined]
    return parse_all


def _literal(value: Any) -> Any:
    try:
        value = ast.literal_eval(value) if isinstance(value, str) else value
    except (ValueError, SyntaxError):
        return {"true": True, "false": False}.get(value, value)
    return list(value) if isinstance(value, tuple) else value


def keywords(values: Any) -> dict[str, Any]:
    """A mapping, or KEY=VALUE words as timm takes them."""
    if not isinstance(values, dict):
        pairs = [word.split("=", 1) for word in several(text)(values)]
        if any(len(pair) != 2 for pair in pairs):
            raise UsageError("expected KEY=VALUE pairs")
        values = dict(pairs)
    return {str(key): _literal(value) for key, value in values.items()}


keywords.nargs = "*"  # type: ignore[attr-defined]
share = number(0, 1)
radius = number(0, 1, " in pixel units, such as 0.1 or 8/255")
