"""The elementwise parts of the log-sum-exp relaxation, each in one pass."""

import math

import numpy as np
from numba import prange

from ..reference import CEILING, FLOOR
from .bfloat16 import load_line, store_line
from .masking import Rows, run_minus
from .power import exp2
from .target import LINE, Matrix, inline, kernel, routine
from .vectors import (
    MAGNITUDE,
    Lanes,
    as_bits,
    as_floats,
    item,
    lane_flags,
    lane_maximum,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)

_LOG2E = math.log2(math.e)
_NEGLIGIBLE = -24.0


@inline
def _exp(exponent: Lanes, floor: float) -> Lanes:
    return as_floats(as_bits(exp2(maximum(exponent, floor) * _LOG2E)) & (exponent > floor))


@kernel
def exponentials(x: Matrix, t: float, factors: Matrix, shifts: Matrix) -> None:
    inputs, sign = x.shape[1], math.copysign(1, t)
    for row in prange(len(x)):
        peaks = splat(0, LINE)
        for i in range(0, inputs, LINE):
            peaks = maximum(peaks, as_bits(load(x, row, i, LINE)) & MAGNITUDE)
        peak = lane_maximum(as_floats(peaks))
        store(shifts, 0, row, abs(t) * peak - CEILING)
        for i in range(0, inputs, LINE):
            line = load(x, row, i, LINE) * sign
            store_line(factors, row, i, _exp((line - peak) * abs(t) + CEILING, FLOOR))
            store_line(factors, row, inputs + i, _exp(CEILING - (line + peak) * abs(t), FLOOR))


@kernel
def contract(factors: Matrix, products: Matrix, scale: float, result: Matrix) -> None:
    inputs = result.shape[1]
    for row in prange(len(result)):
        for i in range(0, inputs, LINE):
            left = load_line(factors, row, i) * load_line(products, row, i)
            right = load_line(factors, row, inputs + i) * load_line(products, row, inputs + i)
            store(result, row, i, (left - right) * scale)


@inline
def _matters(d: Lanes, t: float, peak: float) -> bool:
    return lane_flags(as_floats(as_bits(d) & MAGNITUDE) > peak + _NEGLIGIBLE / t - 1e-6 * peak) != 0


@inline
def _terms(d: Lanes, t: float, peak: float) -> tuple[Lanes, Lanes]:
    return _exp((d - peak) * t, _NEGLIGIBLE), _exp((d + peak) * -t, _NEGLIGIBLE)


@routine
def _peak_and_sum(x: Rows, weight: Matrix, b: int, o: int, t: float) -> tuple[float, float]:
    peaks, sums = splat(0, LINE), splat(0.0, LINE)
    for i in range(0, weight.shape[1], LINE):
        peaks = maximum(peaks, as_bits(run_minus(x, b, i, load(weight, o, i, LINE))) & MAGNITUDE)
    peak = lane_maximum(as_floats(peaks))
    for i in range(0, weight.shape[1], LINE):
        d = run_minus(x, b, i, load(weight, o, i, LINE))
        if _matters(d, t, peak):
            rising, falling = _terms(d, t, peak)
            sums = sums + rising + falling
    return peak, lane_sum(sums)


@kernel
def entries(x: Rows, weight: Matrix, t: float, pairs: Matrix, distance: Matrix) -> None:
    for n in prange(len(pairs)):
        b, o = item(pairs, n, 0), item(pairs, n, 1)
        peak, total = _peak_and_sum(x, weight, b, o, t)
        store(distance, b, o, peak + math.log(total) / t)


@kernel
def slopes(
    grad: Matrix, x: Rows, weight: Matrix, t: float, pairs: Matrix, grad_x: Matrix, grad_weight: Matrix, threads: int
) -> None:
    for turn in range(threads):  # in one turn, no two threads share a row or an output
        for thread in prange(threads):
            for n in range(len(pairs)):
                b, o = item(pairs, n, 0), item(pairs, n, 1)
                if b % threads == np.int64(thread) and (o + turn) % threads == np.int64(thread):
                    peak, total = _peak_and_sum(x, weight, b, o, t)
                    for i in range(0, weight.shape[1], LINE):
                        d = run_minus(x, b, i, load(weight, o, i, LINE))
                        if _matters(d, t, peak):
                            rising, falling = _terms(d, t, peak)
                            slope = (rising - falling) * (item(grad, b, o) / total)
                            store(grad_x, b, i, load(grad_x, b, i, LINE) + slope)
                            store(grad_weight, o, i, load(grad_weight, o, i, LINE) - slope)
