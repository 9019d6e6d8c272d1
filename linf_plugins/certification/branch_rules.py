"""Rules for layers with branches."""

from collections.abc import Callable
from functools import partial
from statistics import fmean

import torch
from torch import Tensor, nn

from ..layers import Concat, Ensemble, Residual
from ..layers.branches import Branches, mean_in_order
from ..layers.plain import PlainBranches
from ..models.containers import layers_of
from ..models.ensemble import EnsembleNet
from .bounds import TINY, UNIT, Drift, Interval, largest_in_row
from .propagation import propagate_layers
from .rules import is_reproducible, lipschitz_constant, plain_copy, register_layer, rules_for, training_boxes


def _roundings(layer: Branches) -> int:
    """How many UNITs of the mean of the members' sizes bound the mean's error.

    A term meets a rounding for each other term, one in 1 / n and one in the product. Twice that covers the
    higher-order terms, and the bound's own arithmetic in float64.
    """
    return 2 * (len(layer.members) + 1)


def copy_of(box: Interval) -> Interval:
    return Interval(box.lower.clone(), box.upper.clone())


def _boxes(layer: Branches, box: Interval) -> list[Interval]:
    return [propagate_layers(layers_of(member), copy_of(box)) for member in layer.members]


def _combined(layer: Branches, boxes: list[Interval]) -> Interval:
    return Interval(*map(layer.combine, zip(*boxes, strict=True)))


def _interval(layer: Branches, box: Interval) -> Interval:
    return _combined(layer, _boxes(layer, box))


def _in_training(layer: Branches, box: Interval) -> Interval:
    return _combined(layer, [training_boxes(layers_of(member), box)[-1] for member in layer.members])


def _gain(combine: Callable[[list[float]], float], layer: Branches) -> float:
    return combine([lipschitz_constant(layers_of(member)) for member in layer.members])


def rounding_of_mean(layer: Branches, box: Interval) -> Tensor:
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


def _drift_of_mean(layer: Branches, drift: Drift) -> Drift:
    """Outputs may cancel, so the error is a share of the members' size, here and at the moved input."""
    members, roundings = [_member_drift(member, drift) for member in layer.members], _roundings(layer)
    share, size = roundings * UNIT, mean_in_order([largest_in_row(member.value) for member in members])
    moved = drift._replace(
        slope=sum(member.slope for member in members) / len(members) * (1 + share),
        offset=mean_in_order([member.offset for member in members]) * (1 + share)
        + 2 * (share * size + roundings * TINY),
        reach=torch.stack([member.reach for member in members]).amin(0),
    )
    return moved.exact(mean_in_order([member.value for member in members]))


def _drift_of_selection(layer: Branches, drift: Drift) -> Drift:
    """Each value is one member's, unrounded. A median, too, moves no further than the member that moves most."""
    members = [_member_drift(member, drift) for member in layer.members]
    moved = drift._replace(
        slope=max(member.slope for member in members),
        offset=torch.stack([member.offset for member in members]).amax(0),
        reach=torch.stack([member.reach for member in members]).amin(0),
    )
    return moved.exact(layer.combine([member.value for member in members]))


def _drift_of_ensemble(layer: Ensemble, drift: Drift) -> Drift:
    if not layer.median:
        return _drift_of_mean(layer, drift)
    moved = _drift_of_selection(layer, drift)
    return moved.rounded(moved.value, times=2)  # of an even count, the middle two are added and halved


_register = partial(
    register_layer,
    interval=_interval,
    training=_in_training,
    plain=lambda layer: PlainBranches(map(plain_copy, layer.members), layer.combine),
    reproducible=lambda layer: all(map(is_reproducible, layer.members)),
)
for kind in (Ensemble, EnsembleNet):
    _register(kind, drift=_drift_of_ensemble, gain=lambda layer: _gain(max if layer.median else fmean, layer))
_register(Residual, drift=_drift_of_mean, gain=partial(_gain, fmean))
_register(Concat, drift=_drift_of_selection, gain=partial(_gain, max))
