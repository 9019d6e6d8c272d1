"""Differentiable lower bounds on the margins of dense layers, for training. Proofs use `certification` instead."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..certification import Interval
from ..certification.margins import folded_margins
from ..layers import Dense


def _inputs_of(layers: Sequence[nn.Module], box: Interval) -> list[Interval]:
    """Each layer's input. Layers are `Dense`, or increasing functions of each feature."""
    boxes = [box]
    for layer in layers[:-1]:
        lower, upper = boxes[-1]
        if isinstance(layer, Dense):
            weight, bias = layer.affine(lower.dtype)
            centre, radius = F.linear((upper + lower) / 2, weight, bias), F.linear((upper - lower) / 2, weight.abs())
            boxes.append(Interval(centre - radius, centre + radius))
        else:
            boxes.append(Interval(layer(lower), layer(upper)))
    return boxes


def _crown(layers: Sequence[nn.Module], boxes: Sequence[Interval], target: Tensor) -> Tensor:
    """Carry each margin back to the input as a linear function, putting a line above or below each ReLU."""
    weight, bias = layers[-1].affine(boxes[0].lower.dtype)  # type: ignore[operator]
    slopes, offset = weight[target, None] - weight, bias[target, None] - bias
    for layer, (lower, upper) in zip(layers[-2::-1], boxes[-2::-1], strict=True):
        if isinstance(layer, Dense):
            weight, bias = layer.affine(lower.dtype)
            slopes, offset = slopes @ weight, offset + slopes @ bias
        else:
            low, high = lower.clamp_max(0), upper.clamp_min(0)
            chord = high / (high - low).clamp_min(1e-12)
            falling = slopes.clamp_max(0)
            offset = offset - (falling @ (chord * low)[..., None]).squeeze(-1)
            slopes = slopes * torch.where(slopes < 0, chord[:, None], (chord > 0.5)[:, None])
    lower, upper = (end[..., None] for end in boxes[0])
    return offset + (slopes @ (upper + lower) / 2 - slopes.abs() @ (upper - lower) / 2).squeeze(-1)


def least_margins(
    layers: Sequence[nn.Module], box: Interval, target: Tensor, crown_share: Tensor | None = None
) -> Tensor:
    """By interval bound propagation, mixed with CROWN-IBP's tighter bound if that is given a share."""
    boxes = _inputs_of(layers, box)
    lower, upper = boxes[-1]
    least = folded_margins(*layers[-1].affine(lower.dtype), (upper + lower) / 2, (upper - lower) / 2, target)  # type: ignore[operator, call-arg]
    return least if crown_share is None else least + crown_share * (_crown(layers, boxes, target) - least)
