"""The float32 CPU back end: pads tensors to whole tiles and launches the Numba kernels.

Each `checked` function is one route through the kernels. Its case names all that selects the code that Numba compiles.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import reference, trials
from ..back_end import Gradients, Route, Saved, Wanted
from ..first_use import checked
from ..peak_scaling import MAX_WHOLE
from ..trials import Case
from . import any_p, decay, denormals, elementwise, infinity, ranking, small_p
from .any_p_kernels import NARROW_FROM
from .bfloat16 import as_matrix
from .buffers import all_finite, chunk_size, cropped, empty, masked_rows, padded, zeros
from .target import LINE, PANEL, ROWS, STRIP, Matrix
from .team import thread_count

_THIN = 24
"""With fewer rows or outputs than this, scanning every term is faster than listing extremes."""
_LIVE_FROM = 12
"""Below this p nearly every input is live, and looking for those that are not is a waste."""
_FEW_LIVE = 0.4
"""Where at most this share of the pairs is live, visiting those beats the unrolled sweep of all."""
_SAMPLED_OUTPUTS = 64


def _case(x: Tensor, weight: Tensor, mask: Tensor | None = None) -> Case:
    rows = 5 if min(len(x), len(weight)) < _THIN else _THIN + 3
    return Case(x.device, (rows, 67, 211), masked=mask is not None)


def _small_p_case(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> Case:
    return _case(x, weight, mask)._replace(p=p)


def _any_p_case(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> Case:
    """One p stands for all that run the same code: even, odd or fractional, with or without narrowing."""
    even = 200 if any_p.cutoff(p, x.shape[1]) > NARROW_FROM else 40
    return _case(x, weight, mask)._replace(p=even + (p % 2 if p.is_integer() and p <= MAX_WHOLE else 0.5))


def _smooth_case(like: Tensor, mask: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Case:
    return Case(like.device, (7, 11, 3 * LINE), masked=mask is not None, dtype=dtype)


def _extremes(high: Matrix, low: Matrix) -> infinity.Extremes:
    rows, inputs = high.shape
    size = 1 + round(math.sqrt(inputs))  # two random lists of this length are likely to share an input
    extremes = empty(2 * rows, size, torch.int32), empty(2 * rows, size), empty(2, rows)
    infinity.list_extremes(thread_count(), high, low, extremes)
    return extremes


def _excess(high: Tensor, low: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """max(0, high − w, w − low) over the inputs, and where it lies."""
    shape, threads = (len(high), len(weight)), thread_count()
    unit = 1 if min(shape) < _THIN else STRIP
    highs, ws = padded(high, unit, LINE), padded(weight, unit, LINE)
    lows = highs if low is high else padded(low, unit, LINE)
    bests, argmax = empty(len(highs), len(ws), torch.int32), empty(len(highs), len(ws), torch.int32)
    if unit == 1:
        infinity.scan(threads, highs, lows, ws, bests, argmax)
    else:
        panels = empty(threads, 2 * ws.shape[1] * STRIP).reshape(threads, 2, -1, STRIP)
        extremes = _extremes(highs, lows), _extremes(ws, ws)
        infinity.search(threads, highs, lows, ws, *extremes, len(high), bests, argmax, panels)
    return cropped(bests.view("float32"), *shape), cropped(argmax, *shape)


@checked(trials.largest, _case, reference.largest)
def _largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if mask is None:
        return _excess(x, x, weight)
    least, greatest = weight.aminmax()
    return _excess(x.where(mask, least), x.where(mask, greatest), weight)  # so no masked term is positive


def largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return _largest(x, weight, mask) if all_finite(x, weight) else reference.largest(x, weight, mask)


@checked(trials.scatter, lambda grad, *_: Case(grad.device, (7, 37, 19)), reference.scatter)
def scatter(grad: Tensor, argmax: Tensor, inputs: int, wanted: Wanted) -> Gradients:
    grad_x, grad_weight = (
        zeros(len(grad) if wanted.x else 0, inputs),
        zeros(grad.shape[1] if wanted.weight else 0, inputs),
    )
    infinity.scatter(thread_count(), padded(grad, 1, 1), padded(argmax, 1, 1), grad_x, grad_weight)
    return torch.from_numpy(grad_x), torch.from_numpy(grad_weight)


_any_p_forward = checked(trials.forward, _any_p_case, reference.forward)(any_p.forward)
_small_p_forward = checked(trials.forward, _small_p_case, reference.forward)(small_p.forward)


def _few_are_live(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> bool:
    """Judged on one strip of rows, and a sample of the neurons."""
    if p < _LIVE_FROM or min(len(x), len(weight)) < _THIN:
        return False
    sample = x[:STRIP], weight[:: math.ceil(len(weight) / _SAMPLED_OUTPUTS)], None if mask is None else mask[:STRIP]
    return any_p.live_share(*sample, p, _largest(*sample)[0]) <= _FEW_LIVE


def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    if not all_finite(x, weight):
        return reference.forward(x, weight, mask, p)
    if small_p.takes(p) and not _few_are_live(x, weight, mask, p) and (result := _small_p_forward(x, weight, mask, p)):
        return result
    return _any_p_forward(x, weight, mask, p)


_any_p_backward = checked(
    partial(trials.backward, _any_p_forward),
    lambda grad, x, weight, mask, p, *_: _any_p_case(x, weight, mask, p),
    reference.backward,
)(any_p.backward)
_small_p_backward = checked(
    partial(trials.backward, _small_p_forward),
    lambda grad, x, weight, mask, p, *_: _small_p_case(x, weight, mask, p),
    reference.backward,
)(small_p.backward)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
) -> Gradients:
    """Both gradients come from one pass, and share nearly all of its work."""
    route = _small_p_backward if saved.route is Route.SHARED_UNIT else _any_p_backward
    return route(grad, x, weight, mask, p, saved, wanted)


@checked(trials.bounds, lambda lower, upper, weight: _case(lower, weight), reference.bounds)
def _bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _excess(lower, upper, weight)[0], _excess(upper, lower, weight)[0]


def bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return _bounds(lower, upper, weight) if all_finite(lower, upper, weight) else reference.bounds(lower, upper, weight)


@checked(
    trials.ranked,
    lambda high, low, weight, coefficients: Case(high.device, (9, 67, 307), terms=len(coefficients)),
    reference.ranked,
)
def _ranked(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    terms, chunk, threads = len(coefficients), chunk_size(high.shape[1]), thread_count()
    highs, lows, ws = padded(high, ROWS, chunk), padded(low, ROWS, chunk), padded(weight, PANEL, chunk)
    sums, argmax = empty(len(highs), len(ws)), empty(len(highs) * terms, len(ws), torch.int32)
    panels = empty(threads, ws.shape[1] * PANEL).reshape(threads, -1, PANEL)
    ranking.rank(threads, highs, lows, ws, chunk, padded(coefficients[None], 1, LINE), sums, argmax, panels)
    argmax = np.ascontiguousarray(argmax.reshape(len(highs), terms, -1)[: len(high), :, : len(weight)])
    return cropped(sums, len(high), len(weight)), torch.from_numpy(argmax)


def ranked(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    if len(coefficients) > ranking.MOST_TERMS or not all_finite(high, low, weight):
        return reference.ranked(high, low, weight, coefficients)
    return _ranked(high, low, weight, coefficients)


@checked(
    trials.decay_direction,
    lambda weight, p: Case(weight.device, (1, 7, 211), p=p if p == math.inf else 8.5),
    reference.decay_direction,
)
def _decay_direction(weight: Tensor, p: float) -> Tensor:
    rows = padded(weight, 1, LINE)
    result = empty(*rows.shape)
    decay.directions(thread_count(), rows, p, any_p.cutoff(p, weight.shape[1]), result)
    return cropped(result, *weight.shape)


def decay_direction(weight: Tensor, p: float) -> Tensor:
    return _decay_direction(weight, p) if all_finite(weight) else reference.decay_direction(weight, p)


def _whole_lines(*matrices: Tensor) -> bool:
    """Whether the log-sum-exp kernels apply. Padding would add terms to their sums."""
    return matrices[0].shape[1] % LINE == 0 and all_finite(*matrices)


@checked(trials.exponentials, lambda x, t, dtype: _smooth_case(x, dtype=dtype), reference.exponentials)
def _exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    result, shifts = torch.empty(len(x), 2 * x.shape[1], dtype=dtype), empty(1, len(x))
    elementwise.exponentials(thread_count(), padded(x, 1, 1), t, as_matrix(result), shifts)
    return result, torch.from_numpy(shifts[0])


def exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _exponentials(x, t, dtype) if _whole_lines(x) else reference.exponentials(x, t, dtype)


def product(left: Tensor, right: Tensor) -> Tensor:
    with denormals.flushed():  # at a high temperature, most products of factors are that small
        return reference.product(left, right)


@checked(trials.contract, lambda factors, *_: _smooth_case(factors, dtype=factors.dtype), reference.contract)
def _contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    result = empty(len(factors), factors.shape[1] // 2)
    with denormals.flushed():
        elementwise.contract(thread_count(), as_matrix(factors), as_matrix(products), float(scale), result)
    return torch.from_numpy(result)


def contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    route = reference.contract if factors.shape[1] % (2 * LINE) else _contract
    return route(factors, products, scale)


@checked(trials.smooth_entries, lambda x, weight, mask, *_: _smooth_case(x, mask), reference.smooth_entries)
def _smooth_entries(x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, distance: Tensor) -> None:
    pairs = padded(lost.nonzero(), 1, 1)
    elementwise.entries(thread_count(), masked_rows(x, mask, 1, 1), padded(weight, 1, 1), t, pairs, distance.numpy())


def smooth_entries(x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, distance: Tensor) -> None:
    route = _smooth_entries if _whole_lines(x, weight) else reference.smooth_entries
    route(x, weight, mask, t, lost, distance)


@checked(trials.smooth_slopes, lambda grad, x, weight, mask, *_: _smooth_case(x, mask), reference.smooth_slopes)
def _smooth_slopes(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, into: Gradients
) -> None:
    grads, ws, pairs = (padded(matrix, 1, 1) for matrix in (grad, weight, lost.nonzero()))
    grad_x = zeros(*x.shape) if into[0] is None else into[0].numpy()
    grad_weight = zeros(*weight.shape) if into[1] is None else into[1].numpy()
    rows, threads = masked_rows(x, mask, 1, 1), thread_count()
    for turn in range(threads):
        elementwise.slopes(threads, turn, grads, rows, ws, t, pairs, grad_x, grad_weight)


def smooth_slopes(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, into: Gradients
) -> None:
    route = _smooth_slopes if _whole_lines(x, weight) else reference.smooth_slopes
    route(grad, x, weight, mask, t, lost, into)
