"""Interval bounds on what each layer computes, rounding included.

Rounded subtraction, addition and multiplication are monotone. So a layer made of them is bounded, with no slack,
by running the ends of the interval through the very same operations. Only sums and tanh need an error term.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..layers import (
    ClassSubset,
    Dense,
    Distance,
    DistanceConv,
    DistanceHead,
    GroupSort,
    MeanShift,
    Normalize,
    Standardize,
    UnitDense,
)
from ..ops import linf_distance_bounds, sorted_distance_bounds
from .chain import layers_of
from .rounding import TINY, UNIT, round_down, round_up, sum_error, weighted_mean_roundings

_TANH_ERROR = 2.0**-20
"""Twice an error of 8 units in the last place. Maths libraries keep within 2, but need not be monotone."""


class Interval(NamedTuple):
    lower: Tensor
    upper: Tensor

    @classmethod
    def around(cls, images: Tensor, eps: float | Tensor) -> "Interval":
        """Every float32 image in [0, 1] within `eps`, which is one number or one for each image.

        The box is rounded outward, and `eps` is first widened by one float32 step, so it also holds the images
        that an attack builds, or accepts, with float32 arithmetic.
        """
        radius = round_up(torch.as_tensor(eps, dtype=torch.float64, device=images.device))
        radius = radius.nextafter(2 * radius).double().reshape(-1, *[1] * (images.ndim - 1))
        return cls(round_down(images.double() - radius).clamp_(0, 1), round_up(images.double() + radius).clamp_(0, 1))

    def centre_and_radius(self) -> tuple[Tensor, Tensor]:
        """In float64, for the layers that sum."""
        lower, upper = self.lower.double(), self.upper.double()
        return (upper + lower) / 2, (upper - lower) / 2


def _increasing(layer: nn.Module, box: Interval) -> Interval:
    return Interval(layer(box.lower), layer(box.upper))


def _normalize(layer: Normalize, box: Interval) -> Interval:
    first, second = _increasing(layer, box)  # loaded weights could hold a negative scale
    return Interval(first.minimum(second), first.maximum(second))


def _distance(layer: Distance, box: Interval) -> Interval:
    if layer.keep == 1:
        return Interval(*linf_distance_bounds(box.lower, box.upper, layer.weight))
    # The k-th largest term grows with every term. Both the layer's sum and the bound's are rounded.
    nearest, farthest = sorted_distance_bounds(box.lower, box.upper, layer.weight, layer.coefficients)
    roundings = 2 * weighted_mean_roundings(len(layer.coefficients)) + 1
    return Interval(
        round_down(nearest.double() * (1 - roundings * UNIT) - 2 * roundings * TINY),
        round_up(farthest.double() * (1 + roundings * UNIT) + 2 * roundings * TINY),
    )


def _distance_conv(layer: DistanceConv, box: Interval) -> Interval:
    nearest, farthest = _distance(layer, Interval(layer.patches(box.lower), layer.patches(box.upper)))
    return Interval(nearest.movedim(-1, 1), farthest.movedim(-1, 1))


def _distance_head(layer: DistanceHead, box: Interval) -> Interval:
    nearest, farthest = _distance(layer, box)
    return Interval(-(farthest + layer.bias), -(nearest + layer.bias))


def _dense(layer: Dense, box: Interval) -> Interval:
    weight, bias = layer.affine(torch.float64)
    centre, radius = box.centre_and_radius()
    error = sum_error(layer.in_features)
    middle = centre @ weight.T + bias
    spread = (radius + error * (centre.abs() + radius)) @ weight.abs().T + error * bias.abs()
    return Interval((middle - spread).float(), (middle + spread).float())  # the layer's own last, monotone, rounding


def _tanh(layer: nn.Tanh, box: Interval) -> Interval:
    return Interval(box.lower.tanh() - _TANH_ERROR, box.upper.tanh() + _TANH_ERROR)


RULES: dict[type, Callable[[Any, Interval], Interval]] = {
    ClassSubset: _increasing,
    Dense: _dense,
    Distance: _distance,
    DistanceConv: _distance_conv,
    DistanceHead: _distance_head,
    GroupSort: _increasing,
    MeanShift: _increasing,
    Normalize: _normalize,
    Standardize: _increasing,
    UnitDense: _dense,
    nn.Flatten: _increasing,
    nn.ReLU: _increasing,
    nn.Tanh: _tanh,
}


def provable_layers(model: nn.Module) -> list[nn.Module]:
    """The model's layers, or an error that says why nothing can be proved about it."""
    layers = layers_of(model)
    if unknown := [type(layer).__name__ for layer in layers if type(layer) not in RULES]:
        raise UsageError(f"cannot certify a model that contains a {unknown[0]}: there is no sound bound for that type")
    if model.training or any(layer.training for layer in layers):
        raise UsageError(
            "cannot certify a model in training mode, where the output depends on the batch; call model.eval()"
        )
    return layers


def through(layers: Sequence[nn.Module], box: Interval) -> Interval:
    for layer in layers:
        box = RULES[type(layer)](layer, box)
    return box


@torch.no_grad()
def propagate(model: nn.Module, box: Interval) -> Interval:
    """Bounds on the model's output over a box of inputs."""
    return through(provable_layers(model), box)
