"""Matrices of float32 or bfloat16, read and written as float32 lanes. NumPy lacks bfloat16, so its bits are int16."""

from typing import Any

import torch
from numba import types
from numba.extending import overload
from torch import Tensor

from .target import INLINE, LINE, Matrix
from .vectors import Lanes, as_bits, as_floats, from_halves, load, store, to_halves


def as_matrix(tensor: Tensor) -> Matrix:
    """It shares the memory of a contiguous tensor."""
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def load_line(matrix: Matrix, row: int, column: int) -> Lanes:
    """Only for kernels."""


def store_line(matrix: Matrix, row: int, column: int, line: Lanes) -> None:
    """Only for kernels."""


@overload(load_line, jit_options=INLINE, strict=False)
def _load_line(matrix: Any, row: Any, column: Any) -> Any:
    if matrix.dtype == types.float32:
        return lambda matrix, row, column: load(matrix, row, column, LINE)
    return lambda matrix, row, column: as_floats(from_halves(load(matrix, row, column, LINE)) << 16)


@overload(store_line, jit_options=INLINE, strict=False)
def _store_line(matrix: Any, row: Any, column: Any, line: Any) -> Any:
    if matrix.dtype == types.float32:
        return lambda matrix, row, column, line: store(matrix, row, column, line)

    def rounded(matrix: Matrix, row: int, column: int, line: Lanes) -> None:
        bits = as_bits(line)  # to the nearest, with ties to even, as torch rounds finite values
        store(matrix, row, column, to_halves((bits + 0x7FFF + (bits >> 16 & 1)) >> 16))

    return rounded
