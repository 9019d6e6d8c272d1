"""The direction of ℓp decay. It takes each row alone, so it needs no pair kernel."""

import math

from .power import slope
from .target import LINE, Matrix, inline
from .team import Team, fork, kernel
from .tiling import own
from .vectors import MAGNITUDE, as_bits, as_floats, item, lane_maximum, lane_sum, load, maximum, splat, store


@inline
def _keep_one_largest(weight: Matrix, row: int, peak: float, result: Matrix) -> None:
    for i in range(0, weight.shape[1], LINE):
        store(result, row, i, splat(0.0, LINE))
    for i in range(weight.shape[1]):
        if abs(item(weight, row, i)) == peak:
            store(result, row, i, item(weight, row, i))
            break


@inline
def _smooth_direction(weight: Matrix, row: int, peak: float, p: float, cutoff: float, result: Matrix) -> None:
    """peak · total^(2/p − 1) · sign(t) · |t|^(p − 1), with t = w / peak and total = Σ |t|^p."""
    root, totals = 1 / math.sqrt(peak), splat(0.0, LINE)  # 1 / peak itself could overflow
    for i in range(0, weight.shape[1], LINE):
        t = load(weight, row, i, LINE) * root * root
        slopes = slope(t, (p, cutoff))
        store(result, row, i, slopes)
        totals = totals + slopes * t
    share = lane_sum(totals) ** (2 / p - 1)
    for i in range(0, weight.shape[1], LINE):
        store(result, row, i, load(result, row, i, LINE) * share * peak)


@kernel
def directions(team: Team, weight: Matrix, p: float, cutoff: float, result: Matrix) -> None:
    for row in own(len(weight), *fork(team)):
        peaks = splat(0, LINE)
        for i in range(0, weight.shape[1], LINE):
            peaks = maximum(peaks, as_bits(load(weight, row, i, LINE)) & MAGNITUDE)
        peak = lane_maximum(as_floats(peaks))
        if p == math.inf or peak == 0:
            _keep_one_largest(weight, row, peak, result)
        else:
            _smooth_direction(weight, row, peak, p, cutoff, result)
