"""The wrapper that normalises a model's input, and functions that remove wrappers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel

from ..layers import Normalize
from ..utils.modules import device_of
from ..utils.values import ListOf, parse_value, string
from .containers import register_container


class Normalized(nn.Module):
    """Normalise the input, and then run `module`. timm's `unwrap_model` returns the bare model."""

    normalizes_input = True

    def __init__(
        self, module: nn.Module, mean: Sequence[float], std: Sequence[float], is_tabular: bool = False
    ) -> None:
        super().__init__()
        channels = max(len(parse_value("mean", mean, ListOf(string))), len(parse_value("std", std, ListOf(string))))
        self.normalize = Normalize(mean, std, channels, is_tabular).to(device_of(module))
        self.module = module
        self.training = self.normalize.training = module.training

    def forward(self, x: Tensor) -> Tensor:
        return self.module(self.normalize(x))


register_container(Normalized, lambda model: (model.normalize, model.module))


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return the model inside `DistributedDataParallel` and `torch.compile`."""
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return unwrap_model(model.module)
    return unwrap_model(model._orig_mod) if isinstance(model, OptimizedModule) else model


def bare_model(model: nn.Module) -> Any:
    """Return the model inside all wrappers, including `with_normalization`.

    timm's `unwrap_model` is not used, because it would also open a user's own attribute named `module`.
    """
    model = unwrap_model(model)
    return bare_model(model.module) if isinstance(model, Normalized) else model


def normalizes_input(model: nn.Module) -> bool:
    """Return True if the model is known to accept unnormalised input."""
    return getattr(unwrap_model(model), "normalizes_input", False)
