"""Lower bounds on the lead of one logit over each of the others."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import ClassSubset, Ensemble
from ..layers.branches import mean_in_order
from ..models.containers import layers_of
from .bounds import TINY, UNIT, Interval, sum_error
from .branch_rules import copy_of, rounding_of_mean
from .propagation import propagate_layers
from .rules import rules_for

_BLOCK = 1 << 23
"""Weight differences held at once."""


def folded_margins(weight: Tensor, bias: Tensor, centre: Tensor, radius: Tensor, leader: Tensor) -> Tensor:
    """The least margins of a linear layer over a box, in real arithmetic.

    Subtracting the rows before bounding lets what two logits share cancel.
    """
    logits = centre @ weight.T + bias
    rows = max(1, _BLOCK // weight.numel())
    spread = [
        ((weight[classes, None] - weight).abs() @ part[..., None]).squeeze(-1)
        for classes, part in zip(leader.split(rows), radius.split(rows), strict=True)
    ]
    return logits.gather(1, leader[:, None]) - logits - torch.cat(spread)


def _rounding_of_logits(weight: Tensor, bias: Tensor, box: Interval, leader: Tensor) -> Tensor:
    """How much of each margin rounding could take."""
    size = box.magnitude().double() @ weight.abs().T + bias.abs()
    error = (UNIT + 2 * sum_error(weight.shape[1])) * size + TINY
    error = error.where(size < torch.finfo(torch.float32).max, torch.inf)  # logits that overflow can tie
    return error + error.gather(1, leader[:, None])


def _ends_linearly(model: nn.Module) -> bool:
    return any(rules_for(layer).affine for layer in layers_of(model)[-1:])


def margin_bounds(layers: Sequence[nn.Module], box: Interval, leader: Tensor) -> Tensor:
    """(batch, classes).

    Where an entry is positive, the leader's computed logit is above that class's, all over the box.
    """
    *body, last = layers or [nn.Flatten()]
    if type(last) is ClassSubset:  # so that a linear layer before it is folded
        margins = margin_bounds(body, box, last.classes[leader])
        return last(margins)
    if isinstance(last, Ensemble) and not last.median and any(map(_ends_linearly, last.members)):
        box = propagate_layers(body, box)
        margins = mean_in_order([margin_bounds(layers_of(member), copy_of(box), leader) for member in last.members])
        error = rounding_of_mean(last, box)
        return margins - error - error.gather(1, leader[:, None])
    if affine := rules_for(last).affine:
        box, (weight, bias) = propagate_layers(body, box), affine(last, torch.float64)
        margins = folded_margins(weight, bias, *box.centre_and_radius(), leader)
        return margins - _rounding_of_logits(weight, bias, box, leader)
    lower, upper = propagate_layers(layers, box)
    return lower.gather(1, leader[:, None]).double() - upper.double()


def worst_margin(margins: Tensor, leader: Tensor) -> Tensor:
    return margins.scatter(1, leader[:, None], torch.inf).amin(1)
