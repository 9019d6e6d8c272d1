"""Sums of (|x − w| / largest)^p, and their gradients, over the live inputs alone.

A strip is STRIP rows of the batch, laid along the lanes. Each input has a range over the strip, and so a greatest
distance from a neuron's weight. The input is live for that neuron if this exceeds the neuron's floor, under which no
term counts. In a trained layer at a large p, few inputs are live.

An array "in strips" has a row of STRIP lanes for each input, or each output, of each strip.
"""

from typing import Any

import numpy as np
from numba import prange

from .constants import specialised
from .masking import Rows, run_minus
from .power import Power, slope, term
from .target import STRIP, Matrix, inline, kernel, routine
from .tiling import pack, share
from .vectors import (
    MAGNITUDE,
    Lanes,
    as_bits,
    as_floats,
    count_ones,
    item,
    lane_flags,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)

_FLAGS = 8
"""Inputs that are tested together."""
_SET_BITS = np.array([sorted(range(_FLAGS), key=lambda n: not byte >> n & 1) for byte in range(1 << _FLAGS)], np.int32)
"""For each byte, first the places of the bits that are set."""
_STAGE = 128
"""Inputs after which the search for peaks raises its floor."""
_BLOCK = 512
"""Inputs of a strip that stay in the cache while the neurons go by."""
_UNROLLED_FROM, _UNROLLED_BELOW = 12, 65
"""Each of these whole p has inner loops of its own. Above them, too few inputs are live for that to matter."""

Layer = tuple[Rows, Matrix, Matrix, Matrix]
"""The inputs in strips, the weights, and each input's highest and lowest value, with a row for each strip."""
Entries = tuple[int, int]
"""A strip and a neuron."""
Live = tuple[Matrix, int]
"""A row that lists inputs, and how many it holds."""


@routine
def _list_live(layer: Layer, entries: Entries, start: int, stop: int, floor: float, listed: Matrix) -> int:
    """List the live inputs from `start` to `stop`, and count them. A branch here could not be predicted."""
    (_, weight, highs, lows), (strip, o), count = layer, entries, 0
    for i in range(start, stop, _FLAGS):
        w = load(weight, o, i, _FLAGS)
        flags = lane_flags(maximum(load(highs, strip, i, _FLAGS) - w, w - load(lows, strip, i, _FLAGS)) > floor)
        store(listed, 0, count, load(_SET_BITS, flags, 0, _FLAGS) + i)
        count += count_ones(flags)
    return count


@inline
def _differences(layer: Layer, entries: Entries, i: int) -> Lanes:
    x, weight, (strip, o) = layer[0], layer[1], entries
    return run_minus(x, strip * weight.shape[1] + i, 0, splat(item(weight, o, i), STRIP))


@inline
def _row(layer: Layer, entries: Entries) -> int:
    """Where the entries lie, in strips."""
    return entries[0] * len(layer[1]) + entries[1]


@routine
def _raise_peaks(layer: Layer, entries: Entries, start: int, stop: int, listed: Matrix, peaks: Matrix) -> None:
    """The floor is the least peak so far: an input that stays under it raises none."""
    best = load(peaks, _row(layer, entries), 0, STRIP)
    for stage in range(start, stop, _STAGE):
        count = _list_live(layer, entries, stage, min(stage + _STAGE, stop), -lane_maximum(0.0 - best), listed)
        for n in range(count):
            i = item(listed, 0, n)
            best = maximum(as_floats(as_bits(_differences(layer, entries, i)) & MAGNITUDE), best)
    store(peaks, _row(layer, entries), 0, best)


@inline
def _add_powers(
    p: float, cutoff: float, layer: Layer, entries: Entries, live: Live, scale: Matrix, total: Matrix
) -> None:
    at = _row(layer, entries)
    factors, sums = load(scale, at, 0, STRIP), splat(0.0, STRIP)
    for n in range(live[1]):
        i = item(live[0], 0, n)
        sums = sums + term(_differences(layer, entries, i) * factors, (p, cutoff))
    store(total, at, 0, load(total, at, 0, STRIP) + sums)


@inline
def _add_slopes(
    p: float, cutoff: float, layer: Layer, entries: Entries, live: Live, scale: Matrix, gain: Matrix,
    grad_x: Matrix, slab: Matrix, first: int,
) -> None:  # fmt: skip
    """`slab` holds the weights' gradient from the input `first` on."""
    at, first_row, o = _row(layer, entries), entries[0] * layer[1].shape[1], entries[1]
    for n in range(live[1]):
        i = item(live[0], 0, n)
        scaled = _differences(layer, entries, i) * load(scale, at, 0, STRIP)
        slopes = slope(scaled, (p, cutoff)) * load(gain, at, 0, STRIP)
        store(grad_x, first_row + i, 0, load(grad_x, first_row + i, 0, STRIP) + slopes)
        store(slab, o, i - first, item(slab, o, i - first) - lane_sum(slopes))


def _at_any_p(function: Any) -> Any:
    """For kernels: `_at_any_p(f)(p, rest)` is `f(p, *rest)`, unrolled where it can be."""
    unrolled = specialised(function, range(_UNROLLED_FROM, _UNROLLED_BELOW))

    @routine
    def choose(p: float, rest: tuple) -> None:
        if isinstance(p, int) and _UNROLLED_FROM <= p < _UNROLLED_BELOW:
            unrolled(np.int64(p), rest)
        else:
            function(p, *rest)

    return choose


_any_powers, _any_slopes = _at_any_p(_add_powers), _at_any_p(_add_slopes)


@inline
def _own_outputs(strips: int, outputs: int, strip: int, thread: int, threads: int) -> tuple[int, int]:
    """The start and stop of the neurons that a thread takes in a strip. Threads share a strip only where they must."""
    first, end = share(strips * outputs, 1, thread, threads)
    return max(first - strip * outputs, 0), min(end - strip * outputs, outputs)


@kernel
def find_peaks(x: Rows, weight: Matrix, highs: Matrix, lows: Matrix, peaks: Matrix, threads: int) -> None:
    """Fill the zeroed `peaks`, in strips, with the largest |x − w|."""
    outputs, inputs = weight.shape
    for thread in prange(threads):
        layer, listed = (x, weight, highs, lows), np.empty((1, _BLOCK), np.int32)
        for strip in range(len(highs)):
            first, end = _own_outputs(len(highs), outputs, strip, np.int64(thread), threads)
            for start in range(0, inputs, _BLOCK):
                for o in range(first, end):
                    _raise_peaks(layer, (strip, o), start, min(start + _BLOCK, inputs), listed, peaks)


@kernel
def sum_powers(
    x: Rows, weight: Matrix, highs: Matrix, lows: Matrix, floors: Matrix, scale: Matrix, power: Power,
    total: Matrix, threads: int,
) -> None:  # fmt: skip
    """Add Σ (|x − w| · scale)^p to `total`. Both are in strips, and `floors` is (strips, outputs)."""
    (outputs, inputs), (p, cutoff) = weight.shape, power
    for thread in prange(threads):
        layer, listed = (x, weight, highs, lows), np.empty((1, _BLOCK), np.int32)
        for strip in range(len(highs)):
            first, end = _own_outputs(len(highs), outputs, strip, np.int64(thread), threads)
            for start in range(0, inputs, _BLOCK):
                for o in range(first, end):
                    stop = min(start + _BLOCK, inputs)
                    count = _list_live(layer, (strip, o), start, stop, item(floors, strip, o), listed)
                    _any_powers(p, (cutoff, layer, (strip, o), (listed, count), scale, total))


@kernel
def sum_slopes(
    x: Rows, weight: Matrix, highs: Matrix, lows: Matrix, floors: Matrix, scale: Matrix, gain: Matrix, power: Power,
    grad_x: Matrix, slabs: Matrix,
) -> None:  # fmt: skip
    """Add gain · sign(x − w) · (|x − w| · scale)^(p − 1) to `grad_x`, in strips, and take it from `slabs`.

    Each thread has inputs of its own, and so its own part of both gradients. The weights' gradient is cut into a slab
    of columns for each thread. If they shared its rows, cores with no cache in common would slow each other down.
    """
    (outputs, inputs), (p, cutoff), width = weight.shape, power, slabs.shape[2]
    for thread in prange(len(slabs)):
        layer, listed = (x, weight, highs, lows), np.empty((1, _BLOCK), np.int32)
        slab, first = slabs[thread], np.int64(thread) * width
        end = min(first + width, inputs)
        for start in range(first, end, _BLOCK):
            for strip in range(len(highs)):
                for o in range(outputs):
                    stop = min(start + _BLOCK, end)
                    count = _list_live(layer, (strip, o), start, stop, item(floors, strip, o), listed)
                    _any_slopes(p, (cutoff, layer, (strip, o), (listed, count), scale, gain, grad_x, slab, first))


@kernel
def to_strips(matrix: Matrix, stack: Matrix) -> None:
    """Fill `stack`, which is (strips, columns, STRIP), with whole lines of columns. Torch is several times slower."""
    for strip in prange(len(stack)):
        pack(matrix, np.int64(strip) * STRIP, stack[strip])
