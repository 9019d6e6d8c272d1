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
    """Centre each channel of a (B, C, ...) tensor. Scaling would break the Lipschitz bound.

    With `synchronized` set, the batch is that of all processes, which must hold equally many rows.
    """

    running_mean: Tensor  # timm's distribute_bn finds buffers by this name

    def __init__(self, features: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum, self.synchronized = momentum, False
        self.register_buffer("running_mean", torch.zeros(features))

    def _mean(self, x: Tensor, running: Tensor) -> Tensor:
        """The batch's in training, else the running one, shaped to meet `x`."""
        mean = running
        if self.training:
            mean = x.mean([0, *range(2, x.ndim)])  # not detached: centre the gradient too
            if self.synchronized:
                mean = _MeanOverProcesses.apply(mean)
            running.lerp_(mean.detach().to(running.dtype), self.momentum)
        return mean.reshape(-1, *[1] * (x.ndim - 2))

    def forward(self, x: Tensor) -> Tensor:
        return x - self._mean(x, self.running_mean)


class Standardize(MeanShift):
    """BatchNorm without its learned terms, for the ablation. A net that has it is not 1-Lipschitz.

    torch's own fuses the two steps as each back end sees fit, so the rounding would have no exact bound.
    """

    running_var: Tensor

    def __init__(self, features: int, momentum: float = 0.1) -> None:
        super().__init__(features, momentum)
        self.register_buffer("running_var", torch.ones(features))

    def forward(self, x: Tensor) -> Tensor:
        centred = super().forward(x)
        return centred * (self._mean(centred.square(), self.running_var) + 1e-5).rsqrt()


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
