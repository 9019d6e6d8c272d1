"""Losses that ask for a margin. Each takes the lead of the true class over every class, which is 0 over itself."""

import torch
from torch import Tensor
from torch.nn import functional as F

from ..certification.margins import worst_margin


def margins_of(logits: Tensor, target: Tensor) -> Tensor:
    return logits.gather(1, target[:, None]) - logits


def shortfall(margins: Tensor, target: Tensor, wanted: float) -> Tensor:
    """By how much each other class would lead if the true one lost `wanted`: the worst case's logits."""
    return (wanted - margins).scatter(1, target[:, None], 0.0)


def hinge(margins: Tensor, target: Tensor, wanted: float, mix: float) -> Tensor:
    missing = shortfall(margins, target, wanted).relu()
    return (mix * missing.amax(1) + (1 - mix) * missing.mean(1)).mean()


def scaled(margins: Tensor, target: Tensor, wanted: float, scale: Tensor, weight: float) -> Tensor:
    """The clipped hinge gives up on wrong images, and leaves them to the cross-entropy."""
    clipped = (1 - worst_margin(margins, target) / max(wanted, torch.finfo(margins.dtype).eps)).clamp(0, 1)
    return clipped.mean() + weight * F.cross_entropy(-scale * margins, target)


def interval(margins: Tensor, least_margins: Tensor, target: Tensor, kappa: float) -> Tensor:
    return kappa * F.cross_entropy(-least_margins, target) + (1 - kappa) * F.cross_entropy(-margins, target)
