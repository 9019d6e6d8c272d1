"""The ℓp distance for any finite p, as peak · (Σ (|x − w| / peak)^p)^(1/p), and its gradients.

Dividing by the peak, the entry's largest term, prevents overflow. Terms far below the peak are negligible, and the
kernels skip most of them:

- A *strip* is STRIP rows of the batch, one in each lane. An array *in strips* has one row of STRIP lanes for each
  input, or for each output, of each strip.
- Within a strip each input has a range of values, which bounds its distance from a neuron's weight.
- An input is *active* for a neuron if that bound exceeds a threshold, below which no term matters in any row.

In a trained layer at a large p, few inputs are active.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..backend import Gradients, NeedsGrad, Route, Saved
from ..checks import Case, check_lp_backward, check_lp_forward
from ..first_use import checked
from .arrays import (
    Rows,
    empty,
    layer_case,
    load_minus,
    pack,
    repeat_last_row,
    to_cropped_tensor,
    to_padded_array,
    zeros,
)
from .compiler import LINE, STRIP, Matrix, inline, routine
from .power import Power, abs_power, cutoff_for, magnitude, power_, power_slope
from .threads import Team, fork, kernel, thread_count, thread_range, thread_span
from .vectors import (
    MAGNITUDE,
    Lanes,
    as_bits,
    count_ones,
    item,
    lane_flags,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    scratch,
    splat,
    store,
)

Layer = tuple[Rows, Matrix, Matrix, Matrix]
"""The inputs in strips, the weights, and the (strips, inputs) maxima and minima of the inputs."""
Position = tuple[int, int]
"""The indices of a strip and of a neuron, which select STRIP entries."""
Active = tuple[Matrix, int]
"""A one-row matrix of the indices of active inputs, and their number."""

_MAX_SQUARING_P = 4096
"""Above this p, repeated squaring loses more precision than exp2 and log2 do."""
_MIN_FILTER_CUTOFF = 0.8
"""Above this cutoff, near p = 100, so few terms matter that testing the active inputs row by row saves time."""
_STAGE = 128
"""The search for peaks raises its threshold after this many inputs."""
_BLOCK = 512
"""This many inputs of a strip stay in the cache while the kernels loop over the neurons."""
_SET_BITS = np.array([sorted(range(8), key=lambda n: not byte >> n & 1) for byte in range(256)], np.int32)
"""Row n starts with the positions of the bits that are set in the byte n."""


@routine
def _list_active(layer: Layer, position: Position, start: int, stop: int, threshold: float, indices: Matrix) -> int:
    """List the active inputs from `start` to `stop`, and return their number. This avoids unpredictable branches."""
    _, weight, highs, lows = layer
    strip, o = position
    count = 0
    for i in range(start, stop, LINE):
        w = load(weight, o, i, LINE)
        flags = lane_flags(maximum(load(highs, strip, i, LINE) - w, w - load(lows, strip, i, LINE)) > threshold)
        for offset in range(0, LINE, 8):
            byte = flags >> offset & 0xFF
            store(indices, 0, count, load(_SET_BITS, byte, 0, 8) + (i + offset))
            count += count_ones(byte)
    return count


@inline
def _differences(layer: Layer, position: Position, i: int) -> Lanes:
    x, weight, _, _ = layer
    strip, o = position
    return load_minus(x, strip * weight.shape[1] + i, 0, splat(item(weight, o, i), STRIP))


@inline
def _entry_row(layer: Layer, position: Position) -> int:
    """Return the row that holds a position's entries in an array in strips."""
    strip, o = position
    return strip * len(layer[1]) + o


@routine
def _filter_active(layer: Layer, position: Position, active: Active, scale: Matrix, cutoff: float) -> int:
    """Keep only the active inputs whose scaled term exceeds the cutoff in some row, and return their number."""
    indices, count = active
    factors = load(scale, _entry_row(layer, position), 0, STRIP)
    cutoff_bits = np.float32(cutoff).view(np.int32)
    kept = 0
    for n in range(count):
        i = item(indices, 0, n)
        store(indices, 0, kept, i)
        kept += lane_flags((as_bits(_differences(layer, position, i) * factors) & MAGNITUDE) > cutoff_bits) != 0
    return kept


@inline
def _thread_outputs(strips: int, outputs: int, strip: int, thread: int, threads: int) -> tuple[int, int]:
    """Return the start and stop of a thread's neurons in a strip. Threads share as few strips as possible."""
    first, end = thread_span(strips * outputs, 1, thread, threads)
    return max(first - strip * outputs, 0), min(end - strip * outputs, outputs)


@inline
def _guaranteed_peak(layer: Layer, position: Position) -> float:
    """Return a lower bound on the peak of every row: the largest gap between an input's range and its weight."""
    _, weight, highs, lows = layer
    strip, o = position
    best = splat(0.0, LINE)
    for i in range(0, weight.shape[1], LINE):
        w = load(weight, o, i, LINE)
        best = maximum(maximum(load(lows, strip, i, LINE) - w, w - load(highs, strip, i, LINE)), best)
    return lane_maximum(best)


@routine
def _update_peaks(layer: Layer, position: Position, start: int, stop: int, indices: Matrix, peaks: Matrix) -> float:
    """Update the peaks with the inputs from `start` to `stop`, and return the smallest peak.

    The threshold is the smallest peak so far, because an input that stays below it cannot raise any peak.
    """
    best = load(peaks, _entry_row(layer, position), 0, STRIP)
    for stage in range(start, stop, _STAGE):
        count = _list_active(layer, position, stage, min(stage + _STAGE, stop), -lane_maximum(0.0 - best), indices)
        for n in range(count):
            best = maximum(magnitude(_differences(layer, position, item(indices, 0, n))), best)
    store(peaks, _entry_row(layer, position), 0, best)
    return -lane_maximum(0.0 - best)


@kernel
def find_peaks(team: Team, layer: Layer, peaks: Matrix, min_peaks: Matrix) -> None:
    """Fill `peaks`, in strips, with the largest |x − w|, and the (strips, outputs) `min_peaks` with their minima."""
    thread, threads = fork(team)
    outputs, inputs = layer[1].shape
    indices = scratch(1, _BLOCK, np.int32)
    for strip in range(len(min_peaks)):
        first, end = _thread_outputs(len(min_peaks), outputs, strip, thread, threads)
        for o in range(first, end):
            # With a mask, the input that guarantees a peak may be masked in some rows.
            initial = 0.0 if isinstance(layer[0], tuple) else _guaranteed_peak(layer, (strip, o))
            store(peaks, _entry_row(layer, (strip, o)), 0, splat(initial, STRIP))
        for start in range(0, inputs, _BLOCK):
            for o in range(first, end):
                smallest = _update_peaks(layer, (strip, o), start, min(start + _BLOCK, inputs), indices, peaks)
                store(min_peaks, strip, o, smallest)


@inline
def _add_powers(power: Power, layer: Layer, position: Position, active: Active, scale: Matrix, total: Matrix) -> None:
    indices, count = active
    row = _entry_row(layer, position)
    factors = load(scale, row, 0, STRIP)
    sums = splat(0.0, STRIP)
    for n in range(count):
        sums = sums + abs_power(_differences(layer, position, item(indices, 0, n)) * factors, power)
    store(total, row, 0, load(total, row, 0, STRIP) + sums)


@kernel
def sum_powers(team: Team, layer: Layer, thresholds: Matrix, scale: Matrix, power: Power, total: Matrix) -> None:
    """Add Σ (|x − w| · scale)^p to `total`. Both `scale` and `total` are in strips."""
    thread, threads = fork(team)
    outputs, inputs = layer[1].shape
    cutoff = power[1]
    indices = scratch(1, _BLOCK, np.int32)
    for strip in range(len(thresholds)):
        first, end = _thread_outputs(len(thresholds), outputs, strip, thread, threads)
        for start in range(0, inputs, _BLOCK):
            for o in range(first, end):
                stop = min(start + _BLOCK, inputs)
                count = _list_active(layer, (strip, o), start, stop, item(thresholds, strip, o), indices)
                if cutoff > _MIN_FILTER_CUTOFF:
                    count = _filter_active(layer, (strip, o), (indices, count), scale, cutoff)
                _add_powers(power, layer, (strip, o), (indices, count), scale, total)


@inline
def _add_slopes(
    power: Power, layer: Layer, position: Position, active: Active, scale: Matrix, gain: Matrix,
    grad_x: Matrix, slab: Matrix, first_input: int,
) -> None:  # fmt: skip
    """Accumulate the gradients of the active inputs. `slab` holds the weight gradient from `first_input` on."""
    strip, o = position
    indices, count = active
    row = _entry_row(layer, position)
    first_row = strip * layer[1].shape[1]
    for n in range(count):
        i = item(indices, 0, n)
        scaled = _differences(layer, position, i) * load(scale, row, 0, STRIP)
        slopes = power_slope(scaled, power) * load(gain, row, 0, STRIP)
        if len(grad_x):
            store(grad_x, first_row + i, 0, load(grad_x, first_row + i, 0, STRIP) + slopes)
        store(slab, o, i - first_input, item(slab, o, i - first_input) - lane_sum(slopes))


@kernel
def sum_slopes(
    team: Team, layer: Layer, thresholds: Matrix, scale: Matrix, gain: Matrix, power: Power,
    grad_x: Matrix, slabs: Matrix,
) -> None:  # fmt: skip
    """Add gain · sign(x − w) · (|x − w| · scale)^(p − 1) to `grad_x`, in strips, and subtract it from `slabs`.

    The inputs are divided among the threads, so each thread owns a part of both gradients. Each thread's columns of the
    weight gradient are a separate slab, because cores without a common cache slow each other down on shared rows.
    """
    thread, _ = fork(team)
    outputs, inputs = layer[1].shape
    cutoff = power[1]
    indices = scratch(1, _BLOCK, np.int32)
    slab = slabs[thread]
    first = thread * slabs.shape[2]
    end = min(first + slabs.shape[2], inputs)
    for start in range(first, end, _BLOCK):
        for strip in range(len(thresholds)):
            for o in range(outputs):
                stop = min(start + _BLOCK, end)
                count = _list_active(layer, (strip, o), start, stop, item(thresholds, strip, o), indices)
                if cutoff > _MIN_FILTER_CUTOFF:
                    count = _filter_active(layer, (strip, o), (indices, count), scale, cutoff)
                _add_slopes(power, layer, (strip, o), (indices, count), scale, gain, grad_x, slab, first)


@kernel
def transpose_stack(team: Team, stack: Matrix, result: Matrix) -> None:
    """Transpose each matrix of a stack, several times faster than torch. The dimensions must be multiples of 8."""
    thread, threads = fork(team)
    for n in thread_range(len(stack), thread, threads):
        pack(stack[n], 0, result[n])


def _transpose_and_flatten(stack: Matrix) -> Matrix:
    count, rows, columns = stack.shape
    if rows % 8 or columns % 8:
        return torch.from_numpy(stack).mT.contiguous().flatten(0, 1).numpy()
    result = empty(count * columns, rows)
    transpose_stack(thread_count(), stack, result.reshape(count, columns, rows))
    return result


def _group_rows(matrix: Tensor, column_unit: int) -> Tensor:
    """Pad a matrix with zeros, and reshape it to (strips, STRIP, columns)."""
    return torch.from_numpy(to_padded_array(matrix, STRIP, column_unit)).unflatten(0, (-1, STRIP))


def _to_strips(matrix: Tensor, column_unit: int = 1) -> Matrix:
    return _transpose_and_flatten(_group_rows(matrix, column_unit).numpy())


def _from_strips(strips: Matrix, rows: int, columns: int) -> Tensor:
    stack = strips.reshape(math.ceil(rows / STRIP), -1, STRIP)
    return to_cropped_tensor(_transpose_and_flatten(stack), rows, columns)


def _strip_minima(entries: Tensor) -> Tensor:
    """Return the (strips, outputs) minima of a (batch, outputs) tensor."""
    return _group_rows(repeat_last_row(entries, STRIP), 1).amin(1)


def _fill_last_strip(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Pad the batch with copies of its last row. Unlike zeros, they do not widen any range."""
    return repeat_last_row(x.detach(), STRIP), None if mask is None else repeat_last_row(mask, STRIP)


def _input_ranges(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the maximum and the minimum of each input in each strip, ignoring masked values."""
    high = x if mask is None else x.where(mask, -math.inf)
    low = x if mask is None else x.where(mask, math.inf)
    return _group_rows(high, LINE).amax(1), _group_rows(low, LINE).amin(1)


def _prepare_layer(x: Tensor, weight: Tensor, mask: Tensor | None) -> Layer:
    x, mask = _fill_last_strip(x, mask)
    rows = _to_strips(x, LINE) if mask is None else (_to_strips(x * mask, LINE), _to_strips(-mask.float(), LINE))
    highs, lows = _input_ranges(x, mask)
    return rows, to_padded_array(weight, 1, LINE), highs.numpy(), lows.numpy()


def active_fraction(x: Tensor, weight: Tensor, mask: Tensor | None, p: float, peaks: Tensor) -> float:
    """Return the fraction of the terms that the kernels would compute, given the peaks. Use it on small samples."""
    highs, lows = _input_ranges(*_fill_last_strip(x, mask))
    weights = torch.from_numpy(to_padded_array(weight, 1, LINE))
    bounds = torch.maximum(highs[:, None] - weights, weights - lows[:, None])
    thresholds = _strip_minima(peaks)[..., None] * cutoff_for(p, x.shape[1])
    return int((bounds > thresholds).count_nonzero()) / bounds.numel()


def _uses_squaring(p: float) -> bool:
    return p.is_integer() and p <= _MAX_SQUARING_P


def _power_for(p: float, inputs: int) -> Power:
    return int(p) if _uses_squaring(p) else p, cutoff_for(p, inputs)


def _reciprocal(peak: Tensor) -> Tensor:
    return peak.clamp_min(torch.finfo(peak.dtype).tiny).reciprocal_()


def _case(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> Case:
    """Return one case for all p that run the same code: even, odd or fractional, and with or without filtering."""
    even_p = 200 if cutoff_for(p, x.shape[1]) > _MIN_FILTER_CUTOFF else 40
    remainder = p % 2 if _uses_squaring(p) else 0.5
    return layer_case(x, weight, mask, even_p + remainder)


@checked(check_lp_forward, _case, reference.lp_forward)
def lp_forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    layer = _prepare_layer(x, weight, mask)
    strips = math.ceil(len(x) / STRIP)
    threads = thread_count()
    peaks = empty(strips * len(weight), STRIP)
    min_peaks = empty(strips, len(weight))
    find_peaks(threads, layer, peaks, min_peaks)

    thresholds = min_peaks * cutoff_for(p, x.shape[1])
    scales = _reciprocal(torch.from_numpy(peaks)).numpy()
    totals = zeros(*peaks.shape)
    sum_powers(threads, layer, thresholds, scales, _power_for(p, x.shape[1]), totals)

    peak = _from_strips(peaks, len(x), len(weight))
    total = _from_strips(totals, len(x), len(weight))
    # The largest scaled term is 1, up to rounding, unless the peak is denormal. An infinite peak makes the total NaN.
    distance = power_(total.clone(), 1 / p).nan_to_num_(1.0).clamp_min_(1).mul_(peak)
    return distance, Saved(Route.PEAK_SCALED, peak, total)


@checked(partial(check_lp_backward, lp_forward), lambda grad, *args: _case(*args[:4]), reference.lp_backward)
def lp_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, needs: NeedsGrad
) -> Gradients:
    layer = _prepare_layer(x, weight, mask)
    thresholds = _strip_minima(saved.divisor).mul_(cutoff_for(p, x.shape[1])).numpy()
    scales = _to_strips(_reciprocal(saved.divisor))
    gains = _to_strips(power_(saved.total.clamp_min(1e-30), 1 / p - 1).mul_(grad))
    threads = thread_count()
    slab_width = LINE * math.ceil(x.shape[1] / (LINE * threads))
    slabs = zeros(threads * len(weight), slab_width).reshape(threads, -1, slab_width)
    strips = zeros(layer[2].size if needs.x else 0, STRIP)
    sum_slopes(threads, layer, thresholds, scales, gains, _power_for(p, x.shape[1]), strips, slabs)

    grad_x = _from_strips(strips, *x.shape) if needs.x else None
    grad_weight = torch.from_numpy(slabs).transpose(0, 1).flatten(1).numpy()
    return grad_x, to_cropped_tensor(grad_weight, *weight.shape)
