"""Rules for layers without weights: normalisation, activations, reshaping, dropout and pooling."""

import math
from functools import partial

from timm.layers import DropPath
from torch import Size, Tensor, nn

from ..layers import ClassSubset, GroupSort, MeanShift, Normalize, Pool, Standardize
from ..layers.mean_shift import VARIANCE_EPS
from ..layers.plain import PlainShift
from ..utils.errors import UsageError
from .bounds import TINY, UNIT, Drift, Interval, largest_in_row, round_down, round_up
from .rules import always, register_layer, through_ends, unit_gain

_TANH_ERROR = 2.0**-20
"""Twice an error of 8 units in the last place. Maths libraries keep within 2, but need not be monotone."""


def _no_rounding(layer: nn.Module, drift: Drift) -> Drift:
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


def _standardize_gain(layer: Standardize) -> float:
    """Return the largest scale. In training mode the scale is unbounded, so 1 is assumed."""
    return 1.0 if layer.training else float((layer.running_var + VARIANCE_EPS).rsqrt().max())


def _tanh(layer: nn.Tanh, box: Interval) -> Interval:
    return Interval(box.lower.tanh() - _TANH_ERROR, box.upper.tanh() + _TANH_ERROR)


def _relu_in_training(layer: nn.ReLU, box: Interval) -> Interval:
    return Interval(box.lower.relu(), box.upper.relu())  # not the layer, which may work in place


def _relu_lines(layer: nn.ReLU, box: Interval) -> tuple[Tensor, Tensor, Tensor]:
    """Bound ReLU from above by its chord, and from below by 0 or the identity, whichever is nearer to the chord."""
    low = box.lower.clamp_max(0)
    high = box.upper.clamp_min(0)
    chord = high / (high - low).clamp_min(1e-12)
    return (chord > 0.5).to(chord.dtype), chord, -chord * low


def _same_slopes(layer: nn.Module, slopes: Tensor, shape: Size) -> tuple[Tensor, Tensor]:
    return slopes, slopes.new_zeros(())


_register = partial(register_layer, gain=unit_gain, reproducible=always)

for kind in (ClassSubset, GroupSort):
    _register(kind, through_ends, drift=_no_rounding, training=through_ends)

for kind in (nn.Flatten, nn.Unflatten):  # type: ignore[assignment]
    _register(kind, through_ends, drift=_no_rounding, training=through_ends, transposed=_same_slopes)

# At inference these do nothing. In training, the two ends of a box would get different masks.
for kind in (nn.Dropout, nn.Dropout1d, nn.Dropout2d, DropPath):  # type: ignore[assignment]
    _register(kind, through_ends, drift=_no_rounding, plain=nn.Identity)

_register(MeanShift, through_ends, drift=_one_rounding, plain=PlainShift)
_register(Standardize, through_ends, gain=_standardize_gain, plain=PlainShift)
_register(Normalize, _normalize, drift=_normalize_drift, gain=_largest_scale, training=_normalize)
_register(nn.ReLU, through_ends, drift=_no_rounding, training=_relu_in_training, lines=_relu_lines)
register_layer(nn.Tanh, _tanh, gain=unit_gain, training=through_ends)


_MAX_TERMS = 2**20


def _roundings(layer: nn.Module, x: Tensor) -> int:
    """Bound the error of average pooling in any order, in multiples of `UNIT` times the mean of |x|.

    A term is rounded once for each other term, and twice in the division. Twice that count covers the higher-order
    terms and the float64 arithmetic of the bound itself.
    """
    if getattr(layer, "divisor_override", None):
        raise UsageError("cannot certify average pooling with a divisor_override, which is no longer an average")
    terms = math.prod(x.shape[1:][-2:])  # an adaptive window may be the whole map
    kernel = getattr(layer, "kernel_size", None)
    if kernel:
        terms = kernel**2 if isinstance(kernel, int) else max(kernel) ** 2
    if terms > _MAX_TERMS:
        raise UsageError(f"cannot certify average pooling over more than {_MAX_TERMS:,} values")
    return 2 * (terms + 2)


def _average_interval(layer: nn.Module, box: Interval) -> Interval:
    error = _roundings(layer, box.lower) * (UNIT * layer(box.magnitude().double()) + TINY)
    return Interval(round_down(layer(box.lower.double()) - error), round_up(layer(box.upper.double()) + error))


def _average_drift(layer: nn.Module, drift: Drift) -> Drift:
    """Return the drift of average pooling. Its terms may cancel, so its error is relative to the inputs' magnitude."""
    roundings = _roundings(layer, drift.value)
    relative_error = roundings * UNIT
    error = 2 * (relative_error * largest_in_row(drift.value) + roundings * TINY)
    moved = drift._replace(slope=drift.slope * (1 + relative_error), offset=drift.offset * (1 + relative_error) + error)
    return moved.exact(layer(drift.value))


def _pool_drift(layer: Pool, drift: Drift) -> Drift:
    return _average_drift(layer, drift) if layer.mode == "mean" else _no_rounding(layer, drift)


# A sum in a fixed order is monotone after rounding, so the ends of a box need no error term.
register_layer(Pool, through_ends, drift=_pool_drift, gain=unit_gain, training=through_ends, reproducible=always)

for kind in (nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d):  # type: ignore[assignment]
    register_layer(kind, through_ends, drift=_no_rounding, gain=unit_gain, training=through_ends, reproducible=always)

for kind in (nn.AvgPool1d, nn.AvgPool2d, nn.AdaptiveAvgPool1d, nn.AdaptiveAvgPool2d):  # type: ignore[assignment]
    register_layer(kind, _average_interval, drift=_average_drift, gain=unit_gain, training=through_ends)
