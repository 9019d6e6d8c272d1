"""The elementwise steps on either side of log-sum-exp's matrix products, each in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..reference import CEILING, FLOOR
from .launching import launch
from .packing import aligned

_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(256)


@triton.jit
def _find_block(rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """This program's rows and columns, and which of its elements exist."""
    across = tl.cdiv(columns, _COLUMNS)
    r = (tl.program_id(0) // across).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    c = tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    return r, c, (r < rows) & (c < columns)


@triton.jit(do_not_specialize=["rows"])
def fill_factors(
    x: tl.tensor, peaks: tl.tensor, factors: tl.tensor, t: tl.tensor, ceiling: tl.tensor, floor: tl.tensor,
    rows: tl.tensor, columns: tl.tensor,
) -> None:  # fmt: skip
    """[e^(tx − s), e^(−tx − s)], with s = |t| · peak − ceiling. A factor under e^floor becomes 0."""
    r, c, inside = _find_block(rows, columns)
    value = tl.load(x + r * columns + c, inside, 0.0) * tl.where(t < 0, -1.0, 1.0)
    peak = tl.load(peaks + r, r < rows, 0.0)
    rising, falling = (value - peak) * tl.abs(t) + ceiling, ceiling - (value + peak) * tl.abs(t)
    left = factors + 2 * r * columns + c
    tl.store(left, tl.where(rising < floor, 0.0, tl.exp(rising)), inside)
    tl.store(left + columns, tl.where(falling < floor, 0.0, tl.exp(falling)), inside)


@triton.jit(do_not_specialize=["rows"])
def contract_halves(
    factors: tl.tensor, products: tl.tensor, scale: tl.tensor, result: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    """scale · (the left half of factors · products, less the right half)."""
    r, c, inside = _find_block(rows, columns)
    left = 2 * r * columns + c
    right = left + columns
    first = tl.load(factors + left, inside).to(tl.float32) * tl.load(products + left, inside).to(tl.float32)
    second = tl.load(factors + right, inside).to(tl.float32) * tl.load(products + right, inside).to(tl.float32)
    tl.store(result + r * columns + c, (first - second) * tl.load(scale), inside)


def _grid(matrix: Tensor) -> tuple[int]:
    return (triton.cdiv(matrix.shape[0], _ROWS.value) * triton.cdiv(matrix.shape[1], _COLUMNS.value),)


def exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    peaks, factors = torch.linalg.vector_norm(x, torch.inf, dim=1), x.new_empty(len(x), 2 * x.shape[1], dtype=dtype)
    launch(fill_factors, _grid(x), aligned(x), peaks, factors, t, CEILING, FLOOR, *x.shape)
    return factors, abs(t) * peaks - CEILING


def contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    result = scale.new_empty(len(factors), factors.shape[1] // 2)
    launch(contract_halves, _grid(result), aligned(factors), aligned(products), scale, result, *result.shape)
    return result
