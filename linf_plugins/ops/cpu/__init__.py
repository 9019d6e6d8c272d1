"""The float32 CPU back end: pads tensors to whole tiles and launches the Numba kernels."""

import math

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from .. import reference
from ..normalised import MAX_WHOLE, distance_from, gain_from, scale_from
from . import finite, infinity, smooth, support
from .power import Power
from .target import CHUNKS, LINE, PANEL, ROWS, STRIP, Matrix

_THIN = 24
"""With fewer rows or outputs than this, scanning every term is faster than listing extremes."""
_SPARSE_FROM = 56
"""Below this p too few chunks can be skipped to repay looking for them."""


def _threads() -> int:
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # starting Numba's pool resets the OpenMP runtime it shares with torch
        torch.set_num_threads(wanted)
    return threads


def _chunk(inputs: int) -> int:
    return LINE * math.ceil(inputs / (LINE * CHUNKS))


def _padded(matrix: Tensor, rows: int, columns: int) -> Matrix:
    """A contiguous array whose sides are multiples of `rows` and `columns`. Zeros add nothing to a distance."""
    below, right = -matrix.shape[0] % rows, -matrix.shape[1] % columns
    matrix = matrix.detach().resolve_neg()
    return (F.pad(matrix, (0, right, 0, below)) if below or right else matrix).contiguous().numpy()


def _cropped(array: Matrix, rows: int, columns: int) -> Tensor:
    """Cropped in NumPy: autograd forbids changing in place a result that is a torch view."""
    return torch.from_numpy(np.ascontiguousarray(array[:rows, :columns]))


def _empty(rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Matrix:
    return torch.empty(rows, columns, dtype=dtype).numpy()  # torch aligns to a cache line, NumPy does not


def _zeros(rows: int, columns: int) -> Matrix:
    return torch.zeros(rows, columns, dtype=torch.float32).numpy()


def _cutoff(p: float, inputs: int) -> float:
    """All terms below this share of the largest add up to less than e^−17 of a distance or its gradient."""
    return math.exp(-(17 + math.log(inputs)) / (p - 1)) if p > 1 else 0.0


def _power(p: float, inputs: int) -> Power:
    return int(p) if p.is_integer() and p <= MAX_WHOLE else p, _cutoff(p, inputs)


def _finite(*tensors: Tensor) -> bool:
    return all(math.isfinite(tensor.sum()) for tensor in tensors)


def _extremes(high: Matrix, low: Matrix) -> infinity.Extremes:
    rows, inputs = high.shape
    size = 1 + round(math.sqrt(inputs))  # two random lists of this length are likely to share an input
    extremes = _empty(2 * rows, size, torch.int32), _empty(2 * rows, size), _empty(2, rows)
    infinity.list_extremes(high, low, extremes)
    return extremes


def _excess(high: Tensor, low: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """max(0, high − w, w − low) over the inputs, and where it lies."""
    shape, threads = (len(high), len(weight)), _threads()
    unit = 1 if min(shape) < _THIN else STRIP
    highs, ws = _padded(high, unit, LINE), _padded(weight, unit, LINE)
    lows = highs if low is high else _padded(low, unit, LINE)
    bests, places = _empty(len(highs), len(ws), torch.int32), _empty(len(highs), len(ws), torch.int32)
    if unit == 1:
        infinity.scan(highs, lows, ws, bests, places)
    else:
        panels = _empty(threads, 2 * ws.shape[1] * STRIP).reshape(threads, 2, -1, STRIP)
        infinity.search(highs, lows, ws, _extremes(highs, lows), _extremes(ws, ws), len(high), bests, places, panels)
    return _cropped(bests.view("float32"), *shape), _cropped(places, *shape)


def largest(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _excess(x, x, weight) if _finite(x, weight) else reference.largest(x, weight)


def scatter(grad: Tensor, places: Tensor, inputs: int, of_weight: bool) -> tuple[Tensor, Tensor]:
    _threads()
    grad_x, grad_weight = _empty(len(grad), inputs), _empty(grad.shape[1] if of_weight else 0, inputs)
    infinity.scatter(_padded(grad, 1, 1), _padded(places, 1, 1), grad_x, grad_weight)
    return torch.from_numpy(grad_x), torch.from_numpy(grad_weight)


def forward(x: Tensor, weight: Tensor, p: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if not _finite(x, weight):
        return reference.forward(x, weight, p)
    shape, threads = (len(x), len(weight)), _threads()
    chunk, cutoff = _chunk(x.shape[1]), _cutoff(p, x.shape[1])
    xs, ws = _padded(x, ROWS, chunk), _padded(weight, PANEL, chunk)
    if p < _SPARSE_FROM:
        peaks = _padded(_excess(x, x, weight)[0], ROWS, PANEL)
        chunks = torch.full(peaks.shape, -1).numpy()
    else:
        peaks, chunks = _empty(len(xs), len(ws)), _empty(len(xs), len(ws), torch.int64)
        support.find_support(xs, ws, peaks, chunks, chunk, cutoff, _empty(threads, support.scratch_size(xs.shape[1])))
    sums = _zeros(len(xs), len(ws))
    finite.sum_powers(
        xs, ws, scale_from(torch.from_numpy(peaks)).numpy(), chunks, chunk, _power(p, x.shape[1]), sums, threads
    )
    peak, total = _cropped(peaks, *shape), _cropped(sums, *shape)
    return distance_from(peak, total, p), peak, total, _cropped(chunks, *shape)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, p: float, peak: Tensor, total: Tensor, supports: Tensor
) -> tuple[Tensor, Tensor]:
    if not _finite(x, weight):
        return reference.backward(grad, x, weight, p, peak, total, supports)
    chunk, power = _chunk(x.shape[1]), _power(p, x.shape[1])
    xs, ws = _padded(x, ROWS, chunk), _padded(weight, LINE, chunk)
    gain = gain_from(grad, total, p)
    scales, gains, chunks = (_padded(matrix, ROWS, LINE) for matrix in (scale_from(peak), gain, supports))
    grad_x, grad_weight = _zeros(*xs.shape), _zeros(*ws.shape)
    finite.sum_slopes(xs, ws, scales, gains, chunks, chunk, power, grad_x, grad_weight, _threads())
    return _cropped(grad_x, *x.shape), _cropped(grad_weight, *weight.shape)


def bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if not _finite(lower, upper, weight):
        return reference.bounds(lower, upper, weight)
    return _excess(lower, upper, weight)[0], _excess(upper, lower, weight)[0]


def _whole_lines(*matrices: Tensor) -> bool:
    """Whether the log-sum-exp kernels apply. Padding would add terms to their sums."""
    return matrices[0].shape[1] % LINE == 0 and _finite(*matrices)


def exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not _whole_lines(x):
        return reference.exponentials(x, t, dtype)
    _threads()
    factors, shifts = _empty(len(x), 2 * x.shape[1]), _empty(1, len(x))
    smooth.exponentials(_padded(x, 1, 1), t, factors, shifts)
    return torch.from_numpy(factors).to(dtype), torch.from_numpy(shifts[0])


def contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    if factors.shape[1] % (2 * LINE):
        return reference.contract(factors, products, scale)
    _threads()
    result = _empty(len(factors), factors.shape[1] // 2)
    smooth.contract(_padded(factors.float(), 1, 1), _padded(products.float(), 1, 1), float(scale), result)
    return torch.from_numpy(result)


def smooth_entries(x: Tensor, weight: Tensor, t: float, pairs: Tensor, distance: Tensor) -> None:
    if _whole_lines(x, weight):
        smooth.entries(_padded(x, 1, 1), _padded(weight, 1, 1), t, _padded(pairs, 1, 1), distance.numpy())
    else:
        reference.smooth_entries(x, weight, t, pairs, distance)


def smooth_slopes(
    grad: Tensor, x: Tensor, weight: Tensor, t: float, pairs: Tensor, grad_x: Tensor, grad_weight: Tensor
) -> None:
    if _whole_lines(x, weight):
        grads, xs, ws, listed = (_padded(matrix, 1, 1) for matrix in (grad, x, weight, pairs))
        smooth.slopes(grads, xs, ws, t, listed, grad_x.numpy(), grad_weight.numpy(), _threads())
    else:
        reference.smooth_slopes(grad, x, weight, t, pairs, grad_x, grad_weight)
