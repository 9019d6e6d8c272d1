"""Checks on a few images, for models that would fool an ordinary evaluation."""

import math

import torch
from torch import Tensor, nn

from ..attacks.relaxed_pgd import lost_margin
from ..layers.domain import Domain
from ..utils.errors import UsageError
from .attacks import pgd
from .unit_cube import attacked

_IMAGES = 32
_CORNERS = 8
_MAX_STUCK = 0.1


@torch.no_grad()
def check_is_deterministic(model: nn.Module, images: Tensor) -> None:
    """The tolerance allows for a GPU's sums, whose order may change."""
    first, second = (model(images[:_IMAGES]).nan_to_num() for _ in range(2))
    if (first - second).abs().max() > 1e-4 * first.abs().max():
        raise UsageError(
            "the model gives other logits each time, also in evaluation mode, so any figure would be one draw's; "
            "turn its randomness off, or fix its draws inside its forward"
        )


def gradients_mislead(model: nn.Module, images: Tensor, eps: float, domain: Domain) -> bool:
    """Whether PGD often fails, and has moved the margin no more than random corners of the ball do.

    A true gradient moves it about √d times as far as a random corner, for d features.
    """
    images = images[:_IMAGES]
    with torch.no_grad():
        labels = model(images).argmax(1)
        lower, upper = domain.ball(images, torch.tensor(eps, dtype=torch.float64))
        clean = lost_margin(model(images), labels)
        corners = (lower.where(torch.rand(images.shape[1:]).to(images) < 0.5, upper) for _ in range(_CORNERS))
        by_chance = torch.stack([lost_margin(model(corner), labels) - clean for corner in corners]).abs().amax(0)
    reached = lost_margin(model(attacked(pgd, model, images, labels, eps, domain)), labels).detach()
    factor = min(max(math.sqrt(images[0].numel()) / 8, 0.5), 2.0)
    is_stuck = (reached < 0) & (reached - clean <= factor * by_chance)
    return bool(is_stuck.float().mean() > _MAX_STUCK)
