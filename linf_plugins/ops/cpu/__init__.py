"""The float32 CPU back end: pads tensors to whole tiles and launches the Numba kernels."""

import math

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..back_end import Gradients, Route, Saved, Wanted
from ..peak_scaling import MAX_WHOLE, distance_from, gain_from, scale_from
from . import denormals, elementwise, finite, infinity, ranking, small_p, support
from .bfloat16 import as_matrix
from .buffers import all_finite, chunk_size, cropped, empty, masked_rows, padded, thread_count, zeros
from .power import Power
from .target import LINE, PANEL, ROWS, STRIP, Matrix

_THIN = 24
"""With fewer rows or outputs than this, scanning every term is faster than listing extremes."""
_SPARSE_FROM = 56
"""Below this p too few chunks can be skipped to repay looking for them."""


def _cutoff(p: float, inputs: int) -> float:
    """All terms below this share of the largest add up to less than e^−17 of a distance or its gradient."""
    return math.exp(-(17 + math.log(inputs)) / (p - 1)) if p > 1 else 0.0


def _power(p: float, inputs: int) -> Power:
    return int(p) if p.is_integer() and p <= MAX_WHOLE else p, _cutoff(p, inputs)


def _extremes(high: Matrix, low: Matrix) -> infinity.Extremes:
    rows, inputs = high.shape
    size = 1 + round(math.sqrt(inputs))  # two random lists of this length are likely to share an input
    extremes = empty(2 * rows, size, torch.int32), empty(2 * rows, size), empty(2, rows)
    infinity.list_extremes(high, low, extremes)
    return extremes


def _excess(high: Tensor, low: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """max(0, high − w, w − low) over the inputs, and where it lies."""
    shape, threads = (len(high), len(weight)), thread_count()
    unit = 1 if min(shape) < _THIN else STRIP
    highs, ws = padded(high, unit, LINE), padded(weight, unit, LINE)
    lows = highs if low is high else padded(low, unit, LINE)
    bests, places = empty(len(highs), len(ws), torch.int32), empty(len(highs), len(ws), torch.int32)
    if unit == 1:
        infinity.scan(highs, lows, ws, bests, places)
    else:
        panels = empty(threads, 2 * ws.shape[1] * STRIP).reshape(threads, 2, -1, STRIP)
        infinity.search(highs, lows, ws, _extremes(highs, lows), _extremes(ws, ws), len(high), bests, places, panels)
    return cropped(bests.view("float32"), *shape), cropped(places, *shape)


def _largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if mask is None:
        return _excess(x, x, weight)
    least, greatest = weight.aminmax()
    return _excess(x.where(mask, least), x.where(mask, greatest), weight)  # so no masked term is positive


def largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return _largest(x, weight, mask) if all_finite(x, weight) else reference.largest(x, weight, mask)


def scatter(grad: Tensor, places: Tensor, inputs: int, wanted: Wanted) -> Gradients:
    thread_count()
    grad_x, grad_weight = (
        empty(len(grad) if wanted.x else 0, inputs),
        empty(grad.shape[1] if wanted.weight else 0, inputs),
    )
    infinity.scatter(padded(grad, 1, 1), padded(places, 1, 1), grad_x, grad_weight)
    return torch.from_numpy(grad_x), torch.from_numpy(grad_weight)


def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    if not all_finite(x, weight):
        return reference.forward(x, weight, mask, p)
    if result := small_p.forward(x, weight, mask, p):
        return result
    shape, threads = (len(x), len(weight)), thread_count()
    chunk, cutoff = chunk_size(x.shape[1]), _cutoff(p, x.shape[1])
    xs, ws = masked_rows(x, mask, ROWS, chunk), padded(weight, PANEL, chunk)
    if p < _SPARSE_FROM:
        peaks = padded(_largest(x, weight, mask)[0], ROWS, PANEL)
        chunks = torch.full(peaks.shape, -1).numpy()
    else:
        peaks, chunks = (empty(len(x) + -len(x) % ROWS, len(ws), dtype) for dtype in (torch.float32, torch.int64))
        support.find_support(xs, ws, peaks, chunks, chunk, cutoff, empty(threads, support.scratch_size(ws.shape[1])))
    sums = zeros(*peaks.shape)
    finite.sum_powers(
        xs, ws, scale_from(torch.from_numpy(peaks)).numpy(), chunks, chunk, _power(p, x.shape[1]), sums, threads
    )
    peak, total = cropped(peaks, *shape), cropped(sums, *shape)
    return distance_from(peak, total, p), Saved(Route.OWN_PEAK, peak, total, cropped(chunks, *shape))


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
) -> Gradients:
    if saved.route is Route.SHARED_UNIT:
        return small_p.backward(grad, x, weight, mask, p, saved)
    chunk, power = chunk_size(x.shape[1]), _power(p, x.shape[1])
    xs, ws = masked_rows(x, mask, ROWS, chunk), padded(weight, LINE, chunk)
    scale, gain = scale_from(saved.divisor), gain_from(grad, saved.total, p)
    scales, gains, chunks = (padded(matrix, ROWS, LINE) for matrix in (scale, gain, saved.support))
    grad_x, grad_weight = zeros(len(scales), ws.shape[1]), zeros(*ws.shape)
    finite.sum_slopes(xs, ws, scales, gains, chunks, chunk, power, grad_x, grad_weight, thread_count())
    return cropped(grad_x, *x.shape), cropped(grad_weight, *weight.shape)


def bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if not all_finite(lower, upper, weight):
        return reference.bounds(lower, upper, weight)
    return _excess(lower, upper, weight)[0], _excess(upper, lower, weight)[0]


def ranked(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    if (terms := len(coefficients)) > ranking.MOST_TERMS or not all_finite(high, low, weight):
        return reference.ranked(high, low, weight, coefficients)
    chunk, threads = chunk_size(high.shape[1]), thread_count()
    highs, lows, ws = padded(high, ROWS, chunk), padded(low, ROWS, chunk), padded(weight, PANEL, chunk)
    sums, places = empty(len(highs), len(ws)), empty(len(highs) * terms, len(ws), torch.int32)
    panels = empty(threads, ws.shape[1] * PANEL).reshape(threads, -1, PANEL)
    ranking.rank(highs, lows, ws, chunk, padded(coefficients[None], 1, LINE), sums, places, panels)
    places = np.ascontiguousarray(places.reshape(len(highs), terms, -1)[: len(high), :, : len(weight)])
    return cropped(sums, len(high), len(weight)), torch.from_numpy(places)


def _whole_lines(*matrices: Tensor) -> bool:
    """Whether the log-sum-exp kernels apply. Padding would add terms to their sums."""
    return matrices[0].shape[1] % LINE == 0 and all_finite(*matrices)


def exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    if not _whole_lines(x):
        return reference.exponentials(x, t, dtype)
    thread_count()
    result, shifts = torch.empty(len(x), 2 * x.shape[1], dtype=dtype), empty(1, len(x))
    elementwise.exponentials(padded(x, 1, 1), t, as_matrix(result), shifts)
    return result, torch.from_numpy(shifts[0])


def product(left: Tensor, right: Tensor) -> Tensor:
    with denormals.flushed():  # at a high temperature, most products of factors are that small
        return reference.product(left, right)


def contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    if factors.shape[1] % (2 * LINE):
        return reference.contract(factors, products, scale)
    result = empty(len(factors), factors.shape[1] // 2)
    with denormals.flushed():
        elementwise.contract(as_matrix(factors), as_matrix(products), float(scale), result)
    return torch.from_numpy(result)


def smooth_entries(x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, distance: Tensor) -> None:
    if _whole_lines(x, weight):
        pairs = padded(lost.nonzero(), 1, 1)
        elementwise.entries(masked_rows(x, mask, 1, 1), padded(weight, 1, 1), t, pairs, distance.numpy())
    else:
        reference.smooth_entries(x, weight, mask, t, lost, distance)


def smooth_slopes(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, into: Gradients
) -> None:
    if _whole_lines(x, weight):
        grads, ws, pairs = (padded(matrix, 1, 1) for matrix in (grad, weight, lost.nonzero()))
        grad_x = zeros(*x.shape) if into[0] is None else into[0].numpy()
        grad_weight = zeros(*weight.shape) if into[1] is None else into[1].numpy()
        elementwise.slopes(grads, masked_rows(x, mask, 1, 1), ws, t, pairs, grad_x, grad_weight, thread_count())
    else:
        reference.smooth_slopes(grad, x, weight, mask, t, lost, into)
