"""A family's model that is built with no `mean` or `std` takes them from the first data that it is trained on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MIN_SHARED_STD = 0.01
_MIN_STD_IN_RADII = 3
"""A feature that varies less than the radius tells nothing that can be proved, and must not be amplified."""


def weight_sample(model: Any) -> list[list[float]]:
    """A few values of each parameter: enough to tell that the model has been loaded or trained since."""
    return [parameter.detach().flatten()[:8].tolist() for parameter in model.parameters() if not parameter.is_meta]


def _state(model: Any) -> list[list[float]]:
    return weight_sample(model) + [values.flatten()[:8].tolist() for values in model.normalize.buffers()]


def defer_normalization(model: Any, names: list[str]) -> None:
    if names and not model.normalize.mean.is_meta:
        model.left_to_data = names, _state(model)


@torch.no_grad()
def fit_normalization(model: Any, inputs: Tensor, eps: float, domain: Sequence[float] | None) -> None:
    """It changes nothing unless the model's weights are still those that it was built with.

    Values in [0, 1] share one std, so that the ℓ∞ ball keeps its shape. Other rows may be in any units, so each of
    their features has its own.
    """
    names, state = vars(model).pop("left_to_data", ([], None))
    if not names or state != _state(model):
        return
    variance, mean = torch.var_mean(inputs.float().transpose(0, 1).flatten(1), 1, correction=0)
    if inputs.ndim == 2 and list(domain or ()) != [0, 1]:
        std = variance.sqrt().clamp_min(_MIN_STD_IN_RADII * eps)
        std = std.where(std > 0, 1.0)
    else:
        std = variance.mean().sqrt().clamp_min(_MIN_SHARED_STD)
    if "mean" in names:
        model.normalize.mean.copy_(mean.view_as(model.normalize.mean))
    if "std" in names:
        model.normalize.scale.copy_(1 / std)
