"""Rules for max and average pooling."""

import math
from typing import Any

from torch import Tensor, nn

from ..layers import Pool
from ..utils.errors import UsageError
from .drift import Drift
from .intervals import Interval
from .rounding import TINY, UNIT, largest_in_row, round_down, round_up
from .rules import always, register_layer, through_ends, unit_gain
from .simple_rules import no_rounding

_MOST_TERMS = 2**20


def _roundings(layer: Any, x: Tensor) -> int:
    """How many UNITs of the mean of |x| bound the error of a mean, summed in any order.

    A term meets a rounding for each other term, and two in the division. Twice that covers the higher-order terms,
    and the bound's own arithmetic in float64.
    """
    if getattr(layer, "divisor_override", None):
        raise UsageError("cannot certify average pooling with a divisor_override, which is no longer an average")
    terms = math.prod(x.shape[1:][-2:])  # an adaptive window may be the whole map
    if kernel := getattr(layer, "kernel_size", None):
        terms = kernel**2 if isinstance(kernel, int) else max(kernel) ** 2
    if terms > _MOST_TERMS:
        raise UsageError(f"cannot certify average pooling over more than {_MOST_TERMS:,} values")
    return 2 * (terms + 2)


def _average(layer: nn.Module, box: Interval) -> Interval:
    error = _roundings(layer, box.lower) * (UNIT * layer(box.magnitude().double()) + TINY)
    return Interval(round_down(layer(box.lower.double()) - error), round_up(layer(box.upper.double()) + error))


def _average_drift(layer: nn.Module, drift: Drift) -> Drift:
    """Terms may cancel, so the error is a share of the inputs' size, here and at the moved input."""
    roundings = _roundings(layer, drift.value)
    share = roundings * UNIT
    error = 2 * (share * largest_in_row(drift.value) + roundings * TINY)
    moved = drift._replace(slope=drift.slope * (1 + share), offset=drift.offset * (1 + share) + error)
    return moved.exact(layer(drift.value))


def _pool_drift(layer: Pool, drift: Drift) -> Drift:
    return _average_drift(layer, drift) if layer.mode == "mean" else no_rounding(layer, drift)


# A sum in a fixed order is monotone after rounding, so the ends of a box need no error term.
register_layer(Pool, through_ends, drift=_pool_drift, gain=unit_gain, training=through_ends, reproducible=always)

for kind in (nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d):
    register_layer(kind, through_ends, drift=no_rounding, gain=unit_gain, training=through_ends, reproducible=always)

for kind in (nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d):  # type: ignore[assignment]
    register_layer(kind, _average, drift=_average_drift, gain=unit_gain, training=through_ends)
