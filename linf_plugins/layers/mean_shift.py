"""Centring without scaling."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..errors import UsageError
from ..values import parsed, share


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

    Args:
        features: The number of channels.
        momentum: How fast the running mean, which inference uses, follows the batches' means.

    Example:
        >>> MeanShift(1)(torch.tensor([[1.0], [3.0]])).flatten()
        tensor([-1.,  1.])
    """

    running_mean: Tensor  # timm's distribute_bn finds buffers by this name

    def __init__(self, features: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum, self.synchronized = parsed("momentum", momentum, share), False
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

    Args:
        features: The number of channels.
        momentum: As for `MeanShift`.

    Example:
        >>> Standardize(3)(torch.randn(5, 3)).shape
        torch.Size([5, 3])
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

    Args:
        model: A network with `MeanShift` layers.
        batches: Batches of inputs, on the model's device.

    Example:
        >>> net = Sequential(Distance(4, 8), MeanShift(8), DistanceHead(8, 2))
        >>> recompute_means(net, torch.rand(64, 4).split(16))
    """
    momenta = {layer: layer.momentum for layer in model.modules() if isinstance(layer, MeanShift)}
    model.eval()
    if not momenta:
        return
    seen = 0
    try:
        for images in batches:
            seen += len(images)
            for layer in momenta:
                layer.train().momentum = len(images) / seen  # a running average, in which a short batch counts less
            model(images)
    finally:
        for layer, momentum in momenta.items():
            layer.eval().momentum = momentum
    if not seen:
        raise UsageError("there are no batches to recompute the means from; a generator yields its batches only once")
