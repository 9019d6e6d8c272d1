"""Rules for the mean of several networks."""

import torch
from torch import Tensor, nn

from ..layers import Ensemble
from ..layers.ensemble import mean_in_order
from ..layers.plain import PlainBranches
from ..models.containers import layers_of
from .drift import Drift
from .intervals import Interval
from .propagation import through
from .rounding import TINY, UNIT, largest_in_row
from .rules import is_reproducible, plain_copy, register_layer, rules_for


def _roundings(layer: Ensemble) -> int:
    """How many UNITs of the mean of the members' sizes bound the mean's error.

    A term meets a rounding for each other term, one in 1 / n and one in the product. Twice that covers the
    higher-order terms, and the bound's own arithmetic in float64.
    """
    return 2 * (len(layer.members) + 1)


def copy_of(box: Interval) -> Interval:
    return Interval(box.lower.clone(), box.upper.clone())


def _boxes(layer: Ensemble, box: Interval) -> list[Interval]:
    return [through(layers_of(member), copy_of(box)) for member in layer.members]


def _interval(layer: Ensemble, box: Interval) -> Interval:
    lowers, uppers = zip(*_boxes(layer, box), strict=True)
    return Interval(mean_in_order(lowers), mean_in_order(uppers))


def rounding_of_mean(layer: Ensemble, box: Interval) -> Tensor:
    """How far each computed logit may lie from the exact mean of the members' computed logits."""
    size = mean_in_order([each.magnitude().double() for each in _boxes(layer, box)])
    return _roundings(layer) * (UNIT * size + TINY)


def _member_drift(member: nn.Module, drift: Drift) -> Drift:
    """From a layer that is not Lipschitz on, the offset is infinite, and proves nothing."""
    drift = drift._replace(value=drift.value.clone())
    for layer in layers_of(member):
        if rule := rules_for(layer).drift:
            drift = rule(layer, drift)
        else:
            drift = drift._replace(value=layer(drift.value), offset=drift.offset + torch.inf)
    return drift


def _drift(layer: Ensemble, drift: Drift) -> Drift:
    """Logits may cancel, so the error is a share of the members' size, here and at the moved input."""
    members, roundings = [_member_drift(member, drift) for member in layer.members], _roundings(layer)
    share, size = roundings * UNIT, mean_in_order([largest_in_row(member.value) for member in members])
    moved = drift._replace(
        slope=sum(member.slope for member in members) / len(members) * (1 + share),
        offset=mean_in_order([member.offset for member in members]) * (1 + share)
        + 2 * (share * size + roundings * TINY),
        reach=torch.stack([member.reach for member in members]).amin(0),
    )
    return moved.exact(mean_in_order([member.value for member in members]))


register_layer(
    Ensemble,
    _interval,
    drift=_drift,
    plain=lambda layer: PlainBranches(map(plain_copy, layer.members), mean_in_order),
    reproducible=lambda layer: all(map(is_reproducible, layer.members)),
)
