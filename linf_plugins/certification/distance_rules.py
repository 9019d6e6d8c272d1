"""Rules for distance layers. Subtraction is monotone after rounding, and `abs` and `max` are exact."""

from functools import partial

from ..layers import Distance, DistanceConv, DistanceHead, SortedDistance, SortedDistanceHead
from ..layers.plain import PlainDistance
from ..ops import linf_distance_bounds, sorted_distance_bounds
from .dense_rules import one_for_each_pair, over_patches
from .drift import Drift
from .intervals import Interval
from .rounding import TINY, UNIT, round_down, round_up, weighted_mean_roundings
from .rules import register_layer, unit_gain


def _interval(layer: Distance, box: Interval) -> Interval:
    if layer.keep == 1:
        return Interval(*linf_distance_bounds(box.lower, box.upper, layer.weight))
    # SortNet's k-th largest term grows with every term. Both the layer's sum and the bound's are rounded.
    nearest, farthest = sorted_distance_bounds(box.lower, box.upper, layer.weight, layer.coefficients)
    roundings = 2 * weighted_mean_roundings(len(layer.coefficients)) + 1
    return Interval(
        round_down(nearest.double() * (1 - roundings * UNIT) - 2 * roundings * TINY),
        round_up(farthest.double() * (1 + roundings * UNIT) + 2 * roundings * TINY),
    )


def _roundings(layer: Distance) -> int:
    """The largest of rounded differences is the largest difference, rounded once.

    SortNet adds those of its weighted mean. They count double, which also covers denormal products.
    """
    return 1 if layer.keep == 1 else 2 * (1 + weighted_mean_roundings(len(layer.coefficients)))


def _drift(layer: Distance, drift: Drift) -> Drift:
    return drift.rounded(layer(drift.value), times=_roundings(layer))


def _head_interval(layer: DistanceHead, box: Interval) -> Interval:
    nearest, farthest = _interval(layer, box)
    return Interval(-(farthest + layer.bias), -(nearest + layer.bias))


def _head_drift(layer: DistanceHead, drift: Drift) -> Drift:
    drift = drift.rounded(layer.distances(drift.value), times=_roundings(layer))
    return drift.rounded(-(drift.value + layer.bias))


_register = partial(
    register_layer,
    gain=unit_gain,
    flops=one_for_each_pair,
    plain=PlainDistance,
    reproducible=lambda layer: layer.keep == 1,
)
_register(Distance, _interval, drift=_drift)
_register(SortedDistance, _interval, drift=_drift)
_register(DistanceConv, partial(over_patches, _interval), drift=_drift)
_register(DistanceHead, _head_interval, drift=_head_drift)
_register(SortedDistanceHead, _head_interval, drift=_head_drift)
