"""Rules for distance layers. Subtraction is monotone after rounding, and `abs` and `max` are exact."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..layers import Distance, DistanceConv, DistanceHead, SortedDistance, SortedDistanceHead
from ..ops import linf_distance_bounds, sorted_distance_bounds
from .dense_rules import one_for_each_pair, over_patches
from .drift import Drift
from .intervals import Interval
from .rounding import TINY, UNIT, round_down, round_up, weighted_mean_roundings
from .rules import IntervalRule, register_layer, unit_gain


def _largest(layer: Distance, box: Interval) -> Interval:
    return Interval(*linf_distance_bounds(box.lower, box.upper, layer.weight))


def _largest_drift(layer: Distance, drift: Drift) -> Drift:
    """The largest of rounded differences is the largest difference, rounded once."""
    return drift.rounded(layer.distances(drift.value))


def _sorted(layer: SortedDistance, box: Interval) -> Interval:
    """The k-th largest term grows with every term. Both the layer's sum and the bound's are rounded."""
    nearest, farthest = sorted_distance_bounds(box.lower, box.upper, layer.weight, layer.coefficients)
    roundings = 2 * weighted_mean_roundings(len(layer.coefficients)) + 1
    return Interval(
        round_down(nearest.double() * (1 - roundings * UNIT) - 2 * roundings * TINY),
        round_up(farthest.double() * (1 + roundings * UNIT) + 2 * roundings * TINY),
    )


def _sorted_drift(layer: SortedDistance, drift: Drift) -> Drift:
    """A difference's rounding, and the weighted mean's. They count double, which also covers denormal products."""
    roundings = 2 * (1 + weighted_mean_roundings(len(layer.coefficients)))
    return drift.rounded(layer.distances(drift.value), times=roundings)


def _patches_drift(layer: DistanceConv, drift: Drift) -> Drift:
    return drift.rounded(layer(drift.value))


def _head(distances: IntervalRule, layer: DistanceHead, box: Interval) -> Interval:
    nearest, farthest = distances(layer, box)
    return Interval(-(farthest + layer.bias), -(nearest + layer.bias))


def _head_drift(distances: Callable[[Any, Drift], Drift], layer: DistanceHead, drift: Drift) -> Drift:
    drift = distances(layer, drift)
    return drift.rounded(-(drift.value + layer.bias))


_register = partial(register_layer, gain=unit_gain, flops=one_for_each_pair)
_register(Distance, _largest, drift=_largest_drift)
_register(SortedDistance, _sorted, drift=_sorted_drift)
_register(DistanceConv, partial(over_patches, _largest), drift=_patches_drift)
_register(DistanceHead, partial(_head, _largest), drift=partial(_head_drift, _largest_drift))
_register(SortedDistanceHead, partial(_head, _sorted), drift=partial(_head_drift, _sorted_drift))
