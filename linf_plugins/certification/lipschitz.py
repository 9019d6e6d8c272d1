"""The radius that one forward pass proves for a Lipschitz network, less what rounding could take."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers import ClassSubset, Distance, DistanceConv, DistanceHead, GroupSort, MeanShift, Normalize, UnitDense
from .margins import worst_margin
from .rounding import TINY, UNIT, round_down, sum_error, weighted_mean_roundings


class Drift(NamedTuple):
    """A layer's output. If the image moves by r, no computed output moves by more than slope · r + offset."""

    value: Tensor
    slope: float
    offset: Tensor

    def rounded(self, value: Tensor, gain: float = 1.0, times: int = 1) -> "Drift":
        """After an operation that is `gain`-Lipschitz in ℓ∞ and rounds so many times, here and at the moved image."""
        size = value.flatten(1).abs().amax(1).double()
        growth = 1 + 4 * times * UNIT
        return Drift(
            value, self.slope * gain * growth, (self.offset * gain + 2 * times * (UNIT * size + TINY)) * growth
        )


def _normalize(layer: Normalize, drift: Drift) -> Drift:
    centred = drift.rounded(drift.value - layer.mean)
    return centred.rounded(centred.value * layer.scale, float(layer.scale.abs().max()))


def _rounds_once(layer: nn.Module, drift: Drift) -> Drift:
    return drift.rounded(layer(drift.value))


def _roundings(layer: Distance) -> int:
    """The k-th largest of rounded differences is the k-th largest difference, rounded once.

    A weighted mean's roundings count double, which also covers denormal products and second-order terms.
    """
    return 1 if layer.keep == 1 else 2 * (1 + weighted_mean_roundings(len(layer.coefficients)))


def _distance(layer: Distance, drift: Drift) -> Drift:
    return drift.rounded(layer(drift.value), times=_roundings(layer))


def _distance_head(layer: DistanceHead, drift: Drift) -> Drift:
    distance = drift.rounded(layer.distances(drift.value), times=_roundings(layer))
    return distance.rounded(-(distance.value + layer.bias))


def _unit_dense(layer: UnitDense, drift: Drift) -> Drift:
    # The float64 sums err by a share of the inputs' size, and the rows' norms exceed 1 by at most as much.
    error = sum_error(layer.in_features)
    size = drift.value.abs().amax(1).double() + layer.bias.abs().max()
    return drift._replace(offset=drift.offset + error * size).rounded(layer(drift.value), 1 + 2 * error)


def _exact(layer: nn.Module, drift: Drift) -> Drift:
    return drift._replace(value=layer(drift.value))


RULES: dict[type, Callable[[Any, Drift], Drift]] = {
    ClassSubset: _exact,
    Distance: _distance,
    DistanceConv: _distance,
    DistanceHead: _distance_head,
    GroupSort: _exact,
    MeanShift: _rounds_once,
    Normalize: _normalize,
    UnitDense: _unit_dense,
    nn.Flatten: _exact,
}


def logits_and_radius(layers: Sequence[nn.Module], images: Tensor) -> tuple[Tensor, Tensor]:
    """Half the margin, in pixel units, less the rounding bound. Every layer must have a rule."""
    drift = Drift(images, 1.0, images.new_zeros(len(images), dtype=torch.float64))
    for layer in layers:
        drift = RULES[type(layer)](layer, drift)
    logits = drift.value.double()
    top, leader = logits.max(1)
    radius = (worst_margin(top[:, None] - logits, leader) / 2 - drift.offset) / drift.slope
    # The last step makes the lead strict, and covers an attack's own rounding of pixel + radius.
    return drift.value, round_down(radius.nan_to_num(0.0).clamp_max(1.0 + 2 * UNIT) - 2 * UNIT).clamp_min(0)
