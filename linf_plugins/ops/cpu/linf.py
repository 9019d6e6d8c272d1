"""The exact ℓ∞ distance, its gradient and its interval bounds.

The kernels compute max(0, maxᵢ(highᵢ − wᵢ), maxᵢ(wᵢ − lowᵢ)) for every entry. With high = low = x this is the distance.
With the corners of a box it is the upper bound, and with the corners swapped it is the lower bound.

Most terms are skipped. A large difference needs an extreme value on at least one side, so each row of inputs and each
row of weights lists its few highest and lowest values, and only terms with a listed value are computed. Every other
term is at most the sum of the two lists' thresholds, even after rounding, which is monotone. An entry whose best term
reaches that sum is finished. The remaining entries are scanned in full.

Results are handled as the bits of their floats. They are never negative, so their bits have the same order, and
processors have more execution ports for integer comparisons.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..backend import Gradients, NeedsGrad
from ..checks import Case, check_linf_backward, check_linf_bounds, check_linf_forward
from ..first_use import checked
from .arrays import (
    all_finite,
    copy_transposed,
    empty,
    is_thin,
    layer_case,
    pack,
    to_cropped_tensor,
    to_padded_array,
    zeros,
)
from .compiler import LINE, STRIP, Matrix, inline, routine
from .threads import Team, fork, kernel, thread_count, thread_range, thread_span
from .vectors import (
    Lanes,
    as_bits,
    item,
    lane_flags,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    prefetch,
    scratch,
    splat,
    store,
    trailing_zeros,
    where,
)

Extremes = tuple[Matrix, Matrix, Matrix]
"""The indices, values and thresholds of the extremes of a matrix.

The highest values of row r are listed in row 2r of the indices and values, and its lowest in row 2r + 1. Column 0 of
the indices holds the length of the list, and the other columns hold i + 1 for input i. No unlisted high value of row r
exceeds `thresholds[0, r]`, and no unlisted low value, negated, exceeds `thresholds[1, r]`.
"""

_MAX_BISECTIONS = 12
_PREFETCH_ROWS = 4
_TWO_LINES = 2 * LINE  # the dimensions of a scratch matrix must be constants


@inline
def _find_threshold(values: Matrix, row: int, sign: float, max_count: int) -> float:
    """Bisect for a value that at most `max_count` elements of sign · row exceed, and if possible nearly that many."""
    highest = splat(-np.inf, LINE)
    negated_lowest = splat(-np.inf, LINE)
    for i in range(0, values.shape[1], LINE):
        line = load(values, row, i, LINE) * sign
        highest = maximum(line, highest)
        negated_lowest = maximum(0.0 - line, negated_lowest)
    top = lane_maximum(highest)
    bottom = -lane_maximum(negated_lowest)
    for _ in range(_MAX_BISECTIONS):
        middle = np.float32(0.6 * top + 0.4 * bottom)
        counts = splat(0, LINE)
        for i in range(0, values.shape[1], LINE):
            counts = counts - (load(values, row, i, LINE) * sign > middle)  # a true lane is −1
        count = lane_sum(counts)
        if count > max_count:
            bottom = middle
        else:
            top = middle
            if 4 * count >= 3 * max_count:
                break
    return top


@routine
def _list_row(values: Matrix, row: int, side: int, extremes: Extremes) -> None:
    """List the highest values of a row if `side` is 0, or its lowest if `side` is 1."""
    indices, listed, thresholds = extremes
    sign = np.float32(1 - 2 * side)
    threshold = _find_threshold(values, row, sign, indices.shape[1] - 1)
    count = 0
    for start in range(0, values.shape[1], 4 * LINE):
        flags = 0
        for i in range(start, min(start + 4 * LINE, values.shape[1]), LINE):
            flags |= lane_flags(load(values, row, i, LINE) * sign > threshold) << (i - start)
        while flags:
            i = start + trailing_zeros(flags)
            count += 1
            store(indices, 2 * row + side, count, i + 1)
            store(listed, 2 * row + side, count, item(values, row, i))
            flags &= flags - 1
    store(indices, 2 * row + side, 0, count)
    store(thresholds, side, row, threshold)


@kernel
def list_extremes(team: Team, high: Matrix, low: Matrix, extremes: Extremes) -> None:
    """List the highest values in each row of `high`, and the lowest in each row of `low`."""
    thread, threads = fork(team)
    for row in thread_range(len(high), thread, threads):
        for side in range(2):
            _list_row(low if side else high, row, side, extremes)


@inline
def _keep_larger(term: Lanes, index: int, best: Lanes, best_index: Lanes) -> tuple[Lanes, Lanes]:
    return maximum(as_bits(term), best), where(as_bits(term) > best, index, best_index)


@inline
def _sweep(
    extremes: Extremes, row: int, sign: int, lows: Matrix, highs: Matrix, best: Lanes, argmax: Lanes
) -> tuple[Lanes, Lanes]:
    """Update a strip of entries with the terms between one row's extremes and a packed strip of the other operand.

    `sign` is 1 if the row holds inputs, and −1 if it holds weights.
    """
    indices, listed, _ = extremes
    for n in range(1, item(indices, 2 * row, 0) + 1):
        i = item(indices, 2 * row, n)
        term = item(listed, 2 * row, n) - load(lows, i - 1, 0, STRIP)
        best, argmax = _keep_larger(term, sign * i, best, argmax)
    for n in range(1, item(indices, 2 * row + 1, 0) + 1):
        i = item(indices, 2 * row + 1, n)
        term = load(highs, i - 1, 0, STRIP) - item(listed, 2 * row + 1, n)
        best, argmax = _keep_larger(term, -sign * i, best, argmax)
    return best, argmax


@routine
def _scan_entry(high: Matrix, low: Matrix, weight: Matrix, b: int, o: int, result: Matrix, argmax: Matrix) -> None:
    """Compute one entry from all of its terms."""
    best = splat(0, LINE)
    best_line = splat(0, LINE)
    for i in range(0, weight.shape[1], LINE):
        w = load(weight, o, i, LINE)
        term = maximum(load(high, b, i, LINE) - w, w - load(low, b, i, LINE))
        best, best_line = _keep_larger(term, i, best, best_line)
    overall = lane_maximum(best)
    winners = best > overall - 1
    line = lane_maximum(best_line & winners)
    i = line + trailing_zeros(lane_flags(winners & (best_line > line - 1)))
    signed_index = i + 1 if item(high, b, i) > item(weight, o, i) else -i - 1
    store(result, b, o, overall)
    store(argmax, b, o, 0 if overall == 0 else signed_index)


@routine
def _sweep_weight_extremes(
    extremes: Extremes, b: int, lows: Matrix, highs: Matrix, outputs: tuple[int, int], block: Matrix,
    result: Matrix, argmax: Matrix,
) -> None:  # fmt: skip
    """Initialise the strip of rows at `b` from the terms whose weight is listed."""
    for left in range(outputs[0], outputs[1], LINE):
        for n in range(LINE):
            best, best_index = _sweep(extremes, left + n, -1, lows, highs, splat(0, STRIP), splat(0, STRIP))
            store(block, n, 0, best)
            store(block, LINE + n, 0, best_index)
        copy_transposed(block, 0, LINE, result, b, left)
        copy_transposed(block, LINE, LINE, argmax, b, left)


@routine
def _sweep_input_extremes(
    high: Matrix, low: Matrix, weight: Matrix, input_extremes: Extremes, weight_extremes: Extremes, o: int,
    panel: Matrix, rows: int, result: Matrix, argmax: Matrix,
) -> None:  # fmt: skip
    """Finish the strip of outputs at `o`: add the terms whose input is listed, then scan the undecided entries."""
    input_thresholds = input_extremes[2]
    weight_thresholds = weight_extremes[2]
    for b in range(rows):
        for line in range(o, o + STRIP, LINE):
            prefetch(result, b + _PREFETCH_ROWS, line)
            prefetch(argmax, b + _PREFETCH_ROWS, line)
        best = load(result, b, o, STRIP)
        best, best_index = _sweep(input_extremes, b, 1, panel, panel, best, load(argmax, b, o, STRIP))
        store(result, b, o, best)
        store(argmax, b, o, best_index)
        above = item(input_thresholds, 0, b) + load(weight_thresholds, 1, o, STRIP)
        below = item(input_thresholds, 1, b) + load(weight_thresholds, 0, o, STRIP)
        undecided = lane_flags(as_bits(maximum(above, below)) > best)
        while undecided:
            _scan_entry(high, low, weight, b, o + trailing_zeros(undecided), result, argmax)
            undecided &= undecided - 1


@kernel
def search(
    team: Team, high: Matrix, low: Matrix, weight: Matrix, input_extremes: Extremes, weight_extremes: Extremes,
    rows: int, result: Matrix, argmax: Matrix, panels: Matrix,
) -> None:  # fmt: skip
    """Fill the first `rows` rows of `result` and `argmax`, using the extremes. Each thread has two panels."""
    thread, threads = fork(team)
    block = scratch(_TWO_LINES, STRIP, np.int32)
    is_box = high.ctypes.data != low.ctypes.data
    lows = panels[thread, 0]
    highs = panels[thread, int(is_box)]
    outputs = thread_span(len(weight), STRIP, thread, threads)
    for b in range(0, len(high), STRIP):
        pack(low, b, lows)
        if is_box:
            pack(high, b, highs)
        _sweep_weight_extremes(weight_extremes, b, lows, highs, outputs, block, result, argmax)
    for o in range(outputs[0], outputs[1], STRIP):
        pack(weight, o, lows)
        _sweep_input_extremes(high, low, weight, input_extremes, weight_extremes, o, lows, rows, result, argmax)


@kernel
def scan(team: Team, high: Matrix, low: Matrix, weight: Matrix, result: Matrix, argmax: Matrix) -> None:
    """Fill `result` and `argmax` from all terms. The shorter operand is the inner loop, so it stays in the cache."""
    thread, threads = fork(team)
    more_rows = len(high) > len(weight)
    for entry in thread_range(len(high) * len(weight), thread, threads):
        outer, inner = divmod(entry, min(len(high), len(weight)))
        b = outer if more_rows else inner
        o = inner if more_rows else outer
        _scan_entry(high, low, weight, b, o, result, argmax)


def _find_extremes(high: Matrix, low: Matrix) -> Extremes:
    rows, inputs = high.shape
    length = 1 + round(math.sqrt(inputs))  # two random lists of this length probably have an input in common
    extremes = (empty(2 * rows, length, torch.int32), empty(2 * rows, length), empty(2, rows))
    list_extremes(thread_count(), high, low, extremes)
    return extremes


class _Layer:
    """A layer's padded weights and their extremes, which both interval bounds share."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self.rows = len(x)
        self.outputs = len(weight)
        thin = is_thin(x, weight)
        self.row_unit = 1 if thin else STRIP
        self.weight = self.pad(weight)
        self.extremes = None if thin else _find_extremes(self.weight, self.weight)

    def pad(self, matrix: Tensor) -> Matrix:
        return to_padded_array(matrix, self.row_unit, LINE)

    def maximize(self, high: Matrix, low: Matrix) -> tuple[Tensor, Tensor]:
        """Compute `largest_term` from padded inputs."""
        threads = thread_count()
        result = empty(len(high), len(self.weight), torch.int32)
        argmax = empty(len(high), len(self.weight), torch.int32)
        if self.extremes is None:
            scan(threads, high, low, self.weight, result, argmax)
        else:
            panels = empty(threads, 2 * high.shape[1] * STRIP).reshape(threads, 2, -1, STRIP)
            input_extremes = _find_extremes(high, low)
            search(threads, high, low, self.weight, input_extremes, self.extremes, self.rows, result, argmax, panels)
        shape = (self.rows, self.outputs)
        return to_cropped_tensor(result.view(np.float32), *shape), to_cropped_tensor(argmax, *shape)


def largest_term(high: Tensor, low: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest max(0, high − w, w − low) of each entry, and its argmax. All values must be finite."""
    layer = _Layer(high, weight)
    highs = layer.pad(high)
    return layer.maximize(highs, highs if low is high else layer.pad(low))


@checked(check_linf_forward, layer_case, reference.linf_forward)
def _linf_forward(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    if mask is None:
        return largest_term(x, x, weight)
    lowest, highest = weight.aminmax()  # with these values, no masked term is positive
    return largest_term(x.where(mask, lowest), x.where(mask, highest), weight)


def linf_forward(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    launch = _linf_forward if all_finite(x, weight) else reference.linf_forward
    return launch(x, weight, mask)


@checked(check_linf_bounds, lambda lower, upper, weight: layer_case(lower, weight), reference.linf_bounds)
def _linf_bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    layer = _Layer(lower, weight)
    low = layer.pad(lower)
    high = layer.pad(upper)
    nearest, _ = layer.maximize(low, high)
    farthest, _ = layer.maximize(high, low)
    return nearest, farthest


def linf_bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    launch = _linf_bounds if all_finite(lower, upper, weight) else reference.linf_bounds
    return launch(lower, upper, weight)


@inline
def _add_at(matrix: Matrix, row: int, argmax: int, grad: float) -> None:
    i = max(abs(argmax) - 1, 0)
    sign = np.float32(np.int32(argmax > 0) - np.int32(argmax < 0))
    store(matrix, row, i, item(matrix, row, i) + grad * sign)


@kernel
def scatter(team: Team, grad: Matrix, argmax: Matrix, grad_x: Matrix, grad_weight: Matrix) -> None:
    """Add the gradient of each entry at its largest term. A gradient with no rows is skipped."""
    thread, threads = fork(team)
    for b in thread_range(len(grad_x), thread, threads):
        for o in range(grad.shape[1]):
            _add_at(grad_x, b, item(argmax, b, o), item(grad, b, o))
    for line in thread_range(-(-len(grad_weight) // LINE), thread, threads):
        left = line * LINE
        for b in range(len(grad)):
            prefetch(grad, b + _PREFETCH_ROWS, left)
            prefetch(argmax, b + _PREFETCH_ROWS, left)
            for o in range(left, min(left + LINE, len(grad_weight))):
                _add_at(grad_weight, o, item(argmax, b, o), -item(grad, b, o))


@checked(check_linf_backward, lambda grad, *_: Case(grad.device, (7, 37, 19)), reference.linf_backward)
def linf_backward(grad: Tensor, argmax: Tensor, inputs: int, needs: NeedsGrad) -> Gradients:
    rows, outputs = grad.shape
    grad_x = zeros(rows if needs.x else 0, inputs)
    grad_weight = zeros(outputs if needs.weight else 0, inputs)
    scatter(thread_count(), to_padded_array(grad), to_padded_array(argmax), grad_x, grad_weight)
    return torch.from_numpy(grad_x), torch.from_numpy(grad_weight)
