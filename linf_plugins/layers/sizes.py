"""Limits on sizes, so that a slip of the keyboard is refused before memory runs out."""

from typing import Any

from ..utils.errors import UsageError
from ..utils.values import parsed, whole

MAX_WEIGHTS = 2**31
MAX_DEPTH = 1000


def size(name: str, value: Any, least: int = 1) -> int:
    return parsed(name, value, whole(least, MAX_WEIGHTS))


def check_weights(count: int, cause: str) -> None:
    if count > MAX_WEIGHTS:
        raise UsageError(f"{cause} would need {count:,} weights, and the limit is {MAX_WEIGHTS:,}")


def matrix_shape(in_features: Any, out_features: Any) -> tuple[int, int]:
    inputs, outputs = size("in_features", in_features), size("out_features", out_features)
    check_weights(inputs * outputs, f"a layer of {inputs:,} inputs and a width of {outputs:,}")
    return inputs, outputs
