"""Rules for linear layers, which sum in float64 and round once."""

from functools import partial

from torch import Size, Tensor, float64
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from ..layers import Dense, DenseConv, DistanceConv, UnitDense
from ..layers.plain import PlainDense
from .drift import Drift
from .intervals import Interval
from .rounding import largest_in_row, sum_error
from .rules import IntervalRule, register_layer, unit_gain


def _interval(layer: Dense, box: Interval) -> Interval:
    weight, bias = layer.affine(float64)
    centre, radius = box.centre_and_radius()
    error = sum_error(weight.shape[1])
    middle = centre @ weight.T + bias
    spread = (radius + error * (centre.abs() + radius)) @ weight.abs().T + error * bias.abs()
    return Interval((middle - spread).float(), (middle + spread).float())  # the layer's own last, monotone, rounding


def _training(layer: Dense, box: Interval) -> Interval:
    weight, bias = layer.affine(box.lower.dtype)
    centre = F.linear((box.upper + box.lower) / 2, weight, bias)
    radius = F.linear((box.upper - box.lower) / 2, weight.abs())
    return Interval(centre - radius, centre + radius)


def over_patches(rule: IntervalRule, layer: DenseConv | DistanceConv, box: Interval) -> Interval:
    """A convolution's bounds, from the rule of the fully connected layer that it applies to each patch."""
    lower, upper = rule(layer, Interval(layer.patches(box.lower), layer.patches(box.upper)))
    return Interval(lower.movedim(-1, 1), upper.movedim(-1, 1))


def _conv_training(layer: DenseConv, box: Interval) -> Interval:
    filters, bias = layer.filters(box.lower.dtype)
    centre = F.conv2d((box.upper + box.lower) / 2, filters, bias, layer.stride, layer.padding)
    radius = F.conv2d((box.upper - box.lower) / 2, filters.abs(), None, layer.stride, layer.padding)
    return Interval(centre - radius, centre + radius)


def _conv_transposed(layer: DenseConv, slopes: Tensor, shape: Size) -> tuple[Tensor, Tensor]:
    """The slopes over the input are the gradient that those over the output would send back."""
    filters, bias = layer.filters(slopes.dtype)
    batch, functions, _ = slopes.shape
    rows = (shape[1] + 2 * layer.padding - layer.kernel_size[0]) // layer.stride + 1
    maps = slopes.reshape(batch * functions, layer.out_features, rows, -1)
    over_input = conv2d_input((batch * functions, *shape), filters, maps, layer.stride, layer.padding)
    return over_input.reshape(batch, functions, -1), (maps.sum((2, 3)) @ bias).reshape(batch, functions)


def _unit_drift(layer: UnitDense, drift: Drift) -> Drift:
    # The float64 sums err by a share of the inputs' size, and the rows' norms exceed 1 by at most as much.
    error = sum_error(layer.weight.shape[1])
    size = largest_in_row(drift.value) + layer.bias.abs().max()
    return drift._replace(offset=drift.offset + error * size).rounded(layer(drift.value), 1 + 2 * error)


def one_for_each_pair(layer: Dense, output: Tensor) -> int:
    return layer.in_features * output.numel()


_register = partial(register_layer, flops=one_for_each_pair, plain=PlainDense)
_register(Dense, _interval, training=_training, affine=Dense.affine)
_register(DenseConv, partial(over_patches, _interval), training=_conv_training, transposed=_conv_transposed)
_register(UnitDense, _interval, drift=_unit_drift, gain=unit_gain, training=_training, affine=UnitDense.affine)
