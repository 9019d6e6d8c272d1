"""The elementwise parts of the log-sum-exp relaxation, each in one pass."""

import math

from ..reference import CEILING, FLOOR, LOG2E
from .bfloat16 import load_line, store_line
from .masking import Rows, run_minus
from .power import exp2
from .target import LINE, Matrix, inline, routine
from .team import Team, fork, kernel
from .tiling import own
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

_NEGLIGIBLE = -24.0


@inline
def _exp(exponent: Lanes, floor: float) -> Lanes:
    return as_floats(as_bits(exp2(maximum(exponent, floor) * LOG2E)) & (exponent > floor))


@kernel
def exponentials(team: Team, x: Matrix, t: float, factors: Matrix, shifts: Matrix) -> None:
    thread, threads = fork(team)
    inputs, sign = x.shape[1], math.copysign(1, t)
    for row in own(len(x), thread, threads):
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
def contract(team: Team, factors: Matrix, products: Matrix, scale: float, result: Matrix) -> None:
    thread, threads = fork(team)
    inputs = result.shape[1]
    for row in own(len(result), thread, threads):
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
def entries(team: Team, x: Rows, weight: Matrix, t: float, pairs: Matrix, distance: Matrix) -> None:
    for n in own(len(pairs), *fork(team)):
        b, o = item(pairs, n, 0), item(pairs, n, 1)
        peak, total = _peak_and_sum(x, weight, b, o, t)
        store(distance, b, o, peak + math.log(total) / t)


@kernel
def slopes(
    team: Team, turn: int, grad: Matrix, x: Rows, weight: Matrix, t: float, pairs: Matrix, grad_x: Matrix,
    grad_weight: Matrix,
) -> None:  # fmt: skip
    """It takes a turn for each thread. In one turn, no two threads share a row or an output."""
    thread, threads = fork(team)
    for n in range(len(pairs)):
        b, o = item(pairs, n, 0), item(pairs, n, 1)
        if b % threads == thread and (o + turn) % threads == thread:
            peak, total = _peak_and_sum(x, weight, b, o, t)
            for i in range(0, weight.shape[1], LINE):
                d = run_minus(x, b, i, load(weight, o, i, LINE))
                if _matters(d, t, peak):
                    rising, falling = _terms(d, t, peak)
                    slope = (rising - falling) * (item(grad, b, o) / total)
                    store(grad_x, b, i, load(grad_x, b, i, LINE) + slope)
                    store(grad_weight, o, i, load(grad_weight, o, i, LINE) - slope)
