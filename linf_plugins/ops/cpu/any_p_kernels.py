"""Sums of (|x − w| / largest)^p, and their gradients, over the live inputs alone.

A strip is STRIP rows of the batch, laid along the lanes. Each input has a range over the strip, and so a greatest
distance from a neuron's weight. The input is live for that neuron if this exceeds the neuron's floor, under which no
term counts. In a trained layer at a large p, few inputs are live.

An array "in strips" has a row of STRIP lanes for each input, or each output, of each strip.
"""

import numpy as np

from .masking import Rows, run_minus
from .power import Power, slope, term
from .target import LINE, STRIP, Matrix, inline, routine
from .team import Team, fork, kernel
from .tiling import own, pack, share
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
    scratch,
    splat,
    store,
)

_FLAGS = 8
"""Inputs that are listed together."""
_SET_BITS = np.array([sorted(range(_FLAGS), key=lambda n: not byte >> n & 1) for byte in range(1 << _FLAGS)], np.int32)
"""For each byte, first the places of the bits that are set."""
_STAGE = 128
"""Inputs after which the search for peaks raises its floor."""
_BLOCK = 512
"""Inputs of a strip that stay in the cache while the neurons go by."""
NARROW_FROM = 0.8
"""From this cutoff, near p = 100, so few terms count that a second test of the live inputs saves more than it costs."""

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
    for i in range(start, stop, LINE):
        w = load(weight, o, i, LINE)
        flags = lane_flags(maximum(load(highs, strip, i, LINE) - w, w - load(lows, strip, i, LINE)) > floor)
        for offset in range(0, LINE, _FLAGS):
            byte = flags >> offset & 0xFF
            store(listed, 0, count, load(_SET_BITS, byte, 0, _FLAGS) + (i + offset))
            count += count_ones(byte)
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
def _raise_peaks(layer: Layer, entries: Entries, start: int, stop: int, listed: Matrix, peaks: Matrix) -> float:
    """The floor is the least peak so far: an input that stays under it raises none. It returns the last floor."""
    best = load(peaks, _row(layer, entries), 0, STRIP)
    for stage in range(start, stop, _STAGE):
        count = _list_live(layer, entries, stage, min(stage + _STAGE, stop), -lane_maximum(0.0 - best), listed)
        for n in range(count):
            i = item(listed, 0, n)
            best = maximum(as_floats(as_bits(_differences(layer, entries, i)) & MAGNITUDE), best)
    store(peaks, _row(layer, entries), 0, best)
    return -lane_maximum(0.0 - best)


@routine
def _narrow(layer: Layer, entries: Entries, live: Live, scale: Matrix, cutoff: float) -> int:
    """Keep the listed inputs that have a term above its own row's cutoff, and count them."""
    (listed, count), kept = live, 0
    factors, least = load(scale, _row(layer, entries), 0, STRIP), np.float32(cutoff).view(np.int32)
    for n in range(count):
        i = item(listed, 0, n)
        store(listed, 0, kept, i)
        kept += lane_flags((as_bits(_differences(layer, entries, i) * factors) & MAGNITUDE) > least) != 0
    return kept


@inline
def _add_powers(power: Power, layer: Layer, entries: Entries, live: Live, scale: Matrix, total: Matrix) -> None:
    at = _row(layer, entries)
    factors, sums = load(scale, at, 0, STRIP), splat(0.0, STRIP)
    for n in range(live[1]):
        i = item(live[0], 0, n)
        sums = sums + term(_differences(layer, entries, i) * factors, power)
    store(total, at, 0, load(total, at, 0, STRIP) + sums)


@inline
def _add_slopes(
    power: Power, layer: Layer, entries: Entries, live: Live, scale: Matrix, gain: Matrix,
    grad_x: Matrix, slab: Matrix, first: int,
) -> None:  # fmt: skip
    """`slab` holds the weights' gradient from the input `first` on."""
    at, first_row, o = _row(layer, entries), entries[0] * layer[1].shape[1], entries[1]
    for n in range(live[1]):
        i = item(live[0], 0, n)
        scaled = _differences(layer, entries, i) * load(scale, at, 0, STRIP)
        slopes = slope(scaled, power) * load(gain, at, 0, STRIP)
        if len(grad_x):
            store(grad_x, first_row + i, 0, load(grad_x, first_row + i, 0, STRIP) + slopes)
        store(slab, o, i - first, item(slab, o, i - first) - lane_sum(slopes))


@inline
def _own_outputs(strips: int, outputs: int, strip: int, thread: int, threads: int) -> tuple[int, int]:
    """The start and stop of the neurons that a thread takes in a strip. Threads share a strip only where they must."""
    first, end = share(strips * outputs, 1, thread, threads)
    return max(first - strip * outputs, 0), min(end - strip * outputs, outputs)


@inline
def _sure_peak(layer: Layer, entries: Entries) -> float:
    """A distance that every row of the strip reaches, since some input's whole range lies that far from its weight."""
    (_, weight, highs, lows), (strip, o), best = layer, entries, splat(0.0, LINE)
    for i in range(0, weight.shape[1], LINE):
        w = load(weight, o, i, LINE)
        best = maximum(maximum(load(lows, strip, i, LINE) - w, w - load(highs, strip, i, LINE)), best)
    return lane_maximum(best)


@kernel
def find_peaks(team: Team, layer: Layer, peaks: Matrix, floors: Matrix) -> None:
    """Fill `peaks`, in strips, with the largest |x − w|, and `floors`, (strips, outputs), with each row's least."""
    thread, threads = fork(team)
    (outputs, inputs), listed = layer[1].shape, scratch(1, _BLOCK, np.int32)
    for strip in range(len(floors)):
        first, end = _own_outputs(len(floors), outputs, strip, thread, threads)
        for o in range(first, end):
            least = 0.0 if isinstance(layer[0], tuple) else _sure_peak(layer, (strip, o))  # a mask may hide that input
            store(peaks, _row(layer, (strip, o)), 0, splat(least, STRIP))
        for start in range(0, inputs, _BLOCK):
            for o in range(first, end):
                least = _raise_peaks(layer, (strip, o), start, min(start + _BLOCK, inputs), listed, peaks)
                store(floors, strip, o, least)


@kernel
def sum_powers(team: Team, layer: Layer, floors: Matrix, scale: Matrix, power: Power, total: Matrix) -> None:
    """Add Σ (|x − w| · scale)^p to `total`. Both are in strips."""
    thread, threads = fork(team)
    (outputs, inputs), listed = layer[1].shape, scratch(1, _BLOCK, np.int32)
    for strip in range(len(floors)):
        first, end = _own_outputs(len(floors), outputs, strip, thread, threads)
        for start in range(0, inputs, _BLOCK):
            for o in range(first, end):
                stop = min(start + _BLOCK, inputs)
                count = _list_live(layer, (strip, o), start, stop, item(floors, strip, o), listed)
                if power[1] > NARROW_FROM:
                    count = _narrow(layer, (strip, o), (listed, count), scale, power[1])
                _add_powers(power, layer, (strip, o), (listed, count), scale, total)


@kernel
def sum_slopes(
    team: Team, layer: Layer, floors: Matrix, scale: Matrix, gain: Matrix, power: Power, grad_x: Matrix, slabs: Matrix
) -> None:
    """Add gain · sign(x − w) · (|x − w| · scale)^(p − 1) to `grad_x`, in strips, and take it from `slabs`.

    Each thread has inputs of its own, and so its own part of both gradients. The weights' gradient is cut into a slab
    of columns for each thread. If they shared its rows, cores with no cache in common would slow each other down.
    """
    thread, _ = fork(team)
    (outputs, inputs), listed = layer[1].shape, scratch(1, _BLOCK, np.int32)
    slab, first = slabs[thread], thread * slabs.shape[2]
    end = min(first + slabs.shape[2], inputs)
    for start in range(first, end, _BLOCK):
        for strip in range(len(floors)):
            for o in range(outputs):
                stop = min(start + _BLOCK, end)
                count = _list_live(layer, (strip, o), start, stop, item(floors, strip, o), listed)
                if power[1] > NARROW_FROM:
                    count = _narrow(layer, (strip, o), (listed, count), scale, power[1])
                _add_slopes(power, layer, (strip, o), (listed, count), scale, gain, grad_x, slab, first)


@kernel
def transpose_each(team: Team, stack: Matrix, result: Matrix) -> None:
    """Of two stacks of matrices, whose sides are multiples of 8. Torch is several times slower."""
    for n in own(len(stack), *fork(team)):
        pack(stack[n], 0, result[n])
