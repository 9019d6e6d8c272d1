"""A weighted sum of the k largest terms max(0, highᵢ − wᵢ, wᵢ − lowᵢ) of every entry, without a full sort.

A first pass takes the maximum of each chunk of inputs. At least k terms reach the k-th largest of those maxima, so
smaller terms can be ignored, and only about k chunks need a second look. Their terms are inserted into a sorted vector.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .. import reference
from ..checks import Case, check_sorted_forward
from ..first_use import checked
from .arrays import all_finite, empty, pack, to_cropped_tensor, to_padded_array
from .compiler import LINE, PANEL, ROWS, Matrix, inline, routine
from .threads import Team, fork, kernel, thread_count, thread_rectangle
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
    shift_lanes,
    splat,
    store,
    trailing_zeros,
    where,
    widen,
)

_MAX_RANKS = LINE
"""The sorted vector has this many lanes."""
_MAX_CHUNKS = 64
"""Each chunk of a row has one bit in an int64."""
_TILE = ROWS * PANEL
_PEAK_ROWS = _MAX_CHUNKS + 1
"""The scratch matrix has one row for the maxima of each chunk, and a last row for the thresholds."""


@inline
def _terms(high: Matrix, low: Matrix, b: int, i: int, w: Lanes) -> Lanes:
    return maximum(item(high, b, i) - w, w - item(low, b, i))


@inline
def _chunk_maximum(high: Matrix, low: Matrix, b: int, panel: Matrix, start: int, stop: int) -> Lanes:
    """Return the bits of the largest term among the inputs from `start` to `stop`, for each entry of a tile."""
    best = splat(0.0, _TILE)
    for i in range(start, stop):
        w = load(panel, i, 0, PANEL)
        terms = (
            _terms(high, low, b, i, w),
            _terms(high, low, b + 1, i, w),
            _terms(high, low, b + 2, i, w),
            _terms(high, low, b + 3, i, w),
        )
        best = maximum(join(terms), best)
    return as_bits(best)


@inline
def _find_threshold(peaks: Matrix, chunks: int, entry: int, ranks: int) -> Lanes:
    """Return the bits of a value just below the k-th largest maximum. Ties count once, which can only lower it."""
    ceiling = splat(MAGNITUDE, PANEL)
    for _ in range(ranks):
        best = splat(1, PANEL)
        for c in range(chunks):
            peak = load(peaks, c, entry, PANEL)
            best = where(ceiling > peak, maximum(best, peak), best)
        ceiling = best
    return ceiling - 1


@inline
def _flag_word(peaks: Matrix, start: int, stop: int, threshold: Lanes) -> Lanes:
    word = splat(0, _TILE)
    for c in range(stop - 1, start - 1, -1):
        word = word + word - (load(peaks, c, 0, _TILE) > threshold)  # a true lane is −1
    return word


@inline
def _flag_chunks(peaks: Matrix, chunks: int, threshold: Lanes) -> Lanes:
    """Return an int64 for each entry of a tile, with a bit set for each chunk whose maximum exceeds the threshold."""
    return widen(_flag_word(peaks, 0, min(chunks, 32), threshold), _flag_word(peaks, 32, chunks, threshold))


@inline
def _select_terms(
    high: Matrix, low: Matrix, weight: Matrix, b: int, o: int, chunk_flags: int, chunk_size: int, threshold: int
) -> tuple[Lanes, Lanes]:
    """Return the terms above the threshold in the flagged chunks, in decreasing order, and their argmax."""
    best = splat(0.0, LINE)
    argmax = splat(0, LINE)
    while chunk_flags:
        start = trailing_zeros(chunk_flags) * chunk_size
        chunk_flags &= chunk_flags - 1
        for line in range(start, start + chunk_size, LINE):
            w = load(weight, o, line, LINE)
            terms = maximum(load(high, b, line, LINE) - w, w - load(low, b, line, LINE))
            flags = lane_flags(as_bits(terms) > threshold)
            while flags:
                i = line + trailing_zeros(flags)
                flags &= flags - 1
                above = item(high, b, i) - item(weight, o, i)
                below = item(weight, o, i) - item(low, b, i)
                term = splat(max(above, below), LINE)
                signed_index = splat((i + 1) * (2 * np.int64(above > below) - 1), LINE)
                # Each lane that the term beats takes the previous lane, or the term itself if it is the first of them.
                previous = shift_lanes(best, np.inf)
                beats_lane = term > best
                beats_previous = term > previous
                best = where(beats_lane, where(beats_previous, previous, term), best)
                argmax = where(beats_lane, where(beats_previous, shift_lanes(argmax, 0), signed_index), argmax)
    return best, argmax


@routine
def _sum_panel(
    high: Matrix, low: Matrix, weight: Matrix, rows: tuple[int, int], o: int, panel: Matrix, chunk_size: int,
    coefficients: Matrix, sums: Matrix, argmax: Matrix, peaks: Matrix, flags: Matrix,
) -> None:  # fmt: skip
    chunks = high.shape[1] // chunk_size
    ranks = len(argmax) // len(high)
    for top in range(rows[0], rows[1], ROWS):
        for c in range(chunks):
            store(peaks, c, 0, _chunk_maximum(high, low, top, panel, c * chunk_size, (c + 1) * chunk_size))
        for row in range(ROWS):
            store(peaks, _MAX_CHUNKS, row * PANEL, _find_threshold(peaks, chunks, row * PANEL, ranks))
        store(flags, 0, 0, _flag_chunks(peaks, chunks, load(peaks, _MAX_CHUNKS, 0, _TILE)))
        for entry in range(_TILE):
            b = top + entry // PANEL
            output = o + entry % PANEL
            threshold = item(peaks, _MAX_CHUNKS, entry)
            best, indices = _select_terms(high, low, weight, b, output, item(flags, 0, entry), chunk_size, threshold)
            store(sums, b, output, lane_sum(best * load(coefficients, 0, 0, LINE)))
            store(peaks, 0, 0, indices)  # this row is no longer needed, and lets us read single lanes
            for rank in range(ranks):
                store(argmax, b * ranks + rank, output, item(peaks, 0, rank))


@kernel
def sum_largest(
    team: Team, high: Matrix, low: Matrix, weight: Matrix, chunk_size: int, coefficients: Matrix, sums: Matrix,
    argmax: Matrix, panels: Matrix,
) -> None:  # fmt: skip
    """Fill `sums`, and k rows of `argmax` for each of its rows. `coefficients` is one line, padded with zeros."""
    thread, threads = fork(team)
    peaks = scratch(_PEAK_ROWS, _TILE, np.int32)
    flags = scratch(1, _TILE, np.int64)
    panel = panels[thread]
    top, bottom, left, right = thread_rectangle(len(high), len(weight), PANEL, thread, threads)
    for o in range(left, right, PANEL):
        pack(weight, o, panel)
        _sum_panel(high, low, weight, (top, bottom), o, panel, chunk_size, coefficients, sums, argmax, peaks, flags)


def _case(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> Case:
    return Case(high.device, (9, 67, 307), ranks=len(coefficients))


@checked(check_sorted_forward, _case, reference.sorted_forward)
def _sorted_forward(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    ranks = len(coefficients)
    threads = thread_count()
    chunk_size = LINE * math.ceil(high.shape[1] / (LINE * _MAX_CHUNKS))
    highs = to_padded_array(high, ROWS, chunk_size)
    lows = to_padded_array(low, ROWS, chunk_size)
    weights = to_padded_array(weight, PANEL, chunk_size)
    line = to_padded_array(coefficients[None], 1, LINE)
    sums = empty(len(highs), len(weights))
    argmax = empty(len(highs) * ranks, len(weights), torch.int32)
    panels = empty(threads, weights.shape[1] * PANEL).reshape(threads, -1, PANEL)
    sum_largest(threads, highs, lows, weights, chunk_size, line, sums, argmax, panels)
    argmax = np.ascontiguousarray(argmax.reshape(len(highs), ranks, -1)[: len(high), :, : len(weight)])
    return to_cropped_tensor(sums, len(high), len(weight)), torch.from_numpy(argmax)


def sorted_forward(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    supported = len(coefficients) <= _MAX_RANKS and all_finite(high, low, weight)
    launch = _sorted_forward if supported else reference.sorted_forward
    return launch(high, low, weight, coefficients)
