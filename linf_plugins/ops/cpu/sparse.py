"""CPU kernels for sparse distance layers, and for the step of pruning that decides which terms are needed.

A batch is processed in strips of `STRIP` rows. Each strip is transposed into a panel, so that a term is one contiguous
load, one subtraction and one maximum for all its rows. Small batches are processed row by row.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .. import sparse
from ..checks import Case
from ..first_use import checked
from ..sparse import Terms
from .arrays import empty, zeros
from .compiler import LINE, STRIP, Matrix, inline, routine
from .power import abs_power
from .threads import Team, fork, kernel, thread_count, thread_range
from .vectors import (
    MAGNITUDE,
    Lanes,
    as_bits,
    count_ones,
    item,
    lane_flags,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    transpose,
    where,
)

TermArrays = tuple[Matrix, Matrix, Matrix]
"""The fields of `Terms`. The indices and weights are matrices with one row."""

MIN_ROWS_FOR_STRIPS = 6
_INFINITY_BITS = 0x7F800000
_SMALLEST = 1e-30
"""Powers are taken of at least this value, so that their logarithms are finite."""


@inline
def _load_transposed(matrix: Matrix, row: int, last_row: int, column: int) -> tuple[Lanes, ...]:
    """Return the columns of an 8 × 8 block. Rows beyond `last_row` repeat that row."""
    return transpose(
        (
            load(matrix, min(row, last_row), column, 8),
            load(matrix, min(row + 1, last_row), column, 8),
            load(matrix, min(row + 2, last_row), column, 8),
            load(matrix, min(row + 3, last_row), column, 8),
            load(matrix, min(row + 4, last_row), column, 8),
            load(matrix, min(row + 5, last_row), column, 8),
            load(matrix, min(row + 6, last_row), column, 8),
            load(matrix, min(row + 7, last_row), column, 8),
        )
    )


@routine
def _read_strip(matrix: Matrix, start: int, panel: Matrix) -> None:
    """Transpose the rows from `start` into a panel. Spare lanes repeat the last row of the matrix."""
    last_row = len(matrix) - 1
    columns = matrix.shape[1]
    for first_lane in range(0, STRIP, LINE):
        for column in range(0, columns - 7, 8):
            for lane in range(first_lane, first_lane + LINE, 8):
                block = _load_transposed(matrix, start + lane, last_row, column)
                for n in range(8):
                    store(panel, column + n, lane, block[n])
    for column in range(columns - columns % 8, columns):
        for lane in range(STRIP):
            store(panel, column, lane, item(matrix, min(start + lane, last_row), column))


@routine
def _write_strip(panel: Matrix, matrix: Matrix, start: int) -> None:
    """Transpose a panel into the rows from `start`, leaving out its spare lanes."""
    rows = min(STRIP, len(matrix) - start)
    columns = matrix.shape[1]
    for lane in range(0, rows - 7, 8):
        for column in range(0, columns - 7, 8):
            block = _load_transposed(panel, column, columns, lane)
            for n in range(8):
                store(matrix, start + lane + n, column, block[n])
    for lane in range(rows):
        done = columns - columns % 8 if lane < rows - rows % 8 else 0
        for column in range(done, columns):
            store(matrix, start + lane, column, item(panel, column, lane))


@routine
def _fill(panel: Matrix, value: float) -> None:
    for row in range(len(panel)):
        store(panel, row, 0, splat(value, STRIP))


@inline
def _strips(matrix: Matrix, thread: int, threads: int) -> range:
    """Return the first row of each of a thread's strips."""
    return range(thread * STRIP, len(matrix), threads * STRIP)


@inline
def _nan_lanes(panel: Matrix) -> Lanes:
    """Return NaN in the lanes that hold a NaN anywhere in the panel, and 0 in the others."""
    largest = splat(0, STRIP)
    for row in range(len(panel)):
        largest = maximum(as_bits(load(panel, row, 0, STRIP)) & MAGNITUDE, largest)
    return where(largest > _INFINITY_BITS, np.nan, splat(0.0, STRIP))


@inline
def _segments(terms: TermArrays, neuron: int, start: int) -> tuple[int, int, int]:
    """Return where a neuron's terms x − w start, where its terms w − x start, and where they end."""
    middle = start + item(terms[0], neuron, 0)
    return start, middle, middle + item(terms[0], neuron, 1)


@inline
def _largest_term(high: Matrix, low: Matrix, terms: TermArrays, span: tuple[int, int, int]) -> Lanes:
    """Return the largest of 0 and a neuron's terms high − w and w − low."""
    _, indices, weight = terms
    largest = splat(0.0, STRIP)
    for t in range(span[0], span[1]):
        largest = maximum(largest, load(high, item(indices, 0, t), 0, STRIP) - item(weight, 0, t))
    for t in range(span[1], span[2]):
        largest = maximum(largest, item(weight, 0, t) - load(low, item(indices, 0, t), 0, STRIP))
    return largest


@routine
def _strip_maxima(high: Matrix, low: Matrix, terms: TermArrays, bias: Matrix, output: Matrix) -> None:
    nan = _nan_lanes(high)
    if high.ctypes.data != low.ctypes.data:
        nan = nan + _nan_lanes(low)
    span = (0, 0, 0)
    for neuron in range(len(output)):
        span = _segments(terms, neuron, span[2])
        store(output, neuron, 0, _largest_term(high, low, terms, span) + item(bias, 0, neuron) + nan)


@kernel
def _exact_in_strips(
    team: Team,
    corners: tuple[Matrix, ...],
    terms: TermArrays,
    bias: Matrix,
    outputs: tuple[Matrix, ...],
    panels: Matrix,
) -> None:
    thread, threads = fork(team)
    inputs = corners[0].shape[1]
    first = panels[thread, :inputs]
    last = panels[thread, (len(corners) - 1) * inputs : len(corners) * inputs]
    result = panels[thread, len(corners) * inputs :]
    for start in _strips(corners[0], thread, threads):
        _read_strip(corners[0], start, first)
        if len(corners) > 1:
            _read_strip(corners[-1], start, last)
            _strip_maxima(last, first, terms, bias, result)
            _write_strip(result, outputs[-1], start)
        _strip_maxima(first, last, terms, bias, result)
        _write_strip(result, outputs[0], start)


@inline
def _larger_bits(value: float, bits: int) -> int:
    """Floats that are not negative are ordered like their bits, and the integer maximum has a shorter latency."""
    return max(np.float32(value).view(np.int32), bits)  # type: ignore[return-value]


@kernel
def _exact_in_rows(team: Team, high: Matrix, low: Matrix, terms: TermArrays, bias: Matrix, output: Matrix) -> None:
    thread, threads = fork(team)
    _, indices, weight = terms
    for row in thread_range(len(high), thread, threads):
        has_nan = False
        for column in range(high.shape[1]):
            has_nan |= np.isnan(item(high, row, column)) | np.isnan(item(low, row, column))
        span = (0, 0, 0)
        for neuron in range(output.shape[1]):
            span = _segments(terms, neuron, span[2])
            bits = np.int32(0)
            for t in range(span[0], span[1]):
                bits = _larger_bits(item(high, row, item(indices, 0, t)) - item(weight, 0, t), bits)
            for t in range(span[1], span[2]):
                bits = _larger_bits(item(weight, 0, t) - item(low, row, item(indices, 0, t)), bits)
            value = np.int32(bits).view(np.float32) + item(bias, 0, neuron)
            store(output, row, neuron, np.float32(np.nan) if has_nan else value)


@inline
def _term(high: Matrix, low: Matrix, terms: TermArrays, span: tuple[int, int, int], t: int) -> Lanes:
    _, indices, weight = terms
    if t < span[1]:
        return load(high, item(indices, 0, t), 0, STRIP) - item(weight, 0, t)
    return item(weight, 0, t) - load(low, item(indices, 0, t), 0, STRIP)


@inline
def _power(base: Lanes, exponent: float) -> Lanes:
    return abs_power(base, (exponent, _SMALLEST))


@inline
def _relative_power(value: Lanes, largest: Lanes, inverse: Lanes, p: float) -> Lanes:
    """Return (value / largest)^(p − 1) where the value is positive, and 0 elsewhere."""
    zero = splat(0.0, STRIP)
    if p == math.inf:
        return where(value > 0.0, where(largest > value, 0.0, zero + 1.0), zero)
    powers = _power(where(largest > value, value * inverse, zero + 1.0), p - 1)
    # Negligible powers are dropped, because products with them would be denormal, and slow.
    return where((value > 0.0) & (powers > 1e-12), powers, zero)


@kernel
def _relaxed(
    team: Team,
    x: Matrix,
    terms: TermArrays,
    p: float,
    distances_or_grad: Matrix,
    grad_x: Matrix,
    grad_weight: Matrix,
    panels: Matrix,
) -> None:
    """Write the ℓp distances. If `grad_x` has rows, read their gradient and write the other two gradients instead."""
    thread, threads = fork(team)
    inputs = x.shape[1]
    is_backward = len(grad_x) > 0
    panel = panels[thread, :inputs]
    grad_panel = panels[thread, inputs : 2 * inputs]
    outputs = panels[thread, 2 * inputs :]
    for start in _strips(x, thread, threads):
        _read_strip(x, start, panel)
        if is_backward:
            _fill(grad_panel, 0.0)
            _read_strip(distances_or_grad, start, outputs)
            for lane in range(len(x) - start, STRIP):  # Spare lanes must not add to the weights' gradient.
                for neuron in range(len(outputs)):
                    store(outputs, neuron, lane, np.float32(0))
        span = (0, 0, 0)
        for neuron in range(len(outputs)):
            span = _segments(terms, neuron, span[2])
            largest = _largest_term(panel, panel, terms, span)
            inverse = _power(largest, -1.0)
            total = splat(0.0, STRIP)
            for t in range(span[0], span[2]):
                value = _term(panel, panel, terms, span, t)
                total = total + _relative_power(value, largest, inverse, p) * (value * inverse)
            total = maximum(total, 1.0)
            if not is_backward:
                store(outputs, neuron, 0, largest * _power(total, 1 / p))
                continue
            scale = load(outputs, neuron, 0, STRIP) * _power(total, 1 / p - 1)
            for t in range(span[0], span[2]):
                slope = scale * _relative_power(_term(panel, panel, terms, span, t), largest, inverse, p)
                slope = slope * (1.0 if t < span[1] else -1.0)
                index = item(terms[1], 0, t)
                store(grad_panel, index, 0, load(grad_panel, index, 0, STRIP) + slope)
                store(grad_weight, thread, t, item(grad_weight, thread, t) - lane_sum(slope))
        if is_backward:
            _write_strip(grad_panel, grad_x, start)
        else:
            _write_strip(outputs, distances_or_grad, start)


@inline
def _raise_limit(limits: Matrix, row: int, value: Lanes) -> None:
    store(limits, row, 0, maximum(value, load(limits, row, 0, STRIP)))


@kernel
def _choose_witnesses(
    team: Team, operands: tuple[Matrix, ...], terms: TermArrays, order: Matrix, uses: Matrix, panels: Matrix
) -> None:
    """See `choose_witnesses`. The inputs' ceilings are negated, so that both kinds of limit tighten by a maximum."""
    thread, threads = fork(team)
    lower, upper, floors, ceilings, input_floors, negated_input_ceilings = operands
    _, indices, weight = terms
    inputs = lower.shape[1]
    neurons = floors.shape[1]
    low = panels[thread, :inputs]
    high = panels[thread, inputs : 2 * inputs]
    limits = panels[thread, 2 * inputs : 4 * inputs]
    floor = panels[thread, 4 * inputs : 4 * inputs + neurons]
    ceiling = panels[thread, 4 * inputs + neurons :]
    for start in _strips(lower, thread, threads):
        _read_strip(lower, start, low)
        _read_strip(upper, start, high)
        _read_strip(floors, start, floor)
        _read_strip(ceilings, start, ceiling)
        _fill(limits, -np.inf)
        span = (0, 0, 0)
        for neuron in range(neurons):
            span = _segments(terms, neuron, span[2])
            # A ceiling applies to every term: x − w ≤ c means −x ≥ −w − c, and w − x ≤ c means x ≥ w − c.
            allowed = load(ceiling, neuron, 0, STRIP)
            if len(input_floors):
                for t in range(span[0], span[1]):
                    _raise_limit(limits, inputs + item(indices, 0, t), -item(weight, 0, t) - allowed)
                for t in range(span[1], span[2]):
                    _raise_limit(limits, item(indices, 0, t), item(weight, 0, t) - allowed)
            # A floor needs one term. Rounding may have put it just above the best term, which is then accepted.
            required = load(floor, neuron, 0, STRIP)
            if not lane_flags(required > 0.0):
                continue
            best = _largest_term(low, high, terms, span)
            required = where(required > best, best, required)
            pending = required > 0.0
            for rank in range(span[0], span[2]):
                t = item(order, 0, rank)
                chosen = pending & ((required > _term(low, high, terms, span, t)) ^ -1)
                if not lane_flags(chosen):
                    continue
                store(uses, thread, t, item(uses, thread, t) + count_ones(lane_flags(chosen)))
                index = item(indices, 0, t)
                offset = item(weight, 0, t)
                limit = where(chosen, required + (offset if t < span[1] else -offset), splat(-np.inf, STRIP))
                _raise_limit(limits, index if t < span[1] else inputs + index, limit)
                pending = pending ^ chosen
                if not lane_flags(pending):
                    break
        if len(input_floors):
            _write_strip(limits[:inputs], input_floors, start)
            _write_strip(limits[inputs:], negated_input_ceilings, start)


def _array(tensor: Tensor) -> Matrix:
    """Return a contiguous matrix. A vector becomes one row."""
    return np.ascontiguousarray(np.atleast_2d(tensor.numpy(force=True)))


def _term_arrays(terms: Terms) -> TermArrays:
    return _array(terms.counts).astype(np.int32, copy=False), _array(terms.indices), _array(terms.weight)


def _panels(batch: int, rows: int) -> Matrix:
    """Return a work area with this many rows for each thread that has a strip to process."""
    threads = min(thread_count(), math.ceil(batch / STRIP))
    return empty(threads * rows, STRIP).reshape(threads, rows, STRIP)


def _case(x: Tensor, terms: Terms, has_row_kernel: bool = False) -> Case:
    rows = 4 if has_row_kernel and len(x) < MIN_ROWS_FOR_STRIPS else STRIP + 11
    return Case(x.device, (rows, 19, 29), dtype=terms.indices.dtype)


@checked(sparse.check_exact, lambda corners, terms, _: _case(corners[0], terms, True), sparse.reference_exact)
def exact(corners: list[Tensor], terms: Terms, bias: Tensor) -> list[Tensor]:
    """Return the output at one point, or its bounds over the box between two corners."""
    batch, inputs = corners[0].shape
    arrays = tuple(_array(corner) for corner in corners)
    outputs = tuple(empty(batch, len(terms.counts)) for _ in corners)
    if batch < MIN_ROWS_FOR_STRIPS:
        for high, low, output in zip(arrays, reversed(arrays), outputs, strict=True):
            _exact_in_rows(min(batch, thread_count()), high, low, _term_arrays(terms), _array(bias), output)
    else:
        panels = _panels(batch, len(corners) * inputs + len(terms.counts))
        _exact_in_strips(len(panels), arrays, _term_arrays(terms), _array(bias), outputs, panels)
    return [torch.from_numpy(output) for output in outputs]


@checked(sparse.check_relaxed, lambda x, terms, *_: _case(x, terms), sparse.reference_distance)
def relaxed(x: Tensor, terms: Terms, bias: Tensor, p: float) -> Tensor:
    """Return the output at a finite p."""
    distances = empty(len(x), len(terms.counts))
    panels = _panels(len(x), 2 * x.shape[1] + len(terms.counts))
    _relaxed(len(panels), _array(x), _term_arrays(terms), p, distances, empty(0, 0), empty(0, 0), panels)
    return torch.from_numpy(distances).add_(bias.detach())


@checked(sparse.check_gradients, lambda _, x, terms, p: _case(x, terms), sparse.reference_gradients)
def gradients(grad: Tensor, x: Tensor, terms: Terms, p: float) -> tuple[Tensor, Tensor]:
    """Return the gradients for x and the weights."""
    panels = _panels(len(x), 2 * x.shape[1] + len(terms.counts))
    grad_x = empty(*x.shape)
    grad_weight = zeros(len(panels), len(terms.weight))
    _relaxed(len(panels), _array(x), _term_arrays(terms), p, _array(grad), grad_x, grad_weight, panels)
    return torch.from_numpy(grad_x), torch.from_numpy(grad_weight).sum(0)


def choose_witnesses(
    box: tuple[Tensor, Tensor], limits: tuple[Tensor, Tensor], terms: Terms, order: Tensor, is_first_layer: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose, for each input box and neuron, one term whose lower bound reaches the neuron's floor.

    No proof relies on this kernel, because a pruned net is certified from scratch. It therefore has no first-use check.

    Args:
        box: The bounds on the layer's inputs, each of shape (batch, inputs).
        limits: The floor and the ceiling that each neuron's bounds must keep, before its bias is added.
        terms: The layer's terms.
        order: The positions of the terms, sorted by neuron and then by preference.
        is_first_layer: Skip the limits on the inputs, which nothing needs.

    Returns:
        How often each term was chosen, and the floors and ceilings that the layer's inputs must keep in turn.
    """
    batch, inputs = box[0].shape
    panels = _panels(batch, 4 * inputs + 2 * len(terms.counts))
    floors = empty(0 if is_first_layer else batch, inputs)
    negated_ceilings = empty(*floors.shape)
    uses = np.zeros((len(panels), len(order)), np.int64)
    operands = (*map(_array, box), *map(_array, limits), floors, negated_ceilings)
    _choose_witnesses(len(panels), operands, _term_arrays(terms), _array(order), uses, panels)
    return torch.from_numpy(uses.sum(0)), torch.from_numpy(floors), -torch.from_numpy(negated_ceilings)
