"""Set the normalisation of an untrained `ChainNet` from the first data that it is trained on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .chain_net import ChainNet

MIN_SHARED_STD = 0.01
MIN_STD_IN_RADII = 3
"""A feature that varies by less than the radius carries no certifiable information, and must not be amplified."""


@torch.no_grad()
def fit_normalization(model: ChainNet, inputs: Tensor, eps: float, domain: Sequence[float] | None) -> None:
    """Set the model's deferred mean and std from `inputs`. A model that was loaded or trained is left unchanged.

    Images, and tabular input in [0, 1], share one std, so that the ℓ∞ ball keeps its shape. Other tabular input may
    be in any units, so each of its features gets its own std.
    """
    deferred = model.deferred_statistics
    if not deferred:
        return
    variance, mean = torch.var_mean(inputs.float().transpose(0, 1).flatten(1), 1, correction=0)
    if inputs.ndim == 2 and list(domain or ()) != [0, 1]:
        std = variance.sqrt().clamp_min(MIN_STD_IN_RADII * eps)
        std = std.where(std > 0, 1.0)
    else:
        std = variance.mean().sqrt().clamp_min(MIN_SHARED_STD)
    if "mean" in deferred:
        model.normalize.mean.copy_(mean.view_as(model.normalize.mean))
    if "std" in deferred:
        model.normalize.scale.copy_(1 / std)
    deferred.clear()
