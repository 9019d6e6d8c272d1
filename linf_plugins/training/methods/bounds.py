"""Differentiable lower bounds on margins, for training. They ignore rounding; proofs use `certification` instead."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ...certification import Interval
from ...certification.margins import folded_margins
from ...certification.rules import first_without_rule, rules_for, training_boxes
from ...utils.errors import UsageError


def first_interval_layer(layers: Sequence[nn.Module]) -> int:
    """Where a box takes over from the Lipschitz bound. It never does if every layer is Lipschitz."""
    if (not_lipschitz := first_without_rule("gain", layers)) is None:
        return len(layers)
    if first_without_rule("training", layers) is None:
        return 0
    first = next(n for n, layer in enumerate(layers) if first_without_rule("gain", [layer]) is not None)
    if (unbounded := first_without_rule("training", layers[first:])) is not None:
        raise UsageError(
            f"cannot train for certificates: from its first {type(not_lipschitz).__name__} on, the model is not "
            f"Lipschitz and needs interval bounds, but a {type(unbounded).__name__} has no rule for them in training"
        )
    return first


def _crown(layers: Sequence[nn.Module], inputs: Sequence[Interval], slopes: Tensor, offset: Tensor) -> Tensor:
    """Carry margins, slopes · output + offset, back as linear functions while the layers allow, and then bound them."""
    box = inputs[-1]
    for layer, before in zip(reversed(layers), reversed(inputs[:-1]), strict=True):
        rules = rules_for(layer)
        if rules.affine and before.lower.ndim == 2:
            weight, bias = rules.affine(layer, before.lower.dtype)
            slopes, offset = slopes @ weight, offset + slopes @ bias
        elif rules.transposed:
            slopes, added = rules.transposed(layer, slopes, before.lower.shape[1:])
            offset = offset + added
        elif rules.lines:  # a margin that falls with an activation takes the line above it
            below, above, intercept = (each.flatten(1) for each in rules.lines(layer, before))
            offset = offset + (slopes.clamp_max(0) @ intercept[..., None]).squeeze(-1)
            slopes = slopes * torch.where(slopes < 0, above[:, None], below[:, None])
        else:
            break
        box = before
    lower, upper = (end.flatten(1)[..., None] for end in box)
    return offset + (slopes @ (upper + lower) / 2 - slopes.abs() @ (upper - lower) / 2).squeeze(-1)


def least_margins(
    layers: Sequence[nn.Module], box: Interval, target: Tensor, crown_share: Tensor | None = None
) -> Tensor:
    """By interval bound propagation, mixed with CROWN-IBP's tighter bound if that is given a share."""
    *body, last = layers
    if not (affine := rules_for(last).affine):
        lower, upper = training_boxes(layers, box)[-1]
        return (lower.gather(1, target[:, None]) - upper).scatter(1, target[:, None], 0.0)
    boxes = training_boxes(body, box)
    lower, upper = boxes[-1]
    weight, bias = affine(last, lower.dtype)
    least = folded_margins(weight, bias, (upper + lower) / 2, (upper - lower) / 2, target)
    if crown_share is None:
        return least
    tighter = _crown(body, boxes, weight[target, None] - weight, bias[target, None] - bias)
    return least + crown_share * (tighter - least)
