"""Convert between tensors and the padded arrays that kernels use, and read and transpose those arrays in kernels."""

import math
from collections.abc import Callable

import numpy as np
import torch
from numba import types
from torch import Tensor
from torch.nn import functional as F

from ..checks import Case
from .compiler import Matrix, inline, inline_overload, routine
from .vectors import Lanes, Vector, item, load, store, transpose

MIN_WIDE = 24
"""With fewer rows or outputs than this, a layer is *thin*: computing every term is faster than skipping some."""

Rows = Matrix | tuple[Matrix, Matrix]
"""The inputs of a layer. With a mask, a pair: the inputs with 0 where masked, and a matrix of 0 there and −1 elsewhere.

A masked x − w is then one fused multiply-add, which is as fast and as exact as a subtraction. Numba compiles a kernel
separately for the two forms.
"""


def layer_case(x: Tensor, weight: Tensor, mask: Tensor | None = None, p: float = math.inf) -> Case:
    """Return the first-use case for a layer's operands. It is thin if the layer is."""
    rows = 5 if is_thin(x, weight) else MIN_WIDE + 3
    return Case(x.device, (rows, 67, 211), masked=mask is not None, p=p)


def is_thin(x: Tensor, weight: Tensor) -> bool:
    return min(len(x), len(weight)) < MIN_WIDE


def all_finite(*tensors: Tensor) -> bool:
    """Return True only if every value is finite. The kernels assume this, and other operands go to the reference."""
    return all(math.isfinite(tensor.sum()) for tensor in tensors)


def empty(rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Matrix:
    return torch.empty(rows, columns, dtype=dtype, device="cpu").numpy()  # unlike NumPy, torch aligns to a cache line


def zeros(rows: int, columns: int) -> Matrix:
    return torch.zeros(rows, columns, dtype=torch.float32, device="cpu").numpy()


def to_padded_array(matrix: Tensor, row_unit: int = 1, column_unit: int = 1) -> Matrix:
    """Return a contiguous array, padded to multiples of the units with zeros, which add nothing to a distance."""
    extra_rows = -matrix.shape[0] % row_unit
    extra_columns = -matrix.shape[1] % column_unit
    matrix = matrix.detach().resolve_neg()
    if extra_rows or extra_columns:
        matrix = F.pad(matrix, (0, extra_columns, 0, extra_rows))
    return matrix.contiguous().numpy()


def to_masked_rows(x: Tensor, mask: Tensor | None, row_unit: int = 1, column_unit: int = 1) -> Rows:
    if mask is None:
        return to_padded_array(x, row_unit, column_unit)
    return to_padded_array(x * mask, row_unit, column_unit), to_padded_array(-mask.float(), row_unit, column_unit)


def to_cropped_tensor(array: Matrix, rows: int, columns: int) -> Tensor:
    """Remove the padding. This is done in NumPy, because autograd forbids changing a view of a result in place."""
    return torch.from_numpy(np.ascontiguousarray(array[:rows, :columns]))


def repeat_last_row(matrix: Tensor, row_unit: int) -> Tensor:
    """Pad the rows to a multiple of `row_unit` with copies of the last row."""
    extra_rows = -len(matrix) % row_unit
    return torch.cat([matrix, matrix[-1:].expand(extra_rows, -1)]) if extra_rows else matrix


def load_minus(x: Rows, b: int, i: int, w: Lanes) -> Lanes:
    """Return x[b, i : i + len(w)] − w, or 0 where masked. Only kernels can call this."""


@inline_overload(load_minus)
def _load_minus(x: types.Type, b: types.Integer, i: types.Integer, w: Vector) -> Callable:
    lanes = w.lanes
    if isinstance(x, types.BaseTuple):
        return lambda x, b, i, w: load(x[0], b, i, lanes) + load(x[1], b, i, lanes) * w
    return lambda x, b, i, w: load(x, b, i, lanes) - w


def item_minus(x: Rows, b: int, i: int, w: Lanes) -> Lanes:
    """Return x[b, i] − w, or 0 if that input is masked. Only kernels can call this."""


@inline_overload(item_minus)
def _item_minus(x: types.Type, b: types.Integer, i: types.Integer, w: Vector) -> Callable:
    if isinstance(x, types.BaseTuple):
        return lambda x, b, i, w: item(x[0], b, i) + item(x[1], b, i) * w
    return lambda x, b, i, w: item(x, b, i) - w


@routine
def copy_transposed(source: Matrix, row: int, rows: int, target: Matrix, target_row: int, target_column: int) -> None:
    """Write the transpose of `source[row : row + rows]` at a position in `target`. Sizes must be multiples of 8."""
    for offset in range(0, rows, 8):
        r = row + offset
        for c in range(0, source.shape[1], 8):
            block = (
                load(source, r, c, 8),
                load(source, r + 1, c, 8),
                load(source, r + 2, c, 8),
                load(source, r + 3, c, 8),
                load(source, r + 4, c, 8),
                load(source, r + 5, c, 8),
                load(source, r + 6, c, 8),
                load(source, r + 7, c, 8),
            )
            columns = transpose(block)
            for n in range(8):
                store(target, target_row + c + n, target_column + offset, columns[n])


@inline
def pack(matrix: Matrix, row: int, panel: Matrix) -> None:
    """Transpose rows of `matrix`, starting at `row`, into `panel`.

    Each row then occupies one lane, so a kernel can walk along the inputs without reducing across lanes.
    """
    copy_transposed(matrix, row, panel.shape[1], panel, 0, 0)
