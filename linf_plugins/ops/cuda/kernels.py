"""Triton kernels. Each program keeps a tile of entries in registers, and meets one input, or one row, at a time.

Operands that are walked along their inputs come transposed, so that every load is contiguous. Offsets are int64.
No kernel uses atomics. A mask is laid out like the operand that it belongs to, holds 1 or 0, and may be None.
"""

import triton
import triton.language as tl

_TILES = [(64, 64, 4), (32, 64, 2), (64, 128, 8), (32, 128, 4), (16, 32, 1)]
CONFIGS = [triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps) for rows, columns, warps in _TILES]
# The batch is no part of the key: attacks change it on every call. The interpreter cannot time anything.
_tuned = triton.autotune(CONFIGS[-1:] if triton.knobs.runtime.interpret else CONFIGS, key=["columns", "depth"])


@triton.jit
def _tile(rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """This program's row and column indices, clamped for loading, and the offsets and mask for storing."""
    across = tl.cdiv(columns, COLUMNS)
    r = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    c = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return tl.minimum(r, rows - 1), tl.minimum(c, columns - 1), r * columns + c, (r < rows) & (c < columns)


@triton.jit
def _masked(difference: tl.tensor, mask: tl.tensor, at: tl.tensor) -> tl.tensor:
    if mask is not None:
        difference = tl.where(tl.load(mask + at) > 0, difference, 0.0)
    return difference


@triton.jit
def _power(t: tl.tensor, exponent: tl.tensor, whole: tl.tensor, top_bit: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """t^exponent for t in [0, 1], and 0 at 0."""
    if WHOLE:
        result = t
        for n in range(top_bit):
            result *= result
            if (whole >> (top_bit - 1 - n)) & 1:
                result *= t
    else:
        result = tl.where(t == 0, 0.0, tl.exp2(exponent * tl.log2(tl.where(t == 0, 1.0, t))))
    return result


@_tuned
@triton.jit
def largest(
    x_t: tl.tensor, weight_t: tl.tensor, mask_t: tl.tensor, peaks: tl.tensor, places: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    r, c, at, inside = _tile(rows, columns, ROWS, COLUMNS)
    best, place = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int32)
    xs, ws = r, weight_t + c
    for i in tl.range(depth, loop_unroll_factor=4):
        d = _masked(tl.load(x_t + xs) - tl.load(ws), mask_t, xs)
        size = tl.abs(d).to(tl.int32, bitcast=True)  # as integers, NaN is above infinity
        place = tl.where(size > best, i, place)
        best = tl.maximum(size, best)
        xs, ws = xs + rows, ws + columns
    found = place.to(tl.int64)
    d = tl.where(best > 0, tl.load(x_t + found * rows + r) - tl.load(weight_t + found * columns + c), 0.0)
    tl.store(peaks + at, best.to(tl.float32, bitcast=True), inside)
    tl.store(places + at, tl.where(d > 0, place + 1, tl.where(d < 0, -place - 1, 0)), inside)


@_tuned
@triton.jit
def bounds(
    low_t: tl.tensor, high_t: tl.tensor, weight_t: tl.tensor, nearest: tl.tensor, farthest: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    r, c, at, inside = _tile(rows, columns, ROWS, COLUMNS)
    least, most = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    lows, highs, ws = low_t + r, high_t + r, weight_t + c
    for _ in tl.range(depth, loop_unroll_factor=4):
        w = tl.load(ws)
        above, below = tl.load(highs) - w, w - tl.load(lows)
        least = tl.minimum(least, tl.minimum(above, below, tl.PropagateNan.ALL), tl.PropagateNan.ALL)
        most = tl.maximum(most, tl.maximum(above, below, tl.PropagateNan.ALL), tl.PropagateNan.ALL)
        lows, highs, ws = lows + rows, highs + rows, ws + columns
    tl.store(nearest + at, tl.abs(least), inside)
    tl.store(farthest + at, most, inside)


@_tuned
@triton.jit
def ranked(
    high_t: tl.tensor, low_t: tl.tensor, weight_t: tl.tensor, coefficients: tl.tensor, terms: tl.tensor,
    sums: tl.tensor, places: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One sweep for each rank finds the largest term that comes after the last one, by size and then by input."""
    r, c, at, inside = _tile(rows, columns, ROWS, COLUMNS)
    last, last_place = tl.full((ROWS, COLUMNS), 0x7FFFFFFF, tl.int32), tl.full((ROWS, COLUMNS), -1, tl.int32)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for rank in range(terms):
        best, place = tl.zeros((ROWS, COLUMNS), tl.int32), tl.zeros((ROWS, COLUMNS), tl.int32)
        highs, lows, ws = high_t + r, low_t + r, weight_t + c
        for i in tl.range(depth, loop_unroll_factor=4):
            w = tl.load(ws)
            term = tl.maximum(tl.load(highs) - w, w - tl.load(lows), tl.PropagateNan.ALL)
            size = tl.abs(tl.maximum(term, 0.0, tl.PropagateNan.ALL)).to(tl.int32, bitcast=True)
            wins = (size > best) & ((size < last) | ((size == last) & (i > last_place)))
            best, place = tl.where(wins, size, best), tl.where(wins, i, place)
            highs, lows, ws = highs + rows, lows + rows, ws + columns
        found = place.to(tl.int64)
        winner = tl.load(weight_t + found * columns + c)
        rises = tl.load(high_t + found * rows + r) - winner > winner - tl.load(low_t + found * rows + r)
        signed = tl.where(best > 0, tl.where(rises, place + 1, -place - 1), 0)
        tl.store(places + (r * terms + rank) * columns + c, signed, inside)
        total += tl.load(coefficients + rank) * best.to(tl.float32, bitcast=True)
        last, last_place = best, place
    tl.store(sums + at, total, inside)


@_tuned
@triton.jit(do_not_specialize=["whole", "top_bit"])
def sum_powers(
    x_t: tl.tensor, weight_t: tl.tensor, mask_t: tl.tensor, scales: tl.tensor, totals: tl.tensor,
    exponent: tl.tensor, whole: tl.tensor, top_bit: tl.tensor, WHOLE: tl.constexpr,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    r, c, at, inside = _tile(rows, columns, ROWS, COLUMNS)
    scale, total = tl.load(scales + at, inside, 0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
    xs, ws = r, weight_t + c
    for _ in range(depth):
        d = _masked(tl.load(x_t + xs) - tl.load(ws), mask_t, xs)
        total += _power(tl.abs(d) * scale, exponent, whole, top_bit, WHOLE)
        xs, ws = xs + rows, ws + columns
    tl.store(totals + at, total, inside)


@_tuned
@triton.jit(do_not_specialize=["whole", "top_bit"])
def sum_slopes(
    own: tl.tensor, other: tl.tensor, mask: tl.tensor, scales_t: tl.tensor, gains_t: tl.tensor, grads: tl.tensor,
    exponent: tl.tensor, whole: tl.tensor, top_bit: tl.tensor, WHOLE: tl.constexpr,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient of either operand, since the distance is symmetric.

    Columns are inputs, and depth is the other's rows. The mask is the other's.
    """
    r, c, at, inside = _tile(rows, columns, ROWS, COLUMNS)
    mine, total = tl.load(own + at, inside, 0.0), tl.zeros((ROWS, COLUMNS), tl.float32)
    others, scales, gains = c, scales_t + r, gains_t + r
    for _ in range(depth):
        d, gain = _masked(mine - tl.load(other + others), mask, others), tl.load(gains)
        total += _power(tl.abs(d) * tl.load(scales), exponent, whole, top_bit, WHOLE) * tl.where(d < 0, -gain, gain)
        others, scales, gains = others + columns, scales + rows, gains + rows
    tl.store(grads + at, total, inside)


@triton.jit
def exponentials(
    x: tl.tensor, peaks: tl.tensor, factors: tl.tensor, t: tl.tensor, ceiling: tl.tensor, floor: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    r, _, at, inside = _tile(rows, columns, ROWS, COLUMNS)
    value, peak = tl.load(x + at, inside, 0.0) * tl.where(t < 0, -1.0, 1.0), tl.load(peaks + r)
    rising, falling = (value - peak) * tl.abs(t) + ceiling, ceiling - (value + peak) * tl.abs(t)
    left = factors + at + r * columns
    tl.store(left, tl.where(rising < floor, 0.0, tl.exp(rising)), inside)
    tl.store(left + columns, tl.where(falling < floor, 0.0, tl.exp(falling)), inside)


@triton.jit
def contract(
    factors: tl.tensor, products: tl.tensor, scale: tl.tensor, result: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    r, _, at, inside = _tile(rows, columns, ROWS, COLUMNS)
    left, right = at + r * columns, at + r * columns + columns
    first = tl.load(factors + left, inside).to(tl.float32) * tl.load(products + left, inside).to(tl.float32)
    second = tl.load(factors + right, inside).to(tl.float32) * tl.load(products + right, inside).to(tl.float32)
    tl.store(result + at, (first - second) * tl.load(scale), inside)
