"""Log-sum-exp's lost entries, from the differences d = x − w themselves.

The host never learns which entries are lost. Each program reads a run of flags and visits the entries that are set, so
where none is lost, a launch costs little more than reading the flags.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..back_end import Gradients
from .launching import count_parts, launch
from .packing import aligned

_FLAGS, _INPUTS = tl.constexpr(256), tl.constexpr(1024)
_NONE = tl.constexpr(2**31 - 1)


@triton.jit
def _find_lost(flags: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """For a run of flags, the index of each one that is set, and _NONE for the others."""
    n = start + tl.arange(0, _FLAGS)
    return tl.where(tl.load(flags + n, n < end, 0), n, _NONE)


@triton.jit
def _next_lost(lost: tl.tensor, last: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(lost > last, lost, _NONE))


@triton.jit
def _differences(
    x: tl.tensor, weight: tl.tensor, mask: tl.tensor, b: tl.tensor, o: tl.tensor, i: tl.tensor, inputs: tl.tensor
) -> tl.tensor:
    in_x, in_weight = b.to(tl.int64) * inputs + i, o.to(tl.int64) * inputs + i
    d = tl.load(x + in_x, i < inputs, 0.0) - tl.load(weight + in_weight, i < inputs, 0.0)
    if mask is not None:
        d = tl.where(tl.load(mask + in_x, i < inputs, 0), d, 0.0)
    return d


@triton.jit
def _exponential(d: tl.tensor, peak: tl.tensor, t: tl.tensor) -> tl.tensor:
    """e^(t(d − peak)), which is 1 at the peak even if that is infinite."""
    return tl.where(d == peak, 1.0, tl.exp((d - peak) * t))


@triton.jit(do_not_specialize=["outputs", "inputs"])
def lost_sums(
    x: tl.tensor, weight: tl.tensor, mask: tl.tensor, flags: tl.tensor, peaks: tl.tensor, totals: tl.tensor,
    t: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
) -> None:  # fmt: skip
    """peak = max |d| and total = Σ (e^(t(d − peak)) + e^(t(−d − peak))), for the lost entries alone."""
    across = tl.cdiv(outputs, _FLAGS)
    b = tl.program_id(0) // across
    row = b.to(tl.int64) * outputs
    lost = _find_lost(flags + row, tl.program_id(0) % across * _FLAGS, outputs)
    o = tl.min(lost)
    while o < _NONE:
        sizes, sums = tl.zeros((_INPUTS,), tl.float32), tl.zeros((_INPUTS,), tl.float32)
        for start in range(0, inputs, _INPUTS):
            sizes = tl.maximum(
                sizes, tl.abs(_differences(x, weight, mask, b, o, start + tl.arange(0, _INPUTS), inputs))
            )
        peak = tl.max(sizes)
        for start in range(0, inputs, _INPUTS):
            i = start + tl.arange(0, _INPUTS)
            d = _differences(x, weight, mask, b, o, i, inputs)
            sums += tl.where(i < inputs, _exponential(d, peak, t) + _exponential(-d, peak, t), 0.0)
        tl.store(peaks + row + o, peak)
        tl.store(totals + row + o, tl.sum(sums))
        o = _next_lost(lost, o)


@triton.jit(do_not_specialize=["rows", "others", "inputs", "span"])
def lost_slopes(
    x: tl.tensor, weight: tl.tensor, mask: tl.tensor, flags: tl.tensor, peaks: tl.tensor, gains: tl.tensor,
    grads: tl.tensor, t: tl.tensor, rows: tl.tensor, others: tl.tensor, inputs: tl.tensor, span: tl.tensor,
    OF_X: tl.constexpr,
) -> None:  # fmt: skip
    """grad[r] += Σₙ gain[r, n] · (e^(t(d − peak)) − e^(t(−d − peak))), over the lost entries (r, n).

    r is a row of x and n one of the weights, or without OF_X the reverse. A program takes `span` values of n.
    """
    across = tl.cdiv(inputs, _INPUTS)
    r, i = tl.program_id(0) // across, tl.program_id(0) % across * _INPUTS + tl.arange(0, _INPUTS)
    row, first = r.to(tl.int64) * others, tl.program_id(1) * span
    end = tl.minimum(first + span, others)
    total, count = tl.zeros((_INPUTS,), tl.float32), tl.zeros((), tl.int32)
    for start in range(first, end, _FLAGS):
        lost = _find_lost(flags + row, start, end)
        n = tl.min(lost)
        while n < _NONE:
            d = _differences(x, weight, mask, r if OF_X else n, n if OF_X else r, i, inputs)
            peak = tl.load(peaks + row + n)
            total += tl.load(gains + row + n) * (_exponential(d, peak, t) - _exponential(-d, peak, t))
            count += 1
            n = _next_lost(lost, n)
    if count > 0:
        at = grads + (tl.program_id(1).to(tl.int64) * rows + r) * inputs + i
        tl.store(at, tl.load(at, i < inputs) + total, i < inputs)


Operands = tuple[Tensor, Tensor, Tensor | None]


def _operands(x: Tensor, weight: Tensor, mask: Tensor | None) -> Operands:
    return aligned(x), aligned(weight), None if mask is None else aligned(mask)


def _peaks_and_totals(operands: Operands, t: float, lost: Tensor) -> tuple[Tensor, Tensor]:
    """They are left unset where no entry is lost."""
    x, (batch, outputs) = operands[0], lost.shape
    peaks, totals = x.new_empty(batch, outputs), x.new_empty(batch, outputs)
    grid = (batch * triton.cdiv(outputs, _FLAGS.value),)
    launch(lost_sums, grid, *operands, aligned(lost), peaks, totals, t, outputs, x.shape[1])
    return peaks, totals


def _add_slopes(operands: Operands, t: float, entries: tuple[Tensor, ...], into: Tensor, of_x: bool) -> None:
    (rows, inputs), others = into.shape, entries[0].shape[1]
    programs = rows * triton.cdiv(inputs, _INPUTS.value)
    parts = count_parts(programs, others)
    grads = into if parts == 1 else into.new_zeros(parts, rows, inputs)
    sizes = rows, others, inputs, triton.cdiv(others, parts)
    launch(lost_slopes, (programs, parts), *operands, *map(aligned, entries), grads, t, *sizes, OF_X=of_x)
    if parts > 1:
        into.add_(grads.sum(0))


def smooth_entries(x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, distance: Tensor) -> None:
    peaks, totals = _peaks_and_totals(_operands(x, weight, mask), t, lost)
    torch.where(lost, peaks.add_(totals.log_(), alpha=1 / t), distance, out=distance)


def smooth_slopes(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, into: Gradients
) -> None:
    operands, (grad_x, grad_weight) = _operands(x, weight, mask), into
    peaks, totals = _peaks_and_totals(operands, t, lost)
    gains = grad / totals
    if grad_x is not None:
        _add_slopes(operands, t, (lost, peaks, gains), grad_x, of_x=True)
    if grad_weight is not None:
        _add_slopes(operands, t, (lost.T, peaks.T, -gains.T), grad_weight, of_x=False)
