"""A weighted sum of the k largest of max(0, highᵢ − wᵢ, wᵢ − lowᵢ) for every pair of rows, without sorting them all.

A first pass takes the maximum of each chunk of inputs. k terms reach the k-th largest of those maxima, so no smaller
term counts, and only about k chunks are opened. What they hold is inserted into one sorted vector.

Places are as in `infinity`, k rows of them for each row of inputs. All values must be finite.
"""

import numpy as np

from .target import CHUNKS, LINE, PANEL, ROWS, Matrix, inline, routine
from .team import Team, fork, kernel
from .tiling import pack, rectangle
from .vectors import (
    MAGNITUDE,
    Lanes,
    as_bits,
    item,
    join,
    lane_flags,
    lane_sum,
    load,
    maximum,
    scratch,
    shifted,
    splat,
    store,
    trailing_zeros,
    where,
    widen,
)

MOST_TERMS = LINE
_TILE = ROWS * PANEL
_CHUNKS_AND_FLOOR = CHUNKS + 1


@inline
def _excess(high: Matrix, low: Matrix, b: int, i: int, w: Lanes) -> Lanes:
    return maximum(item(high, b, i) - w, w - item(low, b, i))


@inline
def _chunk_maximum(high: Matrix, low: Matrix, b: int, panel: Matrix, start: int, stop: int) -> Lanes:
    best = splat(0.0, _TILE)
    for i in range(start, stop):
        w = load(panel, i, 0, PANEL)
        upper = _excess(high, low, b, i, w), _excess(high, low, b + 1, i, w)
        lower = _excess(high, low, b + 2, i, w), _excess(high, low, b + 3, i, w)
        best = maximum(join(upper + lower), best)
    return as_bits(best)


@inline
def _floor(peaks: Matrix, chunks: int, entry: int, terms: int) -> Lanes:
    """Just under the k-th largest maximum, as bits. Equal maxima count once, which only lowers it."""
    ceiling = splat(MAGNITUDE, PANEL)
    for _ in range(terms):
        best = splat(1, PANEL)
        for c in range(chunks):
            peak = load(peaks, c, entry, PANEL)
            best = where(ceiling > peak, maximum(best, peak), best)
        ceiling = best
    return ceiling - 1


@inline
def _word(peaks: Matrix, start: int, stop: int, floor: Lanes) -> Lanes:
    word = splat(0, _TILE)
    for c in range(stop - 1, start - 1, -1):
        word = word + word - (load(peaks, c, 0, _TILE) > floor)
    return word


@inline
def _chunks_above(peaks: Matrix, chunks: int, floor: Lanes) -> Lanes:
    """For each entry of a tile, a bit for each chunk whose maximum exceeds the floor."""
    return widen(_word(peaks, 0, min(chunks, 32), floor), _word(peaks, 32, chunks, floor))


@inline
def _select(
    high: Matrix, low: Matrix, weight: Matrix, b: int, o: int, opened: int, chunk: int, floor: int
) -> tuple[Lanes, Lanes]:
    """The terms above `floor` in the opened chunks, largest first, and their argmax."""
    best, place = splat(0.0, LINE), splat(0, LINE)
    while opened:
        start = trailing_zeros(opened) * chunk
        opened &= opened - 1
        for line in range(start, start + chunk, LINE):
            w = load(weight, o, line, LINE)
            flags = lane_flags(as_bits(maximum(load(high, b, line, LINE) - w, w - load(low, b, line, LINE))) > floor)
            while flags:
                i = line + trailing_zeros(flags)
                flags &= flags - 1
                above, below = item(high, b, i) - item(weight, o, i), item(weight, o, i) - item(low, b, i)
                term, at = splat(max(above, below), LINE), splat((i + 1) * (2 * np.int64(above > below) - 1), LINE)
                before = shifted(best, np.inf)
                moves, pushed = term > best, term > before
                best = where(moves, where(pushed, before, term), best)
                place = where(moves, where(pushed, shifted(place, 0), at), place)
    return best, place


@routine
def _ranked_panel(
    high: Matrix, low: Matrix, weight: Matrix, rows: tuple[int, int], o: int, panel: Matrix, chunk: int,
    coefficients: Matrix, sums: Matrix, argmax: Matrix, peaks: Matrix, found: Matrix,
) -> None:  # fmt: skip
    chunks, terms = high.shape[1] // chunk, len(argmax) // len(high)
    for top in range(rows[0], rows[1], ROWS):
        for c in range(chunks):
            store(peaks, c, 0, _chunk_maximum(high, low, top, panel, c * chunk, (c + 1) * chunk))
        for row in range(ROWS):
            store(peaks, CHUNKS, row * PANEL, _floor(peaks, chunks, row * PANEL, terms))
        store(found, 0, 0, _chunks_above(peaks, chunks, load(peaks, CHUNKS, 0, _TILE)))
        for entry in range(_TILE):
            b, output = top + entry // PANEL, o + entry % PANEL
            best, place = _select(
                high, low, weight, b, output, item(found, 0, entry), chunk, item(peaks, CHUNKS, entry)
            )
            store(sums, b, output, lane_sum(best * load(coefficients, 0, 0, LINE)))
            store(peaks, 0, 0, place)
            for rank in range(terms):
                store(argmax, b * terms + rank, output, item(peaks, 0, rank))


@kernel
def rank(
    team: Team, high: Matrix, low: Matrix, weight: Matrix, chunk: int, coefficients: Matrix, sums: Matrix,
    argmax: Matrix, panels: Matrix,
) -> None:  # fmt: skip
    """Fill `sums` and `argmax`. `coefficients` is one line, padded with zeros. Each thread has a panel."""
    thread, threads = fork(team)
    peaks, found = scratch(_CHUNKS_AND_FLOOR, _TILE, np.int32), scratch(1, _TILE, np.int64)
    top, bottom, left, right = rectangle(len(high), len(weight), PANEL, thread, threads)
    for o in range(left, right, PANEL):
        pack(weight, o, panels[thread])
        _ranked_panel(
            high, low, weight, (top, bottom), o, panels[thread], chunk, coefficients, sums, argmax, peaks, found
        )
