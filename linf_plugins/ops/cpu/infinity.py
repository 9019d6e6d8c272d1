"""max(0, maxᵢ highᵢ − wᵢ, maxᵢ wᵢ − lowᵢ) for every pair of rows, exactly, from few of the terms.

With high = low = x that is the ℓ∞ distance. With the ends of a box, in either order, it is a bound on it.

A large difference needs an extreme value on one side or the other. So each row, of inputs and of weights,
lists its highest and lowest few values, and only terms with a listed value are computed. Every other term
is at most the difference of the two lists' thresholds, also after rounding, which is monotone. An entry
whose best term reaches that is finished. The rest are scanned in full.

A place is ±(i + 1), signed like x − w, or 0 where the result is 0. All values must be finite.
"""

import numpy as np

from .target import LINE, STRIP, Matrix, inline, routine
from .team import Team, fork, kernel
from .tiling import copy_transposed, own, pack, share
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
"""Places (after their count) and values, in row 2r for r's highs and 2r + 1 for its lows.

Then thresholds[side, r]: no unlisted high, and no unlisted negated low, exceeds it.
"""

_BISECTIONS = 12
_AHEAD = 4
_TWO_LINES = 2 * LINE


@inline
def _threshold(values: Matrix, row: int, sign: float, most: int) -> float:
    """A value that at most `most` of the signed row exceed, and if possible nearly that many."""
    highest, lowest = splat(-np.inf, LINE), splat(-np.inf, LINE)
    for i in range(0, values.shape[1], LINE):
        line = load(values, row, i, LINE) * sign
        highest, lowest = maximum(line, highest), maximum(0.0 - line, lowest)
    top, bottom = lane_maximum(highest), -lane_maximum(lowest)
    for _ in range(_BISECTIONS):
        middle = np.float32(0.6 * top + 0.4 * bottom)
        counts = splat(0, LINE)
        for i in range(0, values.shape[1], LINE):
            counts = counts - (load(values, row, i, LINE) * sign > middle)
        count = lane_sum(counts)
        if count > most:
            bottom = middle
        else:
            top = middle
            if 4 * count >= 3 * most:
                break
    return top


@routine
def _list_extremes(values: Matrix, row: int, side: int, extremes: Extremes) -> None:
    argmax, listed, thresholds = extremes
    sign, count = np.float32(1 - 2 * side), 0
    threshold = _threshold(values, row, sign, argmax.shape[1] - 1)
    for start in range(0, values.shape[1], 4 * LINE):
        flags = 0
        for i in range(start, min(start + 4 * LINE, values.shape[1]), LINE):
            flags |= lane_flags(load(values, row, i, LINE) * sign > threshold) << (i - start)
        while flags:
            i, count = start + trailing_zeros(flags), count + 1
            store(argmax, 2 * row + side, count, i + 1)
            store(listed, 2 * row + side, count, item(values, row, i))
            flags &= flags - 1
    store(argmax, 2 * row + side, 0, count)
    store(thresholds, side, row, threshold)


@inline
def _keep_better(term: Lanes, i: int, best: Lanes, place: Lanes) -> tuple[Lanes, Lanes]:
    # The best is never negative, and such floats have the order of their bits. More ports take integers.
    return maximum(as_bits(term), best), where(as_bits(term) > best, i, place)


@inline
def _sweep(
    extremes: Extremes, row: int, sign: int, lows: Matrix, highs: Matrix, best: Lanes, place: Lanes
) -> tuple[Lanes, Lanes]:
    """Set one row's extremes against a packed strip of the other operand. `sign` is 1 for a row of inputs."""
    argmax, listed, _ = extremes
    for n in range(1, item(argmax, 2 * row, 0) + 1):
        i = item(argmax, 2 * row, n)
        best, place = _keep_better(item(listed, 2 * row, n) - load(lows, i - 1, 0, STRIP), sign * i, best, place)
    for n in range(1, item(argmax, 2 * row + 1, 0) + 1):
        i = item(argmax, 2 * row + 1, n)
        best, place = _keep_better(load(highs, i - 1, 0, STRIP) - item(listed, 2 * row + 1, n), -sign * i, best, place)
    return best, place


@routine
def _scan(high: Matrix, low: Matrix, weight: Matrix, b: int, o: int, bests: Matrix, argmax: Matrix) -> None:
    best, line = splat(0, LINE), splat(0, LINE)
    for i in range(0, weight.shape[1], LINE):
        w = load(weight, o, i, LINE)
        best, line = _keep_better(maximum(load(high, b, i, LINE) - w, w - load(low, b, i, LINE)), i, best, line)
    overall = lane_maximum(best)
    winners = best > overall - 1
    last = lane_maximum(line & winners)
    i = last + trailing_zeros(lane_flags(winners & (line > last - 1)))
    store(bests, b, o, overall)
    store(argmax, b, o, 0 if overall == 0 else i + 1 if item(high, b, i) > item(weight, o, i) else -i - 1)


@routine
def _sweep_weights(
    of_weight: Extremes, b: int, lows: Matrix, highs: Matrix, outputs: tuple[int, int], block: Matrix,
    bests: Matrix, argmax: Matrix,
) -> None:  # fmt: skip
    for left in range(outputs[0], outputs[1], LINE):
        for n in range(LINE):
            best, place = _sweep(of_weight, left + n, -1, lows, highs, splat(0, STRIP), splat(0, STRIP))
            store(block, n, 0, best)
            store(block, LINE + n, 0, place)
        copy_transposed(block, 0, LINE, bests, b, left)
        copy_transposed(block, LINE, LINE, argmax, b, left)


@routine
def _sweep_inputs(
    high: Matrix, low: Matrix, weight: Matrix, of_input: Extremes, of_weight: Extremes, o: int, panel: Matrix,
    rows: tuple[int, int], bests: Matrix, argmax: Matrix,
) -> None:  # fmt: skip
    for b in range(rows[0], rows[1]):
        for line in range(o, o + STRIP, LINE):
            prefetch(bests, b + _AHEAD, line)
            prefetch(argmax, b + _AHEAD, line)
        best, place = _sweep(of_input, b, 1, panel, panel, load(bests, b, o, STRIP), load(argmax, b, o, STRIP))
        store(bests, b, o, best)
        store(argmax, b, o, place)
        above = item(of_input[2], 0, b) + load(of_weight[2], 1, o, STRIP)
        below = item(of_input[2], 1, b) + load(of_weight[2], 0, o, STRIP)
        unfinished = lane_flags(as_bits(maximum(above, below)) > best)
        while unfinished:
            _scan(high, low, weight, b, o + trailing_zeros(unfinished), bests, argmax)
            unfinished &= unfinished - 1


@kernel
def list_extremes(team: Team, high: Matrix, low: Matrix, extremes: Extremes) -> None:
    for row in own(len(high), *fork(team)):
        for side in range(2):
            _list_extremes(low if side else high, row, side, extremes)


@kernel
def search(
    team: Team, high: Matrix, low: Matrix, weight: Matrix, of_input: Extremes, of_weight: Extremes, rows: int,
    bests: Matrix, argmax: Matrix, panels: Matrix,
) -> None:  # fmt: skip
    """Fill the first `rows` of `bests`, as bits, and of `argmax`. Each thread has two panels."""
    thread, threads = fork(team)
    block, is_box = scratch(_TWO_LINES, STRIP, np.int32), high.ctypes.data != low.ctypes.data
    lows, highs = panels[thread, 0], panels[thread, int(is_box)]
    outputs = share(len(weight), STRIP, thread, threads)
    for b in range(0, len(high), STRIP):
        pack(low, b, lows)
        if is_box:
            pack(high, b, highs)
        _sweep_weights(of_weight, b, lows, highs, outputs, block, bests, argmax)
    for o in range(outputs[0], outputs[1], STRIP):
        pack(weight, o, lows)
        _sweep_inputs(high, low, weight, of_input, of_weight, o, lows, (0, rows), bests, argmax)


@kernel
def scan(team: Team, high: Matrix, low: Matrix, weight: Matrix, bests: Matrix, argmax: Matrix) -> None:
    """`search` for operands too thin to repay the lists."""
    for pair in own(len(high) * len(weight), *fork(team)):
        outer, inner = divmod(pair, min(len(high), len(weight)))
        b, o = (outer, inner) if len(high) > len(weight) else (inner, outer)
        _scan(high, low, weight, b, o, bests, argmax)


@inline
def _add_at(matrix: Matrix, row: int, place: int, grad: float) -> None:
    i = max(abs(place) - 1, 0)
    store(matrix, row, i, item(matrix, row, i) + grad * np.float32(np.int32(place > 0) - np.int32(place < 0)))


@kernel
def scatter(team: Team, grad: Matrix, argmax: Matrix, grad_x: Matrix, grad_weight: Matrix) -> None:
    """Add each entry's gradient at its largest term. A gradient with no rows is left out."""
    thread, threads = fork(team)
    for b in own(len(grad_x), thread, threads):
        for o in range(grad.shape[1]):
            _add_at(grad_x, b, item(argmax, b, o), item(grad, b, o))
    for strip in own(-(-len(grad_weight) // LINE), thread, threads):
        left = strip * LINE
        for b in range(len(grad)):
            prefetch(grad, b + _AHEAD, left)
            prefetch(argmax, b + _AHEAD, left)
            for o in range(left, min(left + LINE, len(grad_weight))):
                _add_at(grad_weight, o, item(argmax, b, o), -item(grad, b, o))
