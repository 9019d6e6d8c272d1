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
from .propagation import propagate_drift, propagate_layers
from .rules import is_reproducible, lipschitz_constant, plain_copy, register_layer, training_boxes


def _roundings(layer: Branches) -> int:
    """Bound the error of the members' mean, in multiples of `UNIT` times the mean of their magnitudes.

    A term is rounded once for each other term, once in 1 / n and once in the product. Twice that count covers the
    higher-order terms and the float64 arithmetic of the bound itself.
    """
    return 2 * (len(layer.members) + 1)


def _member_boxes(layer: Branches, box: Interval) -> list[Interval]:
    return [propagate_layers(layers_of(member), box.clone()) for member in layer.members]


def _combine(layer: Branches, boxes: list[Interval]) -> Interval:
    return Interval(*map(layer.combine, zip(*boxes, strict=True)))


def _interval(layer: Branches, box: Interval) -> Interval:
    return _combine(layer, _member_boxes(layer, box))


def _training_interval(layer: Branches, box: Interval) -> Interval:
    return _combine(layer, [training_boxes(layers_of(member), box)[-1] for member in layer.members])


def _gain(combine: Callable[[list[float]], float], layer: Branches) -> float:
    return combine([lipschitz_constant(layers_of(member)) for member in layer.members])


def rounding_of_mean(layer: Branches, box: Interval) -> Tensor:
    """Bound the distance from each computed logit to the exact mean of the members' computed logits."""
    size = mean_in_order([each.magnitude().double() for each in _member_boxes(layer, box)])
    return _roundings(layer) * (UNIT * size + TINY)


def _member_drift(member: nn.Module, drift: Drift) -> Drift:
    return propagate_drift(layers_of(member), drift._replace(value=drift.value.clone()))


def _drift_of_mean(layer: Branches, drift: Drift) -> Drift:
    """Return the drift of a mean. Its terms may cancel, so its error is relative to the members' magnitudes."""
    members = [_member_drift(member, drift) for member in layer.members]
    roundings = _roundings(layer)
    relative_error = roundings * UNIT
    size = mean_in_order([largest_in_row(member.value) for member in members])
    moved = drift._replace(
        slope=sum(member.slope for member in members) / len(members) * (1 + relative_error),
        offset=mean_in_order([member.offset for member in members]) * (1 + relative_error)
        + 2 * (relative_error * size + roundings * TINY),
        reach=torch.stack([member.reach for member in members]).amin(0),
    )
    return moved.exact(mean_in_order([member.value for member in members]))


def _drift_of_selection(layer: Branches, drift: Drift) -> Drift:
    """Return the drift of a concatenation or a median, which moves no further than the member that moves most."""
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
    return moved.rounded(moved.value, times=2)  # for an even count, the middle two are added and halved


_register = partial(
    register_layer,
    interval=_interval,
    training=_training_interval,
    plain=lambda layer: PlainBranches(map(plain_copy, layer.members), layer.combine),
    reproducible=lambda layer: all(map(is_reproducible, layer.members)),
)
for kind in (Ensemble, EnsembleNet):
    _register(kind, drift=_drift_of_ensemble, gain=lambda layer: _gain(max if layer.median else fmean, layer))
_register(Residual, drift=_drift_of_mean, gain=partial(_gain, fmean))
_register(Concat, drift=_drift_of_selection, gain=partial(_gain, max))
