"""Distances at a finite p, as peak · (Σ (|x − w| / peak)^p)^(1/p), and their gradients.

A kernel's P is a whole p of 2 or more that it is unrolled for. With P = 0 it takes any p as an argument.
"""

from functools import cache

import triton.language as tl
from torch import Tensor

from ..back_end import Gradients, Route, Saved, Wanted
from ..peak_scaling import distance_from, gain_from, scale_from
from .launching import MEDIUM_TILES, TILES, Tuned, plan_walk, sum_parts
from .packing import aligned, in_panels
from .power import real_power, signed_real_power, signed_whole_power
from .tiles import (
    GROUP,
    PANEL,
    find_entries,
    find_group,
    find_part,
    find_tile,
    load_flags,
    load_group,
    pair_kernel,
    store_tile,
    zeros,
)


@pair_kernel
def sum_powers(
    x: tl.tensor, weight: tl.tensor, mask: tl.tensor, scales: tl.tensor, totals: tl.tensor, exponent: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, groups: tl.tensor, span: tl.tensor,
    P: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """total[b, o] = Σᵢ |(x[b, i] − w[o, i]) · scale[b, o]|^p."""
    r, c = find_tile(rows, ROWS, COLUMNS, THREADS)
    start, end = find_part(groups, span)
    at_row, at_column = find_group(r, groups, start), find_group(c, groups, start)
    at, inside = find_entries(r, c, rows, columns)
    scale, total = tl.load(scales + at, inside, 0.0), zeros(r, c, tl.float32)
    for _ in range(start, end):
        xs, ws = load_group(x, at_row, r, THREADS), load_group(weight, at_column, c, THREADS)
        if mask is not None:
            kept = load_flags(mask, at_row, r)
        for i in tl.static_range(GROUP):
            t = (xs[i] - ws[i]) * scale
            if P == 0:
                added = total + real_power(tl.abs(t), exponent)
            elif P % 2 == 1:
                added = tl.fma(signed_whole_power(t, P - 1), t, total)
            else:
                root = signed_whole_power(t, P // 2)
                added = tl.fma(root, root, total)
            total = added if mask is None else tl.where(kept[i], added, total)
        at_row, at_column = at_row + PANEL, at_column + PANEL
    store_tile(totals, tl.program_id(1), total, r, c, rows, columns)


@pair_kernel
def sum_slopes(
    own: tl.tensor, other: tl.tensor, mask: tl.tensor, scales: tl.tensor, gains: tl.tensor, grads: tl.tensor,
    exponent: tl.tensor, rows: tl.tensor, columns: tl.tensor, groups: tl.tensor, span: tl.tensor,
    P: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """grad[r, i] = Σₙ gain[r, n] · sign(t) · |t|^(p − 1), with t = (own[r, i] − other[n, i]) · scale[r, n].

    The distance is symmetric, so this is the gradient of either operand. The mask is the other's.
    """
    r, c = find_tile(rows, ROWS, COLUMNS, THREADS)
    start, end = find_part(groups, span)
    at_row, at_column = find_group(r, groups, start), find_group(c, groups, start)
    at, inside = find_entries(r, c, rows, columns)
    mine, total = tl.load(own + at, inside, 0.0), zeros(r, c, tl.float32)
    for _ in range(start, end):
        scale, gain = load_group(scales, at_row, r, THREADS), load_group(gains, at_row, r, THREADS)
        others = load_group(other, at_column, c, THREADS)
        if mask is not None:
            kept = load_flags(mask, at_column, c)
        for n in tl.static_range(GROUP):
            t = (mine - others[n]) * scale[n]
            slope = signed_real_power(t, exponent - 1) if P == 0 else signed_whole_power(t, P - 1)
            added = tl.fma(slope, gain[n], total)
            total = added if mask is None else tl.where(kept[n], added, total)
        at_row, at_column = at_row + PANEL, at_column + PANEL
    store_tile(grads, tl.program_id(1), total, r, c, rows, columns)


_powers = Tuned(sum_powers, ["columns", "groups"])


@cache
def _slopes(of_x: bool, unrolled: bool) -> Tuned:
    """The batch is the rows of x's gradient, and the depth of the weight's."""
    key = ["columns", "groups"] if of_x else ["rows", "columns"]
    return Tuned(sum_slopes, key, TILES if unrolled else MEDIUM_TILES)


def forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, p: float, largest: tuple[Tensor, Tensor], unrolled: bool
) -> tuple[Tensor, Saved]:
    """`largest` is the first pass: the ℓ∞ distances and their argmax."""
    (peak, argmax), walk = largest, plan_walk(len(x), *weight.shape)
    totals = x.new_empty(walk.parts, walk.rows, walk.columns)
    operands = in_panels(x), in_panels(weight), in_panels(mask)
    _powers(walk, *operands, scale_from(peak), totals, float(p), P=int(p) if unrolled else 0)
    total = sum_parts(totals)
    return distance_from(peak, total, p), Saved(Route.OWN_PEAK, peak, total, argmax.long())


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted, unrolled: bool
) -> Gradients:
    def gradient(kernel: Tuned, own: Tensor, other: Tensor, mask_t: Tensor | None, *entries: Tensor) -> Tensor:
        walk = plan_walk(len(own), own.shape[1], len(other))
        grads = own.new_empty(walk.parts, *own.shape)
        operands = map(in_panels, (other.T, mask_t, *entries))
        kernel(walk, aligned(own), *operands, grads, float(p), P=int(p) if unrolled else 0)
        return sum_parts(grads)

    scale = scale_from(saved.divisor)
    gain = gain_from(grad, saved.total, p).masked_fill_(saved.divisor == 0, 0)  # at a distance of 0, it may overflow
    grad_x = grad_weight = None
    if wanted.x:
        grad_x = gradient(_slopes(True, unrolled), x, weight, None, scale, gain)
        if mask is not None:
            grad_x.masked_fill_(~mask, 0)
    if wanted.weight:
        grad_weight = gradient(_slopes(False, unrolled), weight, x, None if mask is None else mask.T, scale.T, gain.T)
    return grad_x, grad_weight
