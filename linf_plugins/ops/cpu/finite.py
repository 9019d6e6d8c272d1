"""Sums of (|x − w| / largest)^p, and their gradients.

A block of ROWS × LINE entries takes one of two routes. Where many chunks are in the support, tiles
of 2 × 2 entries sweep every input. Elsewhere the supported chunks are listed and taken four at a time.
"""

import numpy as np
from numba import prange

from .masking import Rows, run_minus
from .power import Power, slope, term
from .target import CHUNKS, LANES, LINE, ROWS, Matrix, inline, kernel, routine
from .tiling import rectangle, share
from .vectors import Lanes, count_ones, item, join, lane_sum, load, splat, split, store, trailing_zeros

_DENSE_ABOVE = 0.35
_LIST_SIZE = ROWS * LINE * CHUNKS + 8
_TILE = 4 * LANES


@inline
def _add(matrix: Matrix, row: int, i: int, value: Lanes) -> None:
    store(matrix, row, i, load(matrix, row, i, LANES) + value)


@inline
def _subtract(matrix: Matrix, row: int, i: int, value: Lanes) -> None:
    store(matrix, row, i, load(matrix, row, i, LANES) - value)


@inline
def _tile_differences(x: Rows, weight: Matrix, b: int, o: int, i: int) -> Lanes:
    w0, w1 = load(weight, o, i, LANES), load(weight, o + 1, i, LANES)
    return join(
        (run_minus(x, b, i, w0), run_minus(x, b, i, w1), run_minus(x, b + 1, i, w0), run_minus(x, b + 1, i, w1))
    )


@inline
def _tile_factors(matrix: Matrix, b: int, o: int) -> Lanes:
    upper = splat(item(matrix, b, o), LANES), splat(item(matrix, b, o + 1), LANES)
    lower = splat(item(matrix, b + 1, o), LANES), splat(item(matrix, b + 1, o + 1), LANES)
    return join(upper + lower)


@routine
def _sum_dense(x: Rows, weight: Matrix, scale: Matrix, power: Power, top: int, left: int, total: Matrix) -> None:
    for b in range(top, top + ROWS, 2):
        for o in range(left, left + LINE, 2):
            factors, sums = _tile_factors(scale, b, o), splat(0.0, _TILE)
            for i in range(0, weight.shape[1], LANES):
                sums = sums + term(_tile_differences(x, weight, b, o, i) * factors, power)
            parts = split(sums, 4)
            for n in range(4):
                store(total, b + n // 2, o + n % 2, lane_sum(parts[n]))


@routine
def _gradient_dense(
    x: Rows, weight: Matrix, scale: Matrix, gain: Matrix, power: Power, top: int, left: int,
    grad_x: Matrix, grad_weight: Matrix,
) -> None:  # fmt: skip
    for o in range(left, left + LINE, 2):
        for b in range(top, top + ROWS, 2):
            factors, gains = _tile_factors(scale, b, o), _tile_factors(gain, b, o)
            for i in range(0, weight.shape[1], LANES):
                s = split(slope(_tile_differences(x, weight, b, o, i) * factors, power) * gains, 4)
                _add(grad_x, b, i, s[0] + s[1])
                _add(grad_x, b + 1, i, s[2] + s[3])
                _subtract(grad_weight, o, i, s[0] + s[2])
                _subtract(grad_weight, o + 1, i, s[1] + s[3])


@routine
def _list_support(support: Matrix, chunks: int, top: int, left: int, listed: Matrix) -> int:
    """List a block's supported chunks, and count them. The count is −1 where the dense route is faster."""
    count, exists = 0, np.int64(~np.uint64(0) >> np.uint64(CHUNKS - chunks))
    for b in range(top, top + ROWS):
        for o in range(left, left + LINE):
            count += count_ones(item(support, b, o) & exists)
    if count > _DENSE_ABOVE * ROWS * LINE * chunks:
        return -1
    end = 0
    for entry in range(ROWS * LINE):
        word = item(support, top + entry % ROWS, left + entry // ROWS) & exists
        at, end = end, end + count_ones(word)
        while at < end:
            for n in range(4):  # overshoots, to spare a branch for each bit; the next entry overwrites the excess
                store(listed, 0, at + n, entry * CHUNKS + (trailing_zeros(word) & CHUNKS - 1))
                word &= word - 1
            at += 4
    for n in range(3):
        store(listed, 0, count + n, 0)
    return count


@inline
def _place(listed: Matrix, n: int, top: int, left: int, chunk: int) -> tuple[int, int, int]:
    code = item(listed, 0, n)
    entry = code // CHUNKS
    return top + entry % ROWS, left + entry // ROWS, code % CHUNKS * chunk


@inline
def _line_difference(x: Rows, weight: Matrix, place: tuple[int, int, int], offset: int) -> Lanes:
    b, o, i = place
    return run_minus(x, b, i + offset, load(weight, o, i + offset, LINE))


@inline
def _group(listed: Matrix, n: int, top: int, left: int, chunk: int) -> tuple:
    return (
        _place(listed, n, top, left, chunk),
        _place(listed, n + 1, top, left, chunk),
        _place(listed, n + 2, top, left, chunk),
        _place(listed, n + 3, top, left, chunk),
    )


@inline
def _group_differences(x: Rows, weight: Matrix, group: tuple, offset: int) -> Lanes:
    first, second = _line_difference(x, weight, group[0], offset), _line_difference(x, weight, group[1], offset)
    third, fourth = _line_difference(x, weight, group[2], offset), _line_difference(x, weight, group[3], offset)
    return join((first, second, third, fourth))


@inline
def _factor(matrix: Matrix, place: tuple[int, int, int], listed: bool) -> Lanes:
    return splat(item(matrix, place[0], place[1]) if listed else np.float32(0), LINE)


@inline
def _group_factors(matrix: Matrix, group: tuple, remaining: int) -> Lanes:
    """Zero for the padding at the end of the list."""
    first, second = _factor(matrix, group[0], True), _factor(matrix, group[1], remaining > 1)
    third, fourth = _factor(matrix, group[2], remaining > 2), _factor(matrix, group[3], remaining > 3)
    return join((first, second, third, fourth))


@inline
def _add_term(total: Matrix, place: tuple[int, int, int], terms: Lanes) -> None:
    store(total, place[0], place[1], item(total, place[0], place[1]) + lane_sum(terms))


@routine
def _sum_sparse(
    x: Rows, weight: Matrix, scale: Matrix, power: Power, top: int, left: int, total: Matrix,
    listed: Matrix, count: int, chunk: int,
) -> None:  # fmt: skip
    for n in range(0, count, 4):
        group = _group(listed, n, top, left, chunk)
        factors = _group_factors(scale, group, count - n)
        for offset in range(0, chunk, LINE):
            terms = split(term(_group_differences(x, weight, group, offset) * factors, power), 4)
            _add_term(total, group[0], terms[0])
            _add_term(total, group[1], terms[1])
            _add_term(total, group[2], terms[2])
            _add_term(total, group[3], terms[3])


@inline
def _add_slope(grad_x: Matrix, grad_weight: Matrix, place: tuple[int, int, int], offset: int, slopes: Lanes) -> None:
    b, o, i = place[0], place[1], place[2] + offset
    store(grad_x, b, i, load(grad_x, b, i, LINE) + slopes)
    store(grad_weight, o, i, load(grad_weight, o, i, LINE) - slopes)


@routine
def _gradient_sparse(
    x: Rows, weight: Matrix, scale: Matrix, gain: Matrix, power: Power, top: int, left: int,
    grad_x: Matrix, grad_weight: Matrix, listed: Matrix, count: int, chunk: int,
) -> None:  # fmt: skip
    for n in range(0, count, 4):
        group = _group(listed, n, top, left, chunk)
        factors, gains = _group_factors(scale, group, count - n), _group_factors(gain, group, count - n)
        for offset in range(0, chunk, LINE):
            slopes = split(slope(_group_differences(x, weight, group, offset) * factors, power) * gains, 4)
            _add_slope(grad_x, grad_weight, group[0], offset, slopes[0])
            _add_slope(grad_x, grad_weight, group[1], offset, slopes[1])
            _add_slope(grad_x, grad_weight, group[2], offset, slopes[2])
            _add_slope(grad_x, grad_weight, group[3], offset, slopes[3])


@kernel
def sum_powers(
    x: Rows, weight: Matrix, scale: Matrix, support: Matrix, chunk: int, power: Power, total: Matrix, threads: int
) -> None:
    """Fill the zeroed `total` with Σ (|x − w| · scale)^p."""
    for thread in prange(threads):
        listed = np.empty((1, _LIST_SIZE), np.uint16)
        first_row, end_row, first_output, end_output = rectangle(
            len(scale), len(weight), LINE, np.int64(thread), threads
        )
        for left in range(first_output, end_output, LINE):
            for top in range(first_row, end_row, ROWS):
                count = _list_support(support, weight.shape[1] // chunk, top, left, listed)
                if count < 0:
                    _sum_dense(x, weight, scale, power, top, left, total)
                else:
                    _sum_sparse(x, weight, scale, power, top, left, total, listed, count, chunk)


@kernel
def sum_slopes(
    x: Rows, weight: Matrix, scale: Matrix, gain: Matrix, support: Matrix, chunk: int, power: Power,
    grad_x: Matrix, grad_weight: Matrix, threads: int,
) -> None:  # fmt: skip
    """Add gain · sign(x − w) · (|x − w| · scale)^(p − 1) to `grad_x`, and take it from `grad_weight`."""
    for turn in range(threads):  # in one turn, no two threads share a row or an output
        for thread in prange(threads):
            listed = np.empty((1, _LIST_SIZE), np.uint16)
            first_row, end_row = share(len(scale), ROWS, np.int64(thread), threads)
            first_output, end_output = share(len(weight), LINE, (np.int64(thread) + turn) % threads, threads)
            for left in range(first_output, end_output, LINE):
                for top in range(first_row, end_row, ROWS):
                    count = _list_support(support, weight.shape[1] // chunk, top, left, listed)
                    if count < 0:
                        _gradient_dense(x, weight, scale, gain, power, top, left, grad_x, grad_weight)
                    else:
                        _gradient_sparse(
                            x, weight, scale, gain, power, top, left, grad_x, grad_weight, listed, count, chunk
                        )
