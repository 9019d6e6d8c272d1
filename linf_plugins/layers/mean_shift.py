"""Centring without scaling."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn


class _MeanOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        total = value.clone()
        distributed.all_reduce(total)
        return total / distributed.get_world_size()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return _MeanOverProcesses.apply(grads[0])


class MeanShift(nn.Module):
    """Centre each feature of a (B, C) tensor. Scaling would break the Lipschitz bound.

    With `synchronized` set, the batch is that of all processes, which must hold equally many rows.
    """

    running_mean: Tensor  # timm's distribute_bn finds buffers by this name

    def __init__(self, features: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum, self.synchronized = momentum, False
        self.register_buffer("running_mean", torch.zeros(features))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x - self.running_mean
        mean = x.mean(0)  # not detached: centre the gradient too
        if self.synchronized:
            mean = _MeanOverProcesses.apply(mean)
        self.running_mean.lerp_(mean.detach().to(self.running_mean.dtype), self.momentum)
        return x - mean


@torch.no_grad()
def recompute_means(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set running means to the exact network's average over `batches`, and leave the model in evaluation mode.

    Means gathered during training belong to the relaxation, whose distances are larger.
    """
    shifts = {layer: layer.momentum for layer in model.modules() if isinstance(layer, MeanShift)}
    model.eval()
    if not shifts:
        return
    for count, images in enumerate(batches, 1):
        for layer in shifts:
            layer.train().momentum = 1 / count
        model(images)
    for layer, momentum in shifts.items():
        layer.eval().momentum = momentum
