"""A model as the list of layers that it runs."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from ..errors import UsageError
from ..models import ChainNet, DistanceConvNet, DistanceNet, GroupSortNet, HybridNet, Normalized, ReluNet

_CONTAINERS: dict[type, Callable[[Any], Iterable[nn.Module]]] = {
    DistanceConvNet: ChainNet.chain,
    DistanceNet: ChainNet.chain,
    GroupSortNet: ChainNet.chain,
    ReluNet: ChainNet.chain,
    HybridNet: ChainNet.chain,
    Normalized: lambda model: (model.normalize, model.module),
    nn.Sequential: iter,
    nn.Identity: lambda _: (),
}


def is_certifiable(model: nn.Module) -> bool:
    """Whether the model is, or wraps, one of this package's certifiable families."""
    return any(isinstance(module, ChainNet) for module in model.modules())


def layers_of(model: nn.Module) -> list[nn.Module]:
    """Open containers by exact type. A subclass may run anything, so it stays whole and then meets no rule."""
    name = type(model).__name__
    if model._forward_hooks or model._forward_pre_hooks or "forward" in vars(model):
        raise UsageError(
            f"cannot certify a {name} with forward hooks or a replaced forward: they may change its output"
        )
    if odd := [
        p.dtype
        for p in (*model.parameters(False), *model.buffers(False))
        if p.is_floating_point() and p.dtype != torch.float32
    ]:
        raise UsageError(f"proofs are for float32 networks, but a {name} holds {odd[0]}; call model.float()")
    if type(model) not in _CONTAINERS:
        return [model]
    return [layer for part in _CONTAINERS[type(model)](model) for layer in layers_of(part)]
