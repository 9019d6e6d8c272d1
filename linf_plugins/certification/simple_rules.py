"""Rules for layers that do not sum: normalisation, activations, reshaping and dropout."""

from functools import partial

from timm.layers import DropPath
from torch import Size, Tensor, nn

from ..layers import ClassSubset, GroupSort, MeanShift, Normalize, Standardize
from ..layers.plain import PlainShift
from .drift import Drift
from .intervals import Interval
from .rules import always, register_layer, through_ends, unit_gain

_TANH_ERROR = 2.0**-20
"""Twice an error of 8 units in the last place. Maths libraries keep within 2, but need not be monotone."""


def no_rounding(layer: nn.Module, drift: Drift) -> Drift:
    return drift.exact(layer(drift.value))


def _one_rounding(layer: nn.Module, drift: Drift) -> Drift:
    return drift.rounded(layer(drift.value))


def _normalize(layer: Normalize, box: Interval) -> Interval:
    first, second = through_ends(layer, box)  # loaded weights could hold a negative scale
    return Interval(first.minimum(second), first.maximum(second))


def _largest_scale(layer: Normalize) -> float:
    return float(layer.scale.abs().max())


def _normalize_drift(layer: Normalize, drift: Drift) -> Drift:
    centred = drift.rounded(drift.value - layer.mean)
    return centred.rounded(centred.value * layer.scale, _largest_scale(layer))


def _tanh(layer: nn.Tanh, box: Interval) -> Interval:
    return Interval(box.lower.tanh() - _TANH_ERROR, box.upper.tanh() + _TANH_ERROR)


def _relu_in_training(layer: nn.ReLU, box: Interval) -> Interval:
    return Interval(box.lower.relu(), box.upper.relu())  # not the layer, which may work in place


def _relu_lines(layer: nn.ReLU, box: Interval) -> tuple[Tensor, Tensor, Tensor]:
    """Above, the chord. Below, whichever of 0 and the identity is nearer to it."""
    low, high = box.lower.clamp_max(0), box.upper.clamp_min(0)
    chord = high / (high - low).clamp_min(1e-12)
    return (chord > 0.5).to(chord.dtype), chord, -chord * low


def _same_slopes(layer: nn.Module, slopes: Tensor, shape: Size) -> tuple[Tensor, Tensor]:
    return slopes, slopes.new_zeros(())


_register = partial(register_layer, gain=unit_gain, reproducible=always)

for kind in (ClassSubset, GroupSort):
    _register(kind, through_ends, drift=no_rounding, training=through_ends)

for kind in (nn.Flatten, nn.Unflatten):  # type: ignore[assignment]
    _register(kind, through_ends, drift=no_rounding, training=through_ends, transposed=_same_slopes)

# At inference these do nothing. In training, the two ends of a box would meet different masks.
for kind in (nn.Dropout, nn.Dropout1d, nn.Dropout2d, DropPath):  # type: ignore[assignment]
    _register(kind, through_ends, drift=no_rounding, plain=nn.Identity)

_register(MeanShift, through_ends, drift=_one_rounding, plain=PlainShift)
_register(Standardize, through_ends, plain=PlainShift)  # the ablation trains it as if it were Lipschitz
_register(Normalize, _normalize, drift=_normalize_drift, gain=_largest_scale, training=_normalize)
_register(nn.ReLU, through_ends, drift=no_rounding, training=_relu_in_training, lines=_relu_lines)
register_layer(nn.Tanh, _tanh, gain=unit_gain, training=through_ends)
