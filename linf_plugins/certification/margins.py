"""Lower bounds on margins: the amounts by which one class's logit exceeds each of the others."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import ClassSubset, Ensemble
from ..layers.branches import mean_in_order
from ..models.containers import layers_of
from .bounds import TINY, UNIT, Interval, sum_error
from .branch_rules import rounding_of_mean
from .propagation import propagate_layers
from .rules import rules_for

_MAX_DIFFERENCES = 1 << 23
"""The largest number of weight differences that are stored at once."""


def folded_margins(weight: Tensor, bias: Tensor, centre: Tensor, radius: Tensor, target: Tensor) -> Tensor:
    """Return the smallest margins of a linear layer over a box, in real arithmetic.

    Subtracting the rows of `weight` before bounding is tighter, because what two logits have in common cancels.
    """
    logits = centre @ weight.T + bias
    rows = max(1, _MAX_DIFFERENCES // weight.numel())
    spread = [
        ((weight[classes, None] - weight).abs() @ part[..., None]).squeeze(-1)
        for classes, part in zip(target.split(rows), radius.split(rows), strict=True)
    ]
    return logits.gather(1, target[:, None]) - logits - torch.cat(spread)


def _rounding_of_logits(weight: Tensor, bias: Tensor, box: Interval, target: Tensor) -> Tensor:
    """Bound the rounding error of each margin of a dense layer."""
    size = box.magnitude().double() @ weight.abs().T + bias.abs()
    error = (UNIT + 2 * sum_error(weight.shape[1])) * size + TINY
    error = error.where(size < torch.finfo(torch.float32).max, torch.inf)  # logits that overflow can tie
    return error + error.gather(1, target[:, None])


def _ends_linearly(model: nn.Module) -> bool:
    return any(rules_for(layer).affine for layer in layers_of(model)[-1:])


def margin_bounds(layers: Sequence[nn.Module], box: Interval, target: Tensor) -> Tensor:
    """Return lower bounds, of shape (batch, classes), on the margin of `target` over each class.

    Where a bound is positive, the computed logit of `target` exceeds that class's everywhere in the box.
    """
    *body, last = layers or [nn.Flatten()]
    if type(last) is ClassSubset:  # so that a linear layer before it is folded
        margins = margin_bounds(body, box, last.classes[target])
        return last(margins)
    if isinstance(last, Ensemble) and not last.median and any(map(_ends_linearly, last.members)):
        box = propagate_layers(body, box)
        margins = mean_in_order([margin_bounds(layers_of(member), box.clone(), target) for member in last.members])
        error = rounding_of_mean(last, box)
        return margins - error - error.gather(1, target[:, None])
    affine = rules_for(last).affine
    if affine:
        box = propagate_layers(body, box)
        weight, bias = affine(last, torch.float64)
        margins = folded_margins(weight, bias, *box.centre_and_radius(), target)
        return margins - _rounding_of_logits(weight, bias, box, target)
    lower, upper = propagate_layers(layers, box)
    return lower.gather(1, target[:, None]).double() - upper.double()


def worst_margin(margins: Tensor, target: Tensor) -> Tensor:
    """Return the smallest margin of `target` over any other class."""
    return margins.scatter(1, target[:, None], torch.inf).amin(1)
