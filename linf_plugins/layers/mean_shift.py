"""Centring without scaling."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..utils.errors import UsageError
from ..utils.values import fraction, parse_value
from .tracing import leaf, refuse_torchscript

_MAX_INPUTS = 8192
_CHUNK = 256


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
    __prepare_scriptable__ = refuse_torchscript

    def __init__(self, features: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum, self.synchronized = parse_value("momentum", momentum, fraction), False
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

    @leaf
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

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        centred = super().forward(x)
        return centred * (self._mean(centred.square(), self.running_var) + 1e-5).rsqrt()


def _evenly_thinned(batches: Iterable[Tensor]) -> Tensor:
    """Every k-th input, with k the least power of 2 that leaves few enough. It does not depend on the batches' size."""
    kept: list[Tensor] = []
    stride, seen = 1, 0
    for batch in batches:
        kept.append(batch[-seen % stride :: stride].clone())
        seen += len(batch)
        while math.ceil(seen / stride) > _MAX_INPUTS:
            kept, stride = [torch.cat(kept)[::2]], 2 * stride
    if not seen:
        raise UsageError("there are no batches to recompute the means from; a generator yields its batches only once")
    return torch.cat(kept)


def _set_statistics(layer: MeanShift, model: nn.Module, inputs: Tensor) -> None:
    sums = []

    def add_up(_: nn.Module, arguments: tuple[Tensor]) -> None:
        values = arguments[0].movedim(1, -1).flatten(end_dim=-2)
        sums.append(torch.stack([torch.full_like(values[0], len(values)), values.sum(0), values.square().sum(0)]))

    with layer.register_forward_pre_hook(add_up):
        for chunk in inputs.split(_CHUNK):
            model(chunk)
    if not sums:  # the model holds the layer, but does not run it
        return
    totals = torch.stack(sums).sum(0)
    if layer.synchronized:
        distributed.all_reduce(totals)
    count, total, squares = totals
    layer.running_mean.copy_(total / count)
    if isinstance(layer, Standardize):
        layer.running_var.copy_((squares / count - layer.running_mean**2).clamp_min(0))


@torch.no_grad()
def recompute_means(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set running means to the exact network's average over `batches`, and leave the model in evaluation mode.

    Means gathered during training belong to the relaxation, whose distances are larger. The new ones come from at most
    8,192 evenly spaced inputs, one layer after another, and are the same at any batch size.

    Args:
        model: A network with `MeanShift` layers.
        batches: Batches of inputs, on the model's device.

    Example:
        >>> net = Sequential(Distance(4, 8), MeanShift(8), DistanceHead(8, 2))
        >>> recompute_means(net, torch.rand(64, 4).split(16))
    """
    if layers := [layer for layer in model.eval().modules() if isinstance(layer, MeanShift)]:
        inputs = _evenly_thinned(batches)
        for layer in layers:
            _set_statistics(layer, model, inputs)
