"""x − w, where some inputs may be masked. Kernels are compiled apart for the two kinds of rows."""

from typing import Any

from numba import types
from numba.extending import overload

from .target import INLINE, Matrix
from .vectors import Lanes, item, load

Rows = Matrix | tuple[Matrix, Matrix]
"""The inputs. Under a mask: the inputs with 0 where masked, and a matrix of 0 there and −1 elsewhere.

The difference is then one fused multiply-add, which costs what a subtraction does and is as exact.
"""


def run_minus(x: Rows, b: int, i: int, w: Lanes) -> Lanes:
    """x[b, i:] − w. Only for kernels."""


def item_minus(x: Rows, b: int, i: int, w: Lanes) -> Lanes:
    """x[b, i] − w. Only for kernels."""


@overload(run_minus, jit_options=INLINE, strict=False)
def _run_minus(x: Any, b: Any, i: Any, w: Any) -> Any:
    lanes = w.lanes
    if isinstance(x, types.BaseTuple):
        return lambda x, b, i, w: load(x[0], b, i, lanes) + load(x[1], b, i, lanes) * w
    return lambda x, b, i, w: load(x, b, i, lanes) - w


@overload(item_minus, jit_options=INLINE, strict=False)
def _item_minus(x: Any, b: Any, i: Any, w: Any) -> Any:
    if isinstance(x, types.BaseTuple):
        return lambda x, b, i, w: item(x[0], b, i) + item(x[1], b, i) * w
    return lambda x, b, i, w: item(x, b, i) - w
