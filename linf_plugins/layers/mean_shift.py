"""Layers that centre their input, and the recomputation of their running statistics."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, distributed, nn

from ..utils.errors import UsageError
from ..utils.values import fraction, parse_value
from .tracing import leaf, refuse_torchscript

VARIANCE_EPS = 1e-5
_MAX_INPUTS = 8192
_CHUNK = 256


class _MeanOverProcesses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, value: Tensor) -> Tensor:
        total = value.clone()
        distributed.all_reduce(total)
        return total / distributed.get_world_size()

    @staticmethod
    def backward(ctx: object, *grads: Tensor) -> Tensor:
        return _MeanOverProcesses.apply(grads[0])


class MeanShift(nn.Module):
    """Centre each channel of a (B, C, ...) tensor. Scaling would break the Lipschitz bound.

    If `synchronized` is set, the mean is taken over all processes, whose batches must have the same size.

    Args:
        features: The number of channels.
        momentum: How fast the running mean, which inference uses, follows the batches' means.

    Examples:
        >>> MeanShift(1)(torch.tensor([[1.0], [3.0]])).flatten()
        tensor([-1.,  1.])
    """

    running_mean: Tensor  # timm's distribute_bn finds buffers by this name
    __prepare_scriptable__ = refuse_torchscript

    def __init__(self, features: int, momentum: float = 0.1) -> None:
        super().__init__()
        self.momentum = parse_value("momentum", momentum, fraction)
        self.synchronized = False
        self.register_buffer("running_mean", torch.zeros(features))

    def _mean(self, x: Tensor, running: Tensor) -> Tensor:
        """Return the batch mean in training and the running mean otherwise, shaped to broadcast over `x`."""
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
    """BatchNorm without affine parameters, for comparison with `MeanShift`. It is not 1-Lipschitz.

    torch's BatchNorm fuses the two steps differently on each device, so its rounding error has no exact bound.

    Args:
        features: The number of channels.
        momentum: As for `MeanShift`.

    Examples:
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
        return centred * (self._mean(centred.square(), self.running_var) + VARIANCE_EPS).rsqrt()


def _subsample(batches: Iterable[Tensor]) -> Tensor:
    """Return every k-th input, at most `_MAX_INPUTS` in all. k is a power of 2, whatever the batch size."""
    kept: list[Tensor] = []
    stride = 1
    seen = 0
    for batch in batches:
        kept.append(batch[-seen % stride :: stride].clone())
        seen += len(batch)
        while math.ceil(seen / stride) > _MAX_INPUTS:
            kept = [torch.cat(kept)[::2]]
            stride *= 2
    if not seen:
        raise UsageError("there are no batches to recompute the means from; a generator yields its batches only once")
    return torch.cat(kept)


def _set_statistics(layer: MeanShift, model: nn.Module, inputs: Tensor) -> None:
    """Set the running statistics of one layer to those of its input when the model runs on `inputs`."""
    sums = []

    def accumulate(_: nn.Module, arguments: tuple[Tensor]) -> None:
        values = arguments[0].movedim(1, -1).flatten(end_dim=-2)
        sums.append(torch.stack([torch.full_like(values[0], len(values)), values.sum(0), values.square().sum(0)]))

    with layer.register_forward_pre_hook(accumulate):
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

    The means gathered during training are those of the relaxation, whose distances are larger. The new ones are
    computed layer by layer from at most 8,192 evenly spaced inputs, and do not depend on the batch size.

    Args:
        model: A network with `MeanShift` layers.
        batches: Batches of inputs, on the model's device.

    Examples:
        >>> net = Sequential(Distance(4, 8), MeanShift(8), DistanceHead(8, 2))
        >>> recompute_means(net, torch.rand(64, 4).split(16))
    """
    layers = [layer for layer in model.eval().modules() if isinstance(layer, MeanShift)]
    if layers:
        inputs = _subsample(batches)
        for layer in layers:
            _set_statistics(layer, model, inputs)
