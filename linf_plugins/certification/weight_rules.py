"""Rules for dense and distance layers.

Dense layers sum in float64 and round once. In distance layers, subtraction is monotone after rounding, and `abs` and
`max` are exact.
"""

from functools import partial

from torch import Size, Tensor, float64
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from ..layers import (
    Dense,
    DenseConv,
    Distance,
    DistanceConv,
    DistanceHead,
    SortedDistance,
    SortedDistanceHead,
    SparseDistance,
    SparseDistanceHead,
    UnitDense,
)
from ..layers.plain import PlainDense, PlainDistance, PlainSparseDistance
from ..ops import linf_distance_bounds, sorted_distance_bounds
from ..ops.sparse import sparse_distance_bounds
from .bounds import (
    TINY,
    UNIT,
    Drift,
    Interval,
    largest_in_row,
    round_down,
    round_up,
    sum_error,
    weighted_mean_roundings,
)
from .rules import IntervalRule, always, register_layer, unit_gain


def _dense_interval(layer: Dense, box: Interval) -> Interval:
    weight, bias = layer.affine(float64)
    centre, radius = box.centre_and_radius()
    error = sum_error(weight.shape[1])
    middle = centre @ weight.T + bias
    spread = (radius + error * (centre.abs() + radius)) @ weight.abs().T + error * bias.abs()
    return Interval((middle - spread).float(), (middle + spread).float())  # the layer's final rounding is monotone


def _dense_training(layer: Dense, box: Interval) -> Interval:
    weight, bias = layer.affine(box.lower.dtype)
    centre = F.linear((box.upper + box.lower) / 2, weight, bias)
    radius = F.linear((box.upper - box.lower) / 2, weight.abs())
    return Interval(centre - radius, centre + radius)


def _conv_interval(rule: IntervalRule, layer: DenseConv | DistanceConv, box: Interval) -> Interval:
    """Bound a convolution by applying the rule of its fully connected layer to each patch."""
    lower, upper = rule(layer, Interval(layer.patches(box.lower), layer.patches(box.upper)))
    return Interval(lower.movedim(-1, 1), upper.movedim(-1, 1))


def _conv_training(layer: DenseConv, box: Interval) -> Interval:
    filters, bias = layer.filters(box.lower.dtype)
    centre = F.conv2d((box.upper + box.lower) / 2, filters, bias, layer.stride, layer.padding)
    radius = F.conv2d((box.upper - box.lower) / 2, filters.abs(), None, layer.stride, layer.padding)
    return Interval(centre - radius, centre + radius)


def _conv_transposed(layer: DenseConv, slopes: Tensor, shape: Size) -> tuple[Tensor, Tensor]:
    """Turn linear functions of the output into functions of the input, which is the convolution's backward pass."""
    filters, bias = layer.filters(slopes.dtype)
    batch, functions, _ = slopes.shape
    rows = (shape[1] + 2 * layer.padding - layer.kernel_size[0]) // layer.stride + 1
    maps = slopes.reshape(batch * functions, layer.out_features, rows, -1)
    over_input = conv2d_input((batch * functions, *shape), filters, maps, layer.stride, layer.padding)
    return over_input.reshape(batch, functions, -1), (maps.sum((2, 3)) @ bias).reshape(batch, functions)


def _unit_drift(layer: UnitDense, drift: Drift) -> Drift:
    # The error of a float64 sum is relative to the inputs' magnitude. The same bound covers row norms that exceed 1.
    error = sum_error(layer.weight.shape[1])
    size = largest_in_row(drift.value) + layer.bias.abs().max()
    return drift._replace(offset=drift.offset + error * size).rounded(layer(drift.value), 1 + 2 * error)


def _flops(layer: Dense, output: Tensor) -> int:
    return layer.in_features * output.numel()


_register_dense = partial(register_layer, flops=_flops, plain=PlainDense)
_register_dense(Dense, _dense_interval, training=_dense_training, affine=Dense.affine)
_register_dense(
    DenseConv, partial(_conv_interval, _dense_interval), training=_conv_training, transposed=_conv_transposed
)
_register_dense(
    UnitDense, _dense_interval, drift=_unit_drift, gain=unit_gain, training=_dense_training, affine=UnitDense.affine
)


def _distance_interval(layer: Distance, box: Interval) -> Interval:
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
    """Count the roundings in a distance. The maximum of rounded differences is the maximum difference, rounded once.

    SortNet adds the roundings of its weighted mean. They count double, which also covers subnormal products.
    """
    return 1 if layer.keep == 1 else 2 * (1 + weighted_mean_roundings(len(layer.coefficients)))


def _distance_drift(layer: Distance, drift: Drift) -> Drift:
    return drift.rounded(layer(drift.value), times=_roundings(layer))


def _head_interval(layer: DistanceHead, box: Interval) -> Interval:
    nearest, farthest = _distance_interval(layer, box)
    return Interval(-(farthest + layer.bias), -(nearest + layer.bias))


def _head_drift(layer: DistanceHead, drift: Drift) -> Drift:
    drift = drift.rounded(layer.distances(drift.value), times=_roundings(layer))
    return drift.rounded(-(drift.value + layer.bias))


_register_distance = partial(
    register_layer,
    gain=unit_gain,
    flops=_flops,
    plain=PlainDistance,
    reproducible=lambda layer: layer.keep == 1,
)
_register_distance(Distance, _distance_interval, drift=_distance_drift)
_register_distance(SortedDistance, _distance_interval, drift=_distance_drift)
_register_distance(DistanceConv, partial(_conv_interval, _distance_interval), drift=_distance_drift)
_register_distance(DistanceHead, _head_interval, drift=_head_drift)
_register_distance(SortedDistanceHead, _head_interval, drift=_head_drift)


def _sparse_interval(layer: SparseDistance, box: Interval) -> Interval:
    return Interval(*sparse_distance_bounds(layer.check_input(box.lower), box.upper, layer.terms, layer.bias))


def _sparse_head_interval(layer: SparseDistanceHead, box: Interval) -> Interval:
    lower, upper = _sparse_interval(layer, box)
    return Interval(-upper, -lower)


def _sparse_drift(layer: SparseDistance, drift: Drift) -> Drift:
    """Account for two roundings: that of the largest term, and that of adding the bias.

    The largest term is at most |output| + |bias|, so the first adds UNIT · |bias|, at both the original and the
    perturbed input. Twice that covers the higher-order terms.
    """
    error = 4 * UNIT * layer.bias.abs().max().double()
    return drift._replace(offset=drift.offset + error).rounded(layer(drift.value), times=2)


_register_sparse = partial(
    register_layer,
    drift=_sparse_drift,
    gain=unit_gain,
    flops=lambda layer, output: len(layer.indices) * len(output),
    plain=PlainSparseDistance,
    reproducible=always,
)
_register_sparse(SparseDistance, _sparse_interval)
_register_sparse(SparseDistanceHead, _sparse_head_interval)
