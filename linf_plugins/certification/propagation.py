"""Carrying a box through a list of layers."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..utils.errors import UsageError
from .intervals import Interval
from .provable import provable_layers
from .rounding import SAFE_SIZE
from .rules import rules_for


def _is_safe(box: Interval) -> Tensor:
    return (box.lower.flatten(1).amin(1) > -SAFE_SIZE) & (box.upper.flatten(1).amax(1) < SAFE_SIZE)


def through(layers: Sequence[nn.Module], box: Interval) -> Interval:
    """An input for which any value could overflow, or is NaN, gets NaN for its bounds: they prove nothing."""
    safe = _is_safe(box)
    for layer in layers:
        box = rules_for(layer).interval(layer, box)
        if len(box.lower) != len(safe):
            raise UsageError(f"cannot certify a model whose {type(layer).__name__} changes the size of the batch")
        safe &= _is_safe(box)
    safe = safe.reshape(-1, *[1] * (box.lower.ndim - 1))
    return Interval(box.lower.where(safe, torch.nan), box.upper.where(safe, torch.nan))


@torch.no_grad()
def propagate(model: nn.Module, box: Interval) -> Interval:
    """Bounds on the model's output over a box of inputs."""
    return through(provable_layers(model), box)
