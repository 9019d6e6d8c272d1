"""The float32 GPU back end: the Triton kernels, each behind its first-use check. It has never run on a GPU.

A case names all that selects the code that Triton compiles. The pair kernels are tried with every tile that the
autotuner may pick, which it would compile anyway.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .. import reference, trials
from ..back_end import Gradients, Saved, Wanted
from ..first_use import Trial, checked
from ..orders import is_unrolled
from ..reference import product, scatter
from ..trials import Case
from . import decay, elementwise, finite, intervals, ranking, repair
from .launching import TILES, forced_tile

__all__ = [
    "backward",
    "bounds",
    "contract",
    "decay_direction",
    "exponentials",
    "forward",
    "largest",
    "product",
    "ranked",
    "scatter",
    "smooth_entries",
    "smooth_slopes",
]

FINDS_LOST_ENTRIES = True
_WORTH_UNROLLING = 1 << 28
"""Pairs. Each unrolled p takes seconds to compile, which a smaller layer would never win back."""
_ANY_P = 38.5
"""Stands for every p that the general kernels take."""


def _with_every_tile(trial: Trial) -> Trial:
    def repeated(kernel: Callable, case: Case) -> None:
        for index in range(len(TILES)):
            with forced_tile(index):
                trial(kernel, case)

    return repeated


def _pair_case(x: Tensor, mask: Tensor | None = None) -> Case:
    """More than one panel each way, and a depth that is split. No side is whole."""
    return Case(x.device, (67, 70, 403), masked=mask is not None, special_values=True)


def _power_case(x: Tensor, mask: Tensor | None, p: float, unrolled: bool) -> Case:
    return _pair_case(x, mask)._replace(p=p if unrolled else _ANY_P)


def _factor_case(like: Tensor, inputs: int, dtype: torch.dtype) -> Case:
    """Triton compiles apart for a width of 1, for multiples of 16, and for the rest."""
    width = 1 if inputs == 1 else 272 if inputs % 16 == 0 else 275
    return Case(like.device, (11, 0, width), dtype=dtype)


def _repair_case(x: Tensor, mask: Tensor | None) -> Case:
    return Case(x.device, (4, 7, 1031), masked=mask is not None)


@checked(_with_every_tile(trials.largest), lambda x, weight, mask: _pair_case(x, mask), reference.largest)
def largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return ranking.largest(x, weight, mask)


@checked(_with_every_tile(trials.bounds), lambda lower, *_: _pair_case(lower), reference.bounds)
def bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return intervals.bounds(lower, upper, weight)


_ranked = checked(
    _with_every_tile(trials.ranked),
    lambda high, low, weight, coefficients: _pair_case(high)._replace(terms=len(coefficients)),
    reference.ranked,
)(ranking.ranked)


def ranked(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    route = _ranked if len(coefficients) <= ranking.MOST_TERMS else reference.ranked
    return route(high, low, weight, coefficients)


def _checked_passes(unrolled: bool) -> tuple[Callable, Callable]:
    @checked(
        _with_every_tile(trials.forward),
        lambda x, weight, mask, p: _power_case(x, mask, p, unrolled),
        reference.forward,
    )
    def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
        return finite.forward(x, weight, mask, p, largest(x, weight, mask), unrolled)

    @checked(
        _with_every_tile(partial(trials.backward, forward)),
        lambda grad, x, weight, mask, p, saved, wanted: _power_case(x, mask, p, unrolled)._replace(wanted=wanted),
        reference.backward,
    )
    def backward(
        grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
    ) -> Gradients:
        return finite.backward(grad, x, weight, mask, p, saved, wanted, unrolled)

    return forward, backward


_unrolled_forward, _unrolled_backward = _checked_passes(unrolled=True)
_general_forward, _general_backward = _checked_passes(unrolled=False)


def _unrolls(x: Tensor, weight: Tensor, p: float) -> bool:
    return is_unrolled(p) and len(x) * weight.numel() >= _WORTH_UNROLLING


def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    route = _unrolled_forward if _unrolls(x, weight, p) else _general_forward
    return route(x, weight, mask, p)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
) -> Gradients:
    route = _unrolled_backward if _unrolls(x, weight, p) else _general_backward
    return route(grad, x, weight, mask, p, saved, wanted)


_decay_direction = checked(
    trials.decay_direction, lambda weight, p: Case(weight.device, (0, 5, 1031), p=_ANY_P), reference.decay_direction
)(decay.decay_direction)


def decay_direction(weight: Tensor, p: float) -> Tensor:
    return reference.decay_direction(weight, p) if p == math.inf else _decay_direction(weight, p)


@checked(trials.exponentials, lambda x, t, dtype: _factor_case(x, x.shape[1], dtype), reference.exponentials)
def exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return elementwise.exponentials(x, t, dtype)


@checked(trials.contract, lambda both, *_: _factor_case(both, both.shape[1] // 2, both.dtype), reference.contract)
def contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    return elementwise.contract(factors, products, scale)


@checked(trials.smooth_entries, lambda x, weight, mask, *_: _repair_case(x, mask), reference.smooth_entries)
def smooth_entries(x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, distance: Tensor) -> None:
    repair.smooth_entries(x, weight, mask, t, lost, distance)


def _slopes_case(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, into: Gradients
) -> Case:
    return _repair_case(x, mask)._replace(wanted=Wanted(into[0] is not None, into[1] is not None))


_smooth_slopes = checked(trials.smooth_slopes, _slopes_case, reference.smooth_slopes)(repair.smooth_slopes)


def smooth_slopes(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, into: Gradients
) -> None:
    """One gradient at a time: if the second launch failed, the reference would add the first gradient again."""
    grad_x, grad_weight = into
    if grad_x is not None:
        _smooth_slopes(grad, x, weight, mask, t, lost, (grad_x, None))
    if grad_weight is not None:
        _smooth_slopes(grad, x, weight, mask, t, lost, (None, grad_weight))
