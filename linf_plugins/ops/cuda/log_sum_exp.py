"""The steps of the log-sum-exp relaxation around its matrix products, and the repair of entries that underflowed.

The host never learns which entries underflowed. Each program reads a block of flags and recomputes the flagged entries
from the differences d = x − w. If no flag is set, a launch costs little more than reading the flags.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..backend import MAX_LOG_FACTOR, MIN_LOG_FACTOR, Gradients, NeedsGrad
from ..checks import Case, check_lse_contract, check_lse_factors, check_lse_repair_backward, check_lse_repair_forward
from ..first_use import checked
from .tiles import aligned, count_parts, launch

# The block of one program of an elementwise kernel.
_BLOCK_ROWS = tl.constexpr(8)
_BLOCK_COLUMNS = tl.constexpr(256)
# The numbers of flags and of inputs that a program of a repair kernel loads at once.
_BLOCK_FLAGS = tl.constexpr(256)
_BLOCK_INPUTS = tl.constexpr(1024)
_NO_INDEX = tl.constexpr(2**31 - 1)


@triton.jit
def _find_block(rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return this program's row and column indices, and a mask of the elements that are inside the matrix."""
    blocks_across = tl.cdiv(columns, _BLOCK_COLUMNS)
    r = (tl.program_id(0) // blocks_across).to(tl.int64) * _BLOCK_ROWS + tl.arange(0, _BLOCK_ROWS)[:, None]
    c = tl.program_id(0) % blocks_across * _BLOCK_COLUMNS + tl.arange(0, _BLOCK_COLUMNS)[None, :]
    return r, c, (r < rows) & (c < columns)


def _elementwise_grid(matrix: Tensor) -> tuple[int]:
    rows, columns = matrix.shape
    return (triton.cdiv(rows, _BLOCK_ROWS.value) * triton.cdiv(columns, _BLOCK_COLUMNS.value),)


def _elementwise_case(device: torch.device, inputs: int, dtype: torch.dtype) -> Case:
    """Return a first-use case. Triton compiles separately for a width of 1, for multiples of 16, and for the rest."""
    if inputs == 1:
        return Case(device, (11, 0, 1), dtype=dtype)
    return Case(device, (11, 0, 272 if inputs % 16 == 0 else 275), dtype=dtype)


@triton.jit(do_not_specialize=["rows"])
def fill_factors(
    x: tl.tensor, peaks: tl.tensor, factors: tl.tensor, shifts: tl.tensor, t: tl.tensor,
    max_log: tl.tensor, min_log: tl.tensor, rows: tl.tensor, columns: tl.tensor,
) -> None:  # fmt: skip
    """Write s = |t| · peak − max_log and the factors [e^(tx − s), e^(−tx − s)]. A factor below e^min_log becomes 0."""
    r, c, inside = _find_block(rows, columns)
    value = tl.load(x + r * columns + c, inside, 0.0) * tl.where(t < 0, -1.0, 1.0)
    peak = tl.load(peaks + r, r < rows, 0.0)
    positive = (value - peak) * tl.abs(t) + max_log
    negative = max_log - (value + peak) * tl.abs(t)
    left = factors + 2 * r * columns + c
    tl.store(left, tl.where(positive < min_log, 0.0, tl.exp(positive)), inside)
    tl.store(left + columns, tl.where(negative < min_log, 0.0, tl.exp(negative)), inside)
    tl.store(shifts + r, tl.abs(t) * peak - max_log, r < rows)  # every block of a row writes the same value


@checked(check_lse_factors, lambda x, t, dtype: _elementwise_case(x.device, x.shape[1], dtype), reference.lse_factors)
def lse_factors(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    peaks = torch.linalg.vector_norm(x, torch.inf, dim=1)
    factors = x.new_empty(len(x), 2 * x.shape[1], dtype=dtype)
    shifts = torch.empty_like(peaks)
    limits = (MAX_LOG_FACTOR, MIN_LOG_FACTOR)
    launch(fill_factors, _elementwise_grid(x), aligned(x), peaks, factors, shifts, t, *limits, *x.shape)
    return factors, shifts


@triton.jit(do_not_specialize=["rows"])
def contract_halves(
    factors: tl.tensor, products: tl.tensor, scale: tl.tensor, result: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> None:
    """Multiply `factors` by `products` elementwise, and write scale · (left half − right half)."""
    r, c, inside = _find_block(rows, columns)
    left = 2 * r * columns + c
    right = left + columns
    first = tl.load(factors + left, inside).to(tl.float32) * tl.load(products + left, inside).to(tl.float32)
    second = tl.load(factors + right, inside).to(tl.float32) * tl.load(products + right, inside).to(tl.float32)
    tl.store(result + r * columns + c, (first - second) * tl.load(scale), inside)


def _contract_case(factors: Tensor, products: Tensor, scale: Tensor) -> Case:
    return _elementwise_case(factors.device, factors.shape[1] // 2, factors.dtype)


@checked(check_lse_contract, _contract_case, reference.lse_contract)
def lse_contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    result = scale.new_empty(len(factors), factors.shape[1] // 2)
    grid = _elementwise_grid(result)
    launch(contract_halves, grid, aligned(factors), aligned(products), scale, result, *result.shape)
    return result


@triton.jit
def _flagged_indices(flags: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Load a block of flags, and return the index of each flag that is set, or _NO_INDEX."""
    n = start + tl.arange(0, _BLOCK_FLAGS)
    return tl.where(tl.load(flags + n, n < end, 0), n, _NO_INDEX)


@triton.jit
def _next_index(indices: tl.tensor, previous: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(indices > previous, indices, _NO_INDEX))


@triton.jit
def _differences(
    x: tl.tensor, weight: tl.tensor, mask: tl.tensor, b: tl.tensor, o: tl.tensor, i: tl.tensor, inputs: tl.tensor
) -> tl.tensor:
    x_offsets = b.to(tl.int64) * inputs + i
    weight_offsets = o.to(tl.int64) * inputs + i
    d = tl.load(x + x_offsets, i < inputs, 0.0) - tl.load(weight + weight_offsets, i < inputs, 0.0)
    if mask is not None:
        d = tl.where(tl.load(mask + x_offsets, i < inputs, 0), d, 0.0)
    return d


@triton.jit
def _exponential(d: tl.tensor, peak: tl.tensor, t: tl.tensor) -> tl.tensor:
    """Return e^(t(d − peak)). It is 1 at the peak, even if the peak is infinite."""
    return tl.where(d == peak, 1.0, tl.exp((d - peak) * t))


@triton.jit(do_not_specialize=["outputs", "inputs"])
def repair_entries(
    x: tl.tensor, weight: tl.tensor, mask: tl.tensor, flags: tl.tensor, distances: tl.tensor,
    peaks: tl.tensor, totals: tl.tensor, t: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
) -> None:  # fmt: skip
    """Compute peak = max |d| and total = Σ (e^(t(d − peak)) + e^(t(−d − peak))) for the flagged entries.

    Write the distance, peak + log(total) / t. If `distances` is None, write the peak and the total instead.
    """
    blocks_across = tl.cdiv(outputs, _BLOCK_FLAGS)
    b = tl.program_id(0) // blocks_across
    row = b.to(tl.int64) * outputs
    flagged = _flagged_indices(flags + row, tl.program_id(0) % blocks_across * _BLOCK_FLAGS, outputs)
    o = tl.min(flagged)
    while o < _NO_INDEX:
        maxima = tl.zeros((_BLOCK_INPUTS,), tl.float32)
        for start in range(0, inputs, _BLOCK_INPUTS):
            i = start + tl.arange(0, _BLOCK_INPUTS)
            maxima = tl.maximum(maxima, tl.abs(_differences(x, weight, mask, b, o, i, inputs)))
        peak = tl.max(maxima)
        sums = tl.zeros((_BLOCK_INPUTS,), tl.float32)
        for start in range(0, inputs, _BLOCK_INPUTS):
            i = start + tl.arange(0, _BLOCK_INPUTS)
            d = _differences(x, weight, mask, b, o, i, inputs)
            sums += tl.where(i < inputs, _exponential(d, peak, t) + _exponential(-d, peak, t), 0.0)
        if distances is None:
            tl.store(peaks + row + o, peak)
            tl.store(totals + row + o, tl.sum(sums))
        else:
            tl.store(distances + row + o, peak + tl.log(tl.sum(sums)) / t)
        o = _next_index(flagged, o)


@triton.jit(do_not_specialize=["rows", "others", "inputs", "others_per_part"])
def repair_gradient(
    x: tl.tensor, weight: tl.tensor, mask: tl.tensor, flags: tl.tensor, grad: tl.tensor, peaks: tl.tensor,
    totals: tl.tensor, result: tl.tensor, t: tl.tensor,
    rows: tl.tensor, others: tl.tensor, inputs: tl.tensor, others_per_part: tl.tensor, FOR_X: tl.constexpr,
) -> None:  # fmt: skip
    """Add ±grad / total · (e^(t(d − peak)) − e^(t(−d − peak))) to row r of `result`, for each flagged entry (r, n).

    With FOR_X, r is a row of x, n is a row of the weights, and the sign is positive. Otherwise r and n swap roles and
    the sign is negative. `flags` is indexed by (r, n), but `grad`, `peaks` and `totals` always by (batch, outputs).
    """
    blocks_across = tl.cdiv(inputs, _BLOCK_INPUTS)
    r = tl.program_id(0) // blocks_across
    i = tl.program_id(0) % blocks_across * _BLOCK_INPUTS + tl.arange(0, _BLOCK_INPUTS)
    first = tl.program_id(1) * others_per_part
    end = tl.minimum(first + others_per_part, others)
    sums = tl.zeros((_BLOCK_INPUTS,), tl.float32)
    count = tl.zeros((), tl.int32)
    for start in range(first, end, _BLOCK_FLAGS):
        flagged = _flagged_indices(flags + r.to(tl.int64) * others, start, end)
        n = tl.min(flagged)
        while n < _NO_INDEX:
            b = r if FOR_X else n
            o = n if FOR_X else r
            entry = b.to(tl.int64) * (others if FOR_X else rows) + o
            d = _differences(x, weight, mask, b, o, i, inputs)
            peak = tl.load(peaks + entry)
            gain = tl.load(grad + entry) / tl.load(totals + entry)
            sums += gain * (_exponential(d, peak, t) - _exponential(-d, peak, t))
            count += 1
            n = _next_index(flagged, n)
    if count > 0:
        pointers = result + (tl.program_id(1).to(tl.int64) * rows + r) * inputs + i
        tl.store(pointers, tl.load(pointers, i < inputs) + (sums if FOR_X else -sums), i < inputs)


_Operands = tuple[Tensor, Tensor, Tensor | None]


def _align_operands(x: Tensor, weight: Tensor, mask: Tensor | None) -> _Operands:
    return aligned(x), aligned(weight), None if mask is None else aligned(mask)


def _repair_entries(operands: _Operands, t: float, underflowed: Tensor, *results: Tensor | None) -> None:
    batch, outputs = underflowed.shape
    grid = (batch * triton.cdiv(outputs, _BLOCK_FLAGS.value),)
    launch(repair_entries, grid, *operands, aligned(underflowed), *results, t, outputs, operands[0].shape[1])


def _repair_case(x: Tensor, mask: Tensor | None) -> Case:
    return Case(x.device, (4, 7, 1031), masked=mask is not None)


@checked(check_lse_repair_forward, lambda x, weight, mask, *_: _repair_case(x, mask), reference.lse_repair_forward)
def lse_repair_forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, distance: Tensor
) -> None:
    _repair_entries(_align_operands(x, weight, mask), t, underflowed, distance, None, None)


def _repair_backward_case(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, gradients: Gradients
) -> Case:
    grad_x, grad_weight = gradients
    return _repair_case(x, mask)._replace(needs=NeedsGrad(grad_x is not None, grad_weight is not None))


@checked(check_lse_repair_backward, _repair_backward_case, reference.lse_repair_backward)
def _repair_one_gradient(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, gradients: Gradients
) -> None:
    """Repair the one gradient that is not None."""
    operands = _align_operands(x, weight, mask)
    peaks = x.new_empty(underflowed.shape)
    totals = torch.empty_like(peaks)
    _repair_entries(operands, t, underflowed, None, peaks, totals)

    for_x = gradients[0] is not None
    (gradient,) = (each for each in gradients if each is not None)
    flags = aligned(underflowed if for_x else underflowed.T)
    rows, others = flags.shape
    inputs = x.shape[1]
    programs = rows * triton.cdiv(inputs, _BLOCK_INPUTS.value)
    parts = count_parts(programs, others)
    result = gradient if parts == 1 else gradient.new_zeros(parts, rows, inputs)
    entries = (flags, aligned(grad), peaks, totals)
    sizes = (rows, others, inputs, triton.cdiv(others, parts))
    launch(repair_gradient, (programs, parts), *operands, *entries, result, t, *sizes, FOR_X=for_x)
    if parts > 1:
        gradient.add_(result.sum(0))


def lse_repair_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, gradients: Gradients
) -> None:
    # Each gradient has its own call. Otherwise, if the second launch failed, the fallback would add the first again.
    grad_x, grad_weight = gradients
    if grad_x is not None:
        _repair_one_gradient(grad, x, weight, mask, t, underflowed, (grad_x, None))
    if grad_weight is not None:
        _repair_one_gradient(grad, x, weight, mask, t, underflowed, (None, grad_weight))
