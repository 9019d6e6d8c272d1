"""The direction of ℓp weight decay: peak · total^(2/p − 1) · sign(t) · |t|^(p − 1).

For each row w, peak = max |w|, t = w / peak and total = Σ |t|^p.
"""

import math

from torch import Tensor

from .. import reference
from ..checks import Case, check_decay_direction
from ..first_use import checked
from .arrays import all_finite, empty, to_cropped_tensor, to_padded_array
from .compiler import LINE, Matrix, inline
from .power import cutoff_for, power_slope
from .threads import Team, fork, kernel, thread_count, thread_range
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
def _fill_finite_p(weight: Matrix, row: int, peak: float, p: float, cutoff: float, result: Matrix) -> None:
    root = 1 / math.sqrt(peak)  # applied twice, because 1 / peak could overflow
    totals = splat(0.0, LINE)
    for i in range(0, weight.shape[1], LINE):
        t = load(weight, row, i, LINE) * root * root
        slopes = power_slope(t, (p, cutoff))
        store(result, row, i, slopes)
        totals = totals + slopes * t
    gain = lane_sum(totals) ** (2 / p - 1)
    for i in range(0, weight.shape[1], LINE):
        store(result, row, i, load(result, row, i, LINE) * gain * peak)


@kernel
def fill_directions(team: Team, weight: Matrix, p: float, cutoff: float, result: Matrix) -> None:
    thread, threads = fork(team)
    for row in thread_range(len(weight), thread, threads):
        peaks = splat(0, LINE)
        for i in range(0, weight.shape[1], LINE):
            peaks = maximum(peaks, as_bits(load(weight, row, i, LINE)) & MAGNITUDE)
        peak = lane_maximum(as_floats(peaks))
        if p == math.inf or peak == 0:
            _keep_one_largest(weight, row, peak, result)
        else:
            _fill_finite_p(weight, row, peak, p, cutoff, result)


def _case(weight: Tensor, p: float) -> Case:
    return Case(weight.device, (1, 7, 211), p=p if p == math.inf else 8.5)


@checked(check_decay_direction, _case, reference.decay_direction)
def _decay_direction(weight: Tensor, p: float) -> Tensor:
    rows = to_padded_array(weight, 1, LINE)
    result = empty(*rows.shape)
    fill_directions(thread_count(), rows, p, cutoff_for(p, weight.shape[1]), result)
    return to_cropped_tensor(result, *weight.shape)


def decay_direction(weight: Tensor, p: float) -> Tensor:
    launch = _decay_direction if all_finite(weight) else reference.decay_direction
    return launch(weight, p)
