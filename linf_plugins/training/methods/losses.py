"""Losses that ask for a margin. Each gives a value for each example.

They take the lead of the true class over every class, which is 0 over itself.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from ...certification.margins import worst_margin


def margins_of(logits: Tensor, target: Tensor) -> Tensor:
    return logits.gather(1, target[:, None]) - logits


def cross_entropy(margins: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(-margins, target, reduction="none")


def hinge(least_margins: Tensor, mix: float) -> Tensor:
    missing = (-least_margins).relu()
    return mix * missing.amax(1) + (1 - mix) * missing.mean(1)


def scaled(margins: Tensor, target: Tensor, wanted: float, scale: Tensor, weight: float) -> Tensor:
    """The clipped hinge gives up on wrong images, and leaves them to the cross-entropy."""
    clipped = (1 - worst_margin(margins, target) / max(wanted, torch.finfo(margins.dtype).eps)).clamp(0, 1)
    return clipped + weight * cross_entropy(scale * margins, target)


def interval(margins: Tensor, least_margins: Tensor, target: Tensor, kappa: float) -> Tensor:
    return kappa * cross_entropy(least_margins, target) + (1 - kappa) * cross_entropy(margins, target)


def class_weights(counts: Tensor) -> Tensor:
    """1, but for a class that is less than half as common as another: that one then weighs half as much in all."""
    counts = counts + 10  # so that the first few batches of balanced data make no class look rare
    return (counts.max() / (2 * counts)).clamp_min(1)
