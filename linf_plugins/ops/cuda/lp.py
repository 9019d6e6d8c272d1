"""The ℓp distance for a finite p, its gradients, and the direction of ℓp weight decay.

The distance is computed as peak · (Σ (|x − w| / peak)^p)^(1/p), where the peak is the entry's largest term, so that no
power overflows. A power is an exponential of a logarithm, and the hardware computes those at an eighth of the rate of
other arithmetic. For a large p only terms near the peak matter, so a polynomial replaces the logarithm.
"""

import math
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from .. import reference
from ..backend import Gradients, NeedsGrad, Route, Saved
from ..checks import Case, check_decay_direction, check_lp_backward, check_lp_forward
from ..first_use import checked
from .linf import best_chunk_keys, key_maximum
from .tiles import (
    GROUP,
    LARGE_TILE,
    MEDIUM_TILE,
    PANEL,
    aligned,
    find_entries,
    find_group,
    find_part,
    find_tile,
    launch,
    launch_pairwise,
    load_group,
    load_mask_group,
    make_plan,
    nan_max,
    pairwise_case,
    pairwise_kernel,
    store_tile,
    to_panels,
    zero_tile,
)

_MIN_LARGE_P = 24
"""From this p on, the polynomial changes a distance by less than one part in a million."""
_CHECKED_SMALL_P = 8.5
_CHECKED_LARGE_P = 38.5
"""All large p run the same code, and so do all others, so the first-use checks need one of each."""
_BLOCK = tl.constexpr(1024)
_MIN_NORMAL = tl.constexpr(2.0**-126)
_IS_NVIDIA = tl.constexpr(not (triton.knobs.runtime.interpret or torch.version.hip))


@triton.jit
def _fast_log2(value: tl.tensor) -> tl.tensor:
    """Use NVIDIA's one-instruction logarithm, whose error near 1 is below 2^−22. AMD and the interpreter lack it."""
    return libdevice.fast_log2f(value) if _IS_NVIDIA else tl.log2(value)


@triton.jit
def _power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return base^exponent. They must not both be 0."""
    return tl.exp2(exponent * _fast_log2(base))


@triton.jit
def _large_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return base^exponent, for a base in [0, 1] and a large exponent.

    The coefficients are a minimax fit of log2(1 − u) where (1 − u)^24 is not negligible. All are negative, so smaller
    bases still give smaller powers.
    """
    u = 1 - base
    series = tl.fma(u, exponent * -0.7422637, exponent * -0.1674022)
    series = tl.fma(u, series, exponent * -0.5134915)
    series = tl.fma(u, series, exponent * -0.7192521)
    series = tl.fma(u, series, exponent * -1.442725)
    return tl.exp2(u * series)


@triton.jit
def _signed_power(t: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return sign(t) · |t|^exponent for an exponent of at least 0. The factor t supplies the sign, and 0 at t = 0."""
    return t * _power(tl.maximum(tl.abs(t), _MIN_NORMAL), exponent - 1)


@triton.jit
def _reciprocal(peak: tl.tensor) -> tl.tensor:
    return 1 / tl.maximum(peak, _MIN_NORMAL)


@pairwise_kernel
def sum_powers(
    x: tl.tensor, weight: tl.tensor, mask: tl.tensor, keys: tl.tensor, totals: tl.tensor, p: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, groups: tl.tensor, groups_per_part: tl.tensor,
    LARGE_P: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write total[b, o] = Σᵢ |(x[b, i] − w[o, i]) / peak[b, o]|^p, where `keys` holds the peaks."""
    r, c = find_tile(rows, ROWS, COLUMNS)
    start, end = find_part(groups, groups_per_part)
    row_offset = find_group(r, groups, start)
    column_offset = find_group(c, groups, start)
    offsets, inside = find_entries(r, c, rows, columns)
    scale = _reciprocal(key_maximum(tl.load(keys + offsets, inside, 0)))
    total = zero_tile(r, c, tl.float32)
    for _ in range(start, end):
        xs = load_group(x, row_offset, r)
        ws = load_group(weight, column_offset, c)
        if mask is not None:
            kept = load_mask_group(mask, row_offset, r)
        for i in tl.static_range(GROUP):
            base = tl.abs(xs[i] - ws[i]) * scale
            updated = total + (_large_power(base, p) if LARGE_P else _power(base, p))
            total = updated if mask is None else tl.where(kept[i], updated, total)
        row_offset += PANEL
        column_offset += PANEL
    store_tile(totals, tl.program_id(1), total, r, c, rows, columns)


@triton.jit(do_not_specialize=["count"])
def take_roots(
    keys: tl.tensor, totals: tl.tensor, peaks: tl.tensor, distances: tl.tensor, p: tl.tensor, count: tl.tensor
) -> None:
    """Write the peak that each key holds, and distance = peak · total^(1/p)."""
    n = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    inside = n < count
    peak = key_maximum(tl.load(keys + n, inside, 0))
    root = tl.exp2(tl.log2(tl.load(totals + n, inside, 1.0)) / p)
    tl.store(peaks + n, peak, inside)
    # The largest scaled term is 1, up to rounding, unless the peak is denormal. An infinite peak makes the total NaN.
    tl.store(distances + n, peak * tl.where(root > 1, root, 1.0), inside)


def _sum_parts(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


def _elementwise_grid(entries: Tensor) -> tuple[int]:
    return (triton.cdiv(entries.numel(), _BLOCK.value),)


def _forward_case(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> Case:
    return pairwise_case(x, mask)._replace(p=_CHECKED_LARGE_P if p >= _MIN_LARGE_P else _CHECKED_SMALL_P)


@checked(check_lp_forward, _forward_case, reference.lp_forward)
def lp_forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    plan = make_plan(len(x), *weight.shape)
    x_panels = to_panels(x)
    weight_panels = to_panels(weight)
    mask_panels = None if mask is None else to_panels(mask)
    keys = best_chunk_keys(plan, x_panels, None, weight_panels, mask_panels, ranks=1)
    totals = x.new_empty(plan.parts, plan.rows, plan.columns)
    operands = (x_panels, weight_panels, mask_panels, keys)
    launch_pairwise(sum_powers, LARGE_TILE, plan, *operands, totals, float(p), LARGE_P=p >= _MIN_LARGE_P)

    total = _sum_parts(totals)
    peak = torch.empty_like(total)
    distance = torch.empty_like(total)
    launch(take_roots, _elementwise_grid(total), keys, total, peak, distance, float(p), total.numel())
    return distance, Saved(Route.PEAK_SCALED, peak, total)


@triton.jit(do_not_specialize=["count"])
def fill_scales_and_gains(
    grad: tl.tensor, peaks: tl.tensor, totals: tl.tensor, result: tl.tensor, p: tl.tensor, count: tl.tensor
) -> None:
    """Write scale = 1 / peak into `result[0]`, and gain = grad · total^(1/p − 1) into `result[1]`."""
    n = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    inside = n < count
    peak = tl.load(peaks + n, inside, 0.0)
    total = nan_max(tl.load(totals + n, inside, 1.0), 1e-30)
    gain = tl.load(grad + n, inside, 0.0) * tl.exp2(tl.log2(total) * (1 / p - 1))
    tl.store(result + n, _reciprocal(peak), inside)
    tl.store(result + count + n, tl.where(peak == 0, 0.0, gain), inside)  # at a distance of 0, the gain may overflow


@pairwise_kernel
def sum_slopes(
    operand: tl.tensor, other: tl.tensor, mask: tl.tensor, scales: tl.tensor, gains: tl.tensor, grads: tl.tensor,
    p: tl.tensor, rows: tl.tensor, columns: tl.tensor, groups: tl.tensor, groups_per_part: tl.tensor,
    LARGE_P: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write grad[r, i] = Σₙ gain[r, n] · sign(t) · |t|^(p − 1), with t = (operand[r, i] − other[n, i]) · scale[r, n].

    The distance is symmetric, so this is the gradient of either operand. The mask applies to `other`.
    """
    r, c = find_tile(rows, ROWS, COLUMNS)
    start, end = find_part(groups, groups_per_part)
    row_offset = find_group(r, groups, start)
    column_offset = find_group(c, groups, start)
    offsets, inside = find_entries(r, c, rows, columns)
    values = tl.load(operand + offsets, inside, 0.0)
    total = zero_tile(r, c, tl.float32)
    for _ in range(start, end):
        scale = load_group(scales, row_offset, r)
        gain = load_group(gains, row_offset, r)
        others = load_group(other, column_offset, c)
        if mask is not None:
            kept = load_mask_group(mask, column_offset, c)
        for n in tl.static_range(GROUP):
            t = (values - others[n]) * scale[n]
            slope = t * _large_power(tl.abs(t), p - 2) if LARGE_P else _signed_power(t, p - 1)
            updated = tl.fma(slope, gain[n], total)
            total = updated if mask is None else tl.where(kept[n], updated, total)
        row_offset += PANEL
        column_offset += PANEL
    store_tile(grads, tl.program_id(1), total, r, c, rows, columns)


def _gradient(operand: Tensor, other: Tensor, other_mask: Tensor | None, scales_and_gains: Tensor, p: float) -> Tensor:
    plan = make_plan(len(operand), operand.shape[1], len(other))
    grads = operand.new_empty(plan.parts, *operand.shape)
    mask_panels = None if other_mask is None else to_panels(other_mask.T)
    scales, gains = to_panels(scales_and_gains)
    operands = (aligned(operand), to_panels(other.T), mask_panels, scales, gains)
    launch_pairwise(sum_slopes, MEDIUM_TILE, plan, *operands, grads, float(p), LARGE_P=p >= _MIN_LARGE_P)
    return _sum_parts(grads)


def _backward_case(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, needs: NeedsGrad
) -> Case:
    return _forward_case(x, weight, mask, p)._replace(needs=needs)


@checked(partial(check_lp_backward, lp_forward), _backward_case, reference.lp_backward)
def lp_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, needs: NeedsGrad
) -> Gradients:
    scales_and_gains = grad.new_empty(2, *grad.shape)
    operands = (aligned(grad), aligned(saved.divisor), aligned(saved.total))
    launch(fill_scales_and_gains, _elementwise_grid(grad), *operands, scales_and_gains, float(p), grad.numel())
    grad_x = grad_weight = None
    if needs.x:
        grad_x = _gradient(x, weight, None, scales_and_gains, p)
        if mask is not None:
            grad_x = grad_x.where(mask, 0)
    if needs.weight:
        grad_weight = _gradient(weight, x, mask, scales_and_gains.mT, p)
    return grad_x, grad_weight


@triton.jit(do_not_specialize=["inputs"])
def fill_directions(weight: tl.tensor, result: tl.tensor, p: tl.tensor, inputs: tl.tensor) -> None:
    """Write peak · total^(2/p − 1) · sign(t) · |t|^(p − 1), with peak = max |w|, t = w / peak and total = Σ |t|^p."""
    row = tl.program_id(0).to(tl.int64) * inputs
    lanes = tl.arange(0, _BLOCK)
    peaks = tl.full((_BLOCK,), _MIN_NORMAL, tl.float32)
    for start in range(0, inputs, _BLOCK):
        peaks = tl.maximum(peaks, tl.abs(tl.load(weight + row + start + lanes, start + lanes < inputs, 0.0)))
    peak = tl.max(peaks)
    scale = 1 / peak
    totals = tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, inputs, _BLOCK):
        totals += _power(tl.abs(tl.load(weight + row + start + lanes, start + lanes < inputs, 0.0) * scale), p)
    gain = peak * _power(nan_max(tl.sum(totals), 1e-30), 2 / p - 1)
    for start in range(0, inputs, _BLOCK):
        t = tl.load(weight + row + start + lanes, start + lanes < inputs, 0.0) * scale
        tl.store(result + row + start + lanes, gain * _signed_power(t, p - 1), start + lanes < inputs)


def _decay_case(weight: Tensor, p: float) -> Case:
    return Case(weight.device, (0, 5, 1031), p=_CHECKED_LARGE_P)


@checked(check_decay_direction, _decay_case, reference.decay_direction)
def _decay_direction(weight: Tensor, p: float) -> Tensor:
    rows = aligned(weight)
    result = torch.empty_like(rows)
    launch(fill_directions, (len(rows),), rows, result, float(p), rows.shape[1])
    return result


def decay_direction(weight: Tensor, p: float) -> Tensor:
    return reference.decay_direction(weight, p) if p == math.inf else _decay_direction(weight, p)
