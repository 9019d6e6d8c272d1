"""Lower bounds on the lead of one logit over each of the others."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..layers import ClassSubset, Dense
from .intervals import Interval, through
from .rounding import TINY, UNIT, sum_error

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


def _rounding_of_logits(last: Dense, box: Interval, leader: Tensor) -> Tensor:
    """How much of each margin rounding could take."""
    weight, bias = last.affine(torch.float64)
    size = box.lower.abs().maximum(box.upper.abs()).double() @ weight.abs().T + bias.abs()
    error = (UNIT + 2 * sum_error(last.in_features)) * size + TINY
    error = error.where(size < torch.finfo(torch.float32).max, torch.inf)  # logits that overflow can tie
    return error + error.gather(1, leader[:, None])


def margin_bounds(layers: Sequence[nn.Module], box: Interval, leader: Tensor) -> Tensor:
    """(batch, classes).

    Where an entry is positive, the leader's computed logit is above that class's, all over the box.
    """
    *body, last = layers
    if isinstance(last, ClassSubset):
        return last(margin_bounds(body, box, last.classes[leader]))
    if isinstance(last, Dense):
        box = through(body, box)
        margins = folded_margins(*last.affine(torch.float64), *box.centre_and_radius(), leader)
        return margins - _rounding_of_logits(last, box, leader)
    lower, upper = through(layers, box)
    return lower.gather(1, leader[:, None]).double() - upper.double()


def worst_margin(margins: Tensor, leader: Tensor) -> Tensor:
    return margins.scatter(1, leader[:, None], torch.inf).amin(1)
