"""From tensors to the padded arrays that kernels take, and back."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .masking import Rows
from .target import CHUNKS, LINE, Matrix


def chunk_size(inputs: int) -> int:
    return LINE * math.ceil(inputs / (LINE * CHUNKS))


def padded(matrix: Tensor, rows: int, columns: int) -> Matrix:
    """A contiguous array whose sides are multiples of `rows` and `columns`. Zeros add nothing to a distance."""
    below, right = -matrix.shape[0] % rows, -matrix.shape[1] % columns
    matrix = matrix.detach().resolve_neg()
    return (F.pad(matrix, (0, right, 0, below)) if below or right else matrix).contiguous().numpy()


def masked_rows(x: Tensor, mask: Tensor | None, rows: int, columns: int) -> Rows:
    if mask is None:
        return padded(x, rows, columns)
    return padded(x * mask, rows, columns), padded(-mask.float(), rows, columns)


def cropped(array: Matrix, rows: int, columns: int) -> Tensor:
    """Cropped in NumPy: autograd forbids changing in place a result that is a torch view."""
    return torch.from_numpy(np.ascontiguousarray(array[:rows, :columns]))


def empty(rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Matrix:
    return torch.empty(rows, columns, dtype=dtype).numpy()  # torch aligns to a cache line, NumPy does not


def zeros(rows: int, columns: int) -> Matrix:
    return torch.zeros(rows, columns, dtype=torch.float32).numpy()


def all_finite(*tensors: Tensor) -> bool:
    return all(math.isfinite(tensor.sum()) for tensor in tensors)
