"""The steps of the log-sum-exp relaxation: the matrix product, and one-pass kernels for the work around it.

The kernels need rows of whole cache lines, because padding would add terms to the sums. Other widths use the reference.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from numba import types
from torch import Tensor

from ...utils.system import cpu_info
from .. import reference
from ..backend import LOG2E, MAX_LOG_FACTOR, MIN_LOG_FACTOR, Gradients
from ..checks import (
    Case,
    check_lse_contract,
    check_lse_factors,
    check_lse_repair_backward,
    check_lse_repair_forward,
    check_matmul,
)
from ..first_use import checked
from .arrays import Rows, all_finite, empty, load_minus, to_masked_rows, to_padded_array, zeros
from .compiler import LINE, Matrix, inline, inline_overload, routine
from .power import exp2, magnitude
from .threads import Team, denormals_flushed, fork, kernel, thread_count, thread_range
from .vectors import (
    MAGNITUDE,
    Lanes,
    Vector,
    as_bits,
    as_floats,
    from_int16,
    item,
    lane_flags,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    to_int16,
)

_MIN_LOG_TERM = -24.0
"""When an entry is repaired, terms below e^−24 of the largest are ignored."""


def _case(like: Tensor, mask: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Case:
    return Case(like.device, (7, 11, 3 * LINE), masked=mask is not None, dtype=dtype)


def _supports(*matrices: Tensor) -> bool:
    return matrices[0].shape[1] % LINE == 0 and all_finite(*matrices)


def _onednn_matmul(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


@cache
def _use_onednn() -> bool:
    """Return True if float32 products should use oneDNN.

    Torch uses MKL, which is faster on Intel processors, but up to twice as slow on AMD's. The oneDNN operator is
    private and may change, so it is used only if it gives the right result.
    """
    if not (
        "AuthenticAMD" in cpu_info() and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    ):
        return False
    try:
        check_matmul(_onednn_matmul, Case(torch.device("cpu"), (7, 11, 19)))
    except (AttributeError, FloatingPointError, RuntimeError, TypeError):
        return False
    return True


def matmul(left: Tensor, right: Tensor) -> Tensor:
    use_onednn = left.dtype == right.dtype == torch.float32 and _use_onednn()
    with denormals_flushed():  # at a high temperature, most products of factors are denormal
        return _onednn_matmul(left, right) if use_onednn else reference.matmul(left, right)


def _to_array(tensor: Tensor) -> Matrix:
    """Return an array that shares a contiguous tensor's memory. NumPy has no bfloat16, so those bits become int16."""
    tensor = tensor.detach().contiguous()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _load_line(matrix: Matrix, row: int, column: int) -> Lanes:
    """Load a line of a float32 or bfloat16 matrix as float32. Only kernels can call this."""


@inline_overload(_load_line)
def _overload_load_line(matrix: types.Array, row: types.Integer, column: types.Integer) -> Callable:
    if matrix.dtype == types.float32:
        return lambda matrix, row, column: load(matrix, row, column, LINE)
    return lambda matrix, row, column: as_floats(from_int16(load(matrix, row, column, LINE)) << 16)


def _store_line(matrix: Matrix, row: int, column: int, line: Lanes) -> None:
    """Store a line of float32 values in a float32 or bfloat16 matrix. Only kernels can call this."""


@inline_overload(_store_line)
def _overload_store_line(matrix: types.Array, row: types.Integer, column: types.Integer, line: Vector) -> Callable:
    if matrix.dtype == types.float32:
        return lambda matrix, row, column, line: store(matrix, row, column, line)

    def store_bfloat16(matrix: Matrix, row: int, column: int, line: Lanes) -> None:
        bits = as_bits(line)
        rounded = bits + 0x7FFF + (bits >> 16 & 1)  # to nearest, with ties to even, as torch rounds finite values
        store(matrix, row, column, to_int16(rounded >> 16))

    return store_bfloat16


@inline
def _exp(exponent: Lanes, min_exponent: float) -> Lanes:
    """Return e^exponent, or 0 where the exponent is not above `min_exponent`."""
    return as_floats(as_bits(exp2(maximum(exponent, min_exponent) * LOG2E)) & (exponent > min_exponent))


@kernel
def fill_factors(team: Team, x: Matrix, t: float, factors: Matrix, shifts: Matrix) -> None:
    thread, threads = fork(team)
    inputs = x.shape[1]
    sign = math.copysign(1, t)
    for row in thread_range(len(x), thread, threads):
        peaks = splat(0, LINE)
        for i in range(0, inputs, LINE):
            peaks = maximum(peaks, as_bits(load(x, row, i, LINE)) & MAGNITUDE)
        peak = lane_maximum(as_floats(peaks))
        store(shifts, 0, row, abs(t) * peak - MAX_LOG_FACTOR)
        for i in range(0, inputs, LINE):
            line = load(x, row, i, LINE) * sign
            _store_line(factors, row, i, _exp((line - peak) * abs(t) + MAX_LOG_FACTOR, MIN_LOG_FACTOR))
            _store_line(factors, row, inputs + i, _exp(MAX_LOG_FACTOR - (line + peak) * abs(t), MIN_LOG_FACTOR))


@checked(check_lse_factors, lambda x, t, dtype: _case(x, dtype=dtype), reference.lse_factors)
def _lse_factors(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    factors = x.new_empty(len(x), 2 * x.shape[1], dtype=dtype)
    shifts = empty(1, len(x))
    fill_factors(thread_count(), to_padded_array(x), t, _to_array(factors), shifts)
    return factors, torch.from_numpy(shifts[0])


def lse_factors(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    launch = _lse_factors if _supports(x) else reference.lse_factors
    return launch(x, t, dtype)


@kernel
def contract_halves(team: Team, factors: Matrix, products: Matrix, scale: float, result: Matrix) -> None:
    thread, threads = fork(team)
    inputs = result.shape[1]
    for row in thread_range(len(result), thread, threads):
        for i in range(0, inputs, LINE):
            left = _load_line(factors, row, i) * _load_line(products, row, i)
            right = _load_line(factors, row, inputs + i) * _load_line(products, row, inputs + i)
            store(result, row, i, (left - right) * scale)


@checked(check_lse_contract, lambda factors, *_: _case(factors, dtype=factors.dtype), reference.lse_contract)
def _lse_contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    result = empty(len(factors), factors.shape[1] // 2)
    with denormals_flushed():
        contract_halves(thread_count(), _to_array(factors), _to_array(products), float(scale), result)
    return torch.from_numpy(result)


def lse_contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    launch = _lse_contract if factors.shape[1] % (2 * LINE) == 0 else reference.lse_contract
    return launch(factors, products, scale)


@inline
def _has_significant_term(difference: Lanes, t: float, peak: float) -> bool:
    return lane_flags(magnitude(difference) > peak + _MIN_LOG_TERM / t - 1e-6 * peak) != 0


@inline
def _exponentials(difference: Lanes, t: float, peak: float) -> tuple[Lanes, Lanes]:
    """Return e^(t(d − peak)) and e^(t(−d − peak)) for a difference d."""
    return _exp((difference - peak) * t, _MIN_LOG_TERM), _exp((difference + peak) * -t, _MIN_LOG_TERM)


@routine
def _peak_and_total(x: Rows, weight: Matrix, b: int, o: int, t: float) -> tuple[float, float]:
    """Return an entry's largest |x − w|, and the sum of its `_exponentials`."""
    peaks = splat(0, LINE)
    for i in range(0, weight.shape[1], LINE):
        peaks = maximum(peaks, as_bits(load_minus(x, b, i, load(weight, o, i, LINE))) & MAGNITUDE)
    peak = lane_maximum(as_floats(peaks))
    sums = splat(0.0, LINE)
    for i in range(0, weight.shape[1], LINE):
        difference = load_minus(x, b, i, load(weight, o, i, LINE))
        if _has_significant_term(difference, t, peak):
            positive, negative = _exponentials(difference, t, peak)
            sums = sums + positive + negative
    return peak, lane_sum(sums)


@kernel
def repair_distances(team: Team, x: Rows, weight: Matrix, t: float, entries: Matrix, distance: Matrix) -> None:
    """Recompute the distance at each (row, output) pair in `entries`."""
    thread, threads = fork(team)
    for n in thread_range(len(entries), thread, threads):
        b = item(entries, n, 0)
        o = item(entries, n, 1)
        peak, total = _peak_and_total(x, weight, b, o, t)
        store(distance, b, o, peak + math.log(total) / t)


@checked(check_lse_repair_forward, lambda x, weight, mask, *_: _case(x, mask), reference.lse_repair_forward)
def _lse_repair_forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, distance: Tensor
) -> None:
    entries = to_padded_array(underflowed.nonzero())
    repair_distances(thread_count(), to_masked_rows(x, mask), to_padded_array(weight), t, entries, distance.numpy())


def lse_repair_forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, distance: Tensor
) -> None:
    launch = _lse_repair_forward if _supports(x, weight) else reference.lse_repair_forward
    launch(x, weight, mask, t, underflowed, distance)


@kernel
def repair_gradients(
    team: Team, phase: int, grad: Matrix, x: Rows, weight: Matrix, t: float, entries: Matrix,
    grad_x: Matrix, grad_weight: Matrix,
) -> None:  # fmt: skip
    """Add the gradients of some of `entries`. Launch it with every phase in `range(threads)` to cover them all.

    Within one phase, no two threads write to the same row of either gradient.
    """
    thread, threads = fork(team)
    for n in range(len(entries)):
        b = item(entries, n, 0)
        o = item(entries, n, 1)
        if b % threads == thread and (o + phase) % threads == thread:
            peak, total = _peak_and_total(x, weight, b, o, t)
            for i in range(0, weight.shape[1], LINE):
                difference = load_minus(x, b, i, load(weight, o, i, LINE))
                if _has_significant_term(difference, t, peak):
                    positive, negative = _exponentials(difference, t, peak)
                    slope = (positive - negative) * (item(grad, b, o) / total)
                    store(grad_x, b, i, load(grad_x, b, i, LINE) + slope)
                    store(grad_weight, o, i, load(grad_weight, o, i, LINE) - slope)


@checked(check_lse_repair_backward, lambda grad, x, weight, mask, *_: _case(x, mask), reference.lse_repair_backward)
def _lse_repair_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, gradients: Gradients
) -> None:
    operands = (to_padded_array(grad), to_masked_rows(x, mask), to_padded_array(weight))
    entries = to_padded_array(underflowed.nonzero())
    grad_x = zeros(*x.shape) if gradients[0] is None else gradients[0].numpy()
    grad_weight = zeros(*weight.shape) if gradients[1] is None else gradients[1].numpy()
    threads = thread_count()
    for phase in range(threads):
        repair_gradients(threads, phase, *operands, t, entries, grad_x, grad_weight)


def lse_repair_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, gradients: Gradients
) -> None:
    launch = _lse_repair_backward if _supports(x, weight) else reference.lse_repair_backward
    launch(grad, x, weight, mask, t, underflowed, gradients)
