"""The ℓp distance for a small integer p, and its gradients, computed directly from all terms.

Both operands are scaled by one power of two, so that no power overflows. Unlike `any_p`, this needs no pass to find the
largest terms, and no scaling or clamping of each term. Powers that underflow are flushed to zero.
"""

import math
from functools import partial

import torch
from torch import Tensor

from .. import reference
from ..backend import Gradients, NeedsGrad, Route, Saved
from ..checks import check_lp_backward, check_lp_forward
from ..first_use import checked
from .arrays import (
    Rows,
    empty,
    item_minus,
    layer_case,
    load_minus,
    pack,
    repeat_last_row,
    to_cropped_tensor,
    to_masked_rows,
    to_padded_array,
    zeros,
)
from .compiler import LINE, PANEL, ROWS, Matrix, inline, specialize
from .power import magnitude, power_
from .threads import Team, flush_denormals, fork, kernel, restore_mode, thread_count, thread_range, thread_rectangle
from .vectors import SIGN, Lanes, as_bits, as_floats, fma, item, join, leading_zeros, load, splat, split, store

_SUPPORTED_P = range(2, 49)
_UNROLLED_P = range(2, 13)
"""Each of these has its own inner loops. At a larger p, the multiplications hide the cost of a loop over its bits."""
_MAX_EXPONENT = 80
"""No power exceeds 2^80 and no sum is below 2^−80, which leaves part of float32's range for the gradients."""
_TILE_OUTPUTS = 4
"""The number of outputs in a tile of the backward pass."""
_TILE_INPUTS = PANEL // 2
"""The number of inputs in a tile of the backward pass."""
_BLOCK = 256
"""This many inputs, or rows, stay in the cache while the kernels loop over the other dimension."""
# The number of lanes in a vector must be a constant.
_TWO_PANELS = 2 * PANEL
_TILE = _TILE_OUTPUTS * _TILE_INPUTS


def supports(p: float) -> bool:
    return p.is_integer() and int(p) in _SUPPORTED_P


@inline
def _integer_power(t: Lanes, exponent: int) -> Lanes:
    result = t
    for bit in range(62 - leading_zeros(exponent), -1, -1):
        result = result * result
        if exponent >> bit & 1:
            result = result * t
    return result


@inline
def _sum_panel(p: int, x: Rows, top: int, bottom: int, panel: Matrix, o: int, total: Matrix) -> None:
    """Add the powers of one panel of outputs to `total`, two rows at a time."""
    for start in range(0, len(panel), _BLOCK):
        for b in range(top, bottom, 2):
            sums = splat(0.0, _TWO_PANELS)
            for i in range(start, min(start + _BLOCK, len(panel))):
                w = load(panel, i, 0, PANEL)
                t = join((item_minus(x, b, i, w), item_minus(x, b + 1, i, w)))
                root = _integer_power(t, p >> 1)
                sums = fma(root * magnitude(t), root, sums) if p & 1 else fma(root, root, sums)
            first, second = split(sums, 2)
            store(total, b, o, load(total, b, o, PANEL) + first)
            store(total, b + 1, o, load(total, b + 1, o, PANEL) + second)


_sum_panel_unrolled = specialize(_sum_panel, _UNROLLED_P)


@kernel
def sum_powers(team: Team, x: Rows, weight: Matrix, p: int, total: Matrix, panels: Matrix) -> None:
    """Add Σ |x − w|^p to `total`. Each thread has one of the panels."""
    thread, threads = fork(team)
    mode = flush_denormals()
    top, bottom, left, right = thread_rectangle(len(total), len(weight), PANEL, thread, threads)
    for o in range(left, right, PANEL):
        pack(weight, o, panels[thread])
        _sum_panel_unrolled(p, (x, top, bottom, panels[thread], o, total))
    restore_mode(mode)


@checked(check_lp_forward, layer_case, reference.lp_forward)
def lp_forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved] | None:
    """Return the distances and the saved state, or None if no single scale keeps all entries in range."""
    x_min, x_max = map(float, x.aminmax())
    weight_min, weight_max = map(float, weight.aminmax())
    max_term = max(x_max - weight_min, weight_max - x_min)
    if not 2.0**-40 < max_term < 2.0**40:
        return None
    divisor = 2.0 ** math.ceil(math.log2(max_term) - _MAX_EXPONENT / p)  # a power of two, so that scaling is exact

    threads = thread_count()
    rows = to_masked_rows(x / divisor, mask, ROWS, LINE)
    weights = to_padded_array(weight * (1 / divisor), PANEL, LINE)
    sums = zeros(len(x) + -len(x) % ROWS, len(weights))
    panels = empty(threads, weights.shape[1] * PANEL).reshape(threads, -1, PANEL)
    sum_powers(threads, rows, weights, int(p), sums, panels)

    total = to_cropped_tensor(sums, len(x), len(weight))
    min_total, max_total = map(float, total.aminmax())
    if not min_total >= 2.0**-_MAX_EXPONENT:
        return None
    # Take the root of numbers near 1, because float32 keeps too few digits of a large logarithm.
    middle = math.sqrt(min_total * max_total)
    distance = power_(total * (1 / middle), 1 / p).mul_(middle ** (1 / p) * divisor)
    return distance, Saved(Route.UNIFORM_SCALED, torch.full_like(total, divisor), total)


@inline
def _add_tile_slopes(
    p: int, x: Rows, weight: Matrix, gains: Matrix, band: int, o: int, top: int, bottom: int,
    grad_x: Matrix, grad_weight: Matrix,
) -> None:  # fmt: skip
    """Accumulate the gradients of one tile of weights. Its weight gradient stays in registers across the rows."""
    weight_row = band * len(gains) + o
    first_row = band * gains.shape[1]
    w = split(load(weight, weight_row, 0, _TILE), _TILE_OUTPUTS)
    sums = load(grad_weight, weight_row, 0, _TILE)
    for b in range(top, bottom):
        row = first_row + b
        differences = (
            load_minus(x, row, 0, w[0]),
            load_minus(x, row, 0, w[1]),
            load_minus(x, row, 0, w[2]),
            load_minus(x, row, 0, w[3]),
        )
        t = join(differences)
        slopes = _integer_power(t, p - 1)
        if p & 1:  # an even power loses the sign
            slopes = as_floats(as_bits(slopes) ^ (as_bits(t) & SIGN))
        g = (
            splat(item(gains, o, b), _TILE_INPUTS),
            splat(item(gains, o + 1, b), _TILE_INPUTS),
            splat(item(gains, o + 2, b), _TILE_INPUTS),
            splat(item(gains, o + 3, b), _TILE_INPUTS),
        )
        sums = fma(slopes, join(g), sums)
        s = split(slopes, _TILE_OUTPUTS)
        row_sums = fma(s[1], g[1], fma(s[0], g[0], load(grad_x, row, 0, _TILE_INPUTS)))
        store(grad_x, row, 0, fma(s[3], g[3], fma(s[2], g[2], row_sums)))
    store(grad_weight, weight_row, 0, sums)


_add_tile_slopes_unrolled = specialize(_add_tile_slopes, _UNROLLED_P)


@kernel
def sum_slopes(team: Team, x: Rows, weight: Matrix, gains: Matrix, p: int, grad_x: Matrix, grad_weight: Matrix) -> None:
    """Add gain · sign(x − w) · |x − w|^(p − 1) to both gradients.

    `gains` has shape (outputs, batch). The operands and the gradients have the layout of `split_bands`.
    """
    thread, threads = fork(team)
    outputs, rows = gains.shape
    mode = flush_denormals()
    for band in thread_range(len(weight) // outputs, thread, threads):
        for top in range(0, rows, _BLOCK):
            bottom = min(top + _BLOCK, rows)
            for o in range(0, outputs, _TILE_OUTPUTS):
                _add_tile_slopes_unrolled(p, (x, weight, gains, band, o, top, bottom, grad_x, grad_weight))
    restore_mode(mode)


@kernel
def split_bands(team: Team, matrix: Matrix, factor: float, bands: Matrix) -> None:
    """Cut matrix · factor into bands of _TILE_INPUTS columns, and stack them. Torch is several times slower at this."""
    thread, threads = fork(team)
    rows, columns = matrix.shape
    for block in thread_range(-(-rows // LINE), thread, threads):
        top = block * LINE
        for band in range(columns // _TILE_INPUTS):
            for row in range(top, min(top + LINE, rows)):
                store(bands, band * rows + row, 0, load(matrix, row, band * _TILE_INPUTS, _TILE_INPUTS) * factor)


@kernel
def join_bands(team: Team, bands: Matrix, factor: float, matrix: Matrix) -> None:
    """Undo the layout of `split_bands`, and multiply by `factor`."""
    thread, threads = fork(team)
    rows, columns = matrix.shape
    for block in thread_range(-(-rows // LINE), thread, threads):
        top = block * LINE
        for band in range(columns // _TILE_INPUTS):
            for row in range(top, min(top + LINE, rows)):
                store(matrix, row, band * _TILE_INPUTS, load(bands, band * rows + row, 0, _TILE_INPUTS) * factor)


def _to_bands(matrix: Matrix, factor: float) -> Matrix:
    bands = empty(matrix.size // _TILE_INPUTS, _TILE_INPUTS)
    split_bands(thread_count(), matrix, factor, bands)
    return bands


def _from_bands(bands: Matrix, padded_rows: int, shape: torch.Size, factor: float) -> Tensor:
    matrix = empty(padded_rows, bands.size // padded_rows)
    join_bands(thread_count(), bands, factor, matrix)
    return to_cropped_tensor(matrix, *shape)


@checked(partial(check_lp_backward, lp_forward), lambda grad, *args: layer_case(*args[:4]), reference.lp_backward)
def lp_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, needs: NeedsGrad
) -> Gradients:
    scale = 1 / float(saved.divisor[0, 0])
    max_grad = max(float(grad.abs().max()), 1e-30)
    gain = (grad / max_grad).mul_(power_(saved.total.clone(), 1 / p)).div_(saved.total)
    gains = to_padded_array(gain.T, _TILE_OUTPUTS, 1)
    rows = to_masked_rows(x, mask, 1, _TILE_INPUTS)
    rows = (_to_bands(rows[0], scale), _to_bands(rows[1], 1.0)) if isinstance(rows, tuple) else _to_bands(rows, scale)
    # The extra outputs have a gain of 0, but a row of zeros could be so far from the inputs that its power overflows.
    weights = _to_bands(to_padded_array(repeat_last_row(weight, _TILE_OUTPUTS), 1, _TILE_INPUTS), scale)

    x_bands = zeros(len(weights) // len(gains) * len(x), _TILE_INPUTS)
    weight_bands = zeros(*weights.shape)
    sum_slopes(thread_count(), rows, weights, gains, int(p), x_bands, weight_bands)
    grad_x = _from_bands(x_bands, len(x), x.shape, max_grad) if needs.x else None
    return grad_x, _from_bands(weight_bands, len(gains), weight.shape, -max_grad)
