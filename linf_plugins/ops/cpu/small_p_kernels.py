"""Sums of |x − w|^p for a small whole p, and their gradients, straight from the formula.

The caller scales both operands so that no power overflows. That spares `any_p_kernels`'s pass for the largest term,
and its scaling and clamping of each term. Powers that underflow are flushed to zero.
"""

from .constants import specialised
from .denormals import flush_denormals, restore_mode
from .masking import Rows, item_minus, run_minus
from .target import LINE, PANEL, Matrix, inline
from .team import Team, fork, kernel
from .tiling import own, pack, rectangle
from .vectors import (
    MAGNITUDE,
    SIGN,
    Lanes,
    as_bits,
    as_floats,
    fused,
    item,
    join,
    leading_zeros,
    load,
    splat,
    split,
    store,
)

EXPONENTS = range(2, 49)
_UNROLLED = range(2, 13)
"""Each has its own inner loops. At a larger p, the multiplications hide the cost of a loop over its bits."""
OUTPUTS = 4
"""Outputs in a tile of gradients."""
WIDTH = PANEL // 2
"""Inputs in a tile of gradients."""
_TWO_PANELS, _TILE = 2 * PANEL, OUTPUTS * WIDTH  # a vector's size must be a constant
_BLOCK = 256
"""Inputs, or rows, that stay in the cache while the other side goes by."""


@inline
def _size(t: Lanes) -> Lanes:
    return as_floats(as_bits(t) & MAGNITUDE)


@inline
def _power(t: Lanes, exponent: int) -> Lanes:
    result = t
    for bit in range(62 - leading_zeros(exponent), -1, -1):
        result = result * result
        if exponent >> bit & 1:
            result = result * t
    return result


@inline
def _sum_panel(p: int, x: Rows, top: int, bottom: int, panel: Matrix, o: int, total: Matrix) -> None:
    for start in range(0, len(panel), _BLOCK):
        for b in range(top, bottom, 2):
            sums = splat(0.0, _TWO_PANELS)
            for i in range(start, min(start + _BLOCK, len(panel))):
                w = load(panel, i, 0, PANEL)
                t = join((item_minus(x, b, i, w), item_minus(x, b + 1, i, w)))
                half = _power(t, p >> 1)
                sums = fused(half * _size(t), half, sums) if p & 1 else fused(half, half, sums)
            first, second = split(sums, 2)
            store(total, b, o, load(total, b, o, PANEL) + first)
            store(total, b + 1, o, load(total, b + 1, o, PANEL) + second)


@inline
def _slope_tile(
    p: int, x: Rows, weight: Matrix, gain_t: Matrix, strip: int, o: int, top: int, bottom: int,
    grad_x: Matrix, grad_weight: Matrix,
) -> None:  # fmt: skip
    """The weights' gradients stay in registers while the rows go by."""
    at, first_row = strip * len(gain_t) + o, strip * gain_t.shape[1]
    w, sums = split(load(weight, at, 0, _TILE), OUTPUTS), load(grad_weight, at, 0, _TILE)
    for b in range(top, bottom):
        row = first_row + b
        upper = run_minus(x, row, 0, w[0]), run_minus(x, row, 0, w[1])
        lower = run_minus(x, row, 0, w[2]), run_minus(x, row, 0, w[3])
        t = join(upper + lower)
        slopes = _power(t, p - 1)
        if p & 1:  # an even power loses the sign
            slopes = as_floats(as_bits(slopes) ^ (as_bits(t) & SIGN))
        g0, g1 = splat(item(gain_t, o, b), WIDTH), splat(item(gain_t, o + 1, b), WIDTH)
        g2, g3 = splat(item(gain_t, o + 2, b), WIDTH), splat(item(gain_t, o + 3, b), WIDTH)
        sums, s = fused(slopes, join((g0, g1, g2, g3)), sums), split(slopes, OUTPUTS)
        of_row = fused(s[1], g1, fused(s[0], g0, load(grad_x, row, 0, WIDTH)))
        store(grad_x, row, 0, fused(s[3], g3, fused(s[2], g2, of_row)))
    store(grad_weight, at, 0, sums)


_any_panel, _any_tile = specialised(_sum_panel, _UNROLLED), specialised(_slope_tile, _UNROLLED)


@kernel
def sum_powers(team: Team, x: Rows, weight: Matrix, p: int, total: Matrix, panels: Matrix) -> None:
    """Add Σ |x − w|^p to `total`, for p in EXPONENTS. Each thread has a panel."""
    thread, threads = fork(team)
    mode = flush_denormals()
    top, bottom, left, right = rectangle(len(total), len(weight), PANEL, thread, threads)
    for o in range(left, right, PANEL):
        pack(weight, o, panels[thread])
        _any_panel(p, (x, top, bottom, panels[thread], o, total))
    restore_mode(mode)


@kernel
def sum_slopes(
    team: Team, x: Rows, weight: Matrix, gain_t: Matrix, p: int, grad_x: Matrix, grad_weight: Matrix
) -> None:
    """Add gain · sign(x − w) · |x − w|^(p − 1) to both gradients.

    The operands and the gradients are cut into strips of WIDTH inputs, which are stacked one under the other.
    """
    thread, threads = fork(team)
    (outputs, rows), mode = gain_t.shape, flush_denormals()
    for strip in own(len(weight) // outputs, thread, threads):
        for top in range(0, rows, _BLOCK):
            for o in range(0, outputs, OUTPUTS):
                _any_tile(p, (x, weight, gain_t, strip, o, top, min(top + _BLOCK, rows), grad_x, grad_weight))
    restore_mode(mode)


@kernel
def cut_strips(team: Team, matrix: Matrix, factor: float, strips: Matrix) -> None:
    """Stack the matrix's strips, times `factor`. Torch copies such short runs several times slower."""
    thread, threads = fork(team)
    rows, columns = matrix.shape
    for block in own(-(-rows // LINE), thread, threads):
        top = block * LINE
        for strip in range(columns // WIDTH):
            for row in range(top, min(top + LINE, rows)):
                store(strips, strip * rows + row, 0, load(matrix, row, strip * WIDTH, WIDTH) * factor)


@kernel
def join_strips(team: Team, strips: Matrix, factor: float, matrix: Matrix) -> None:
    """The inverse of `cut_strips`."""
    thread, threads = fork(team)
    rows, columns = matrix.shape
    for block in own(-(-rows // LINE), thread, threads):
        top = block * LINE
        for strip in range(columns // WIDTH):
            for row in range(top, min(top + LINE, rows)):
                store(matrix, row, strip * WIDTH, load(strips, strip * rows + row, 0, WIDTH) * factor)
