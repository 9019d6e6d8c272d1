"""Any timm model, made to take pixels in [0, 1]."""

from collections.abc import Sequence
from typing import Any

from timm.data import resolve_input_data_config
from torch import Tensor, nn
from torch._dynamo import OptimizedModule
from torch.nn.parallel import DistributedDataParallel

from ..errors import UsageError
from ..layers import Normalize
from ..layers.borrowing import device_of
from ..values import Several, parsed, text
from .containers import register_container


class Normalized(nn.Module):
    """A model behind its own mean and std. timm's `unwrap_model` gives the bare model back."""

    normalizes_input = True

    def __init__(self, module: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        channels = max(len(parsed("mean", mean, Several(text))), len(parsed("std", std, Several(text))))
        self.normalize = Normalize(mean, std, channels).to(device_of(module))
        self.module = module
        self.training = self.normalize.training = module.training

    def forward(self, x: Tensor) -> Tensor:
        return self.module(self.normalize(x))


register_container(Normalized, lambda model: (model.normalize, model.module))


def without_wrappers(model: nn.Module) -> nn.Module:
    """The model inside `DistributedDataParallel` and `torch.compile`."""
    if isinstance(model, DistributedDataParallel | nn.DataParallel):
        return without_wrappers(model.module)
    return without_wrappers(model._orig_mod) if isinstance(model, OptimizedModule) else model


def bare_model(model: nn.Module) -> Any:
    """The model inside `with_normalization` too. timm's `unwrap_model` would open any attribute named `module`."""
    model = without_wrappers(model)
    return bare_model(model.module) if isinstance(model, Normalized) else model


def normalizes_input(model: nn.Module) -> bool:
    return getattr(without_wrappers(model), "normalizes_input", False)


def with_normalization(
    model: nn.Module, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
) -> nn.Module:
    """Put normalisation in front of a model, so that it takes pixels in [0, 1]. The weights are shared.

    Args:
        model: Any model. One that is known to take [0, 1] already comes back as it is.
        mean: One number for each channel; by default that of the model's `pretrained_cfg`.
        std: The same.

    Example:
        >>> resnet = linf_plugins.with_normalization(timm.create_model("test_resnet"))
        >>> resnet(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 1000])
    """
    if normalizes_input(model):
        if mean is not None or std is not None:
            raise UsageError("this model normalises its own input, so mean and std cannot be given")
        return model
    if mean is None or std is None:
        if not hasattr(model, "pretrained_cfg"):
            raise UsageError(f"{type(model).__name__} has no pretrained_cfg to take them from, so pass mean and std")
        config = resolve_input_data_config(model, {"mean": mean, "std": std})
        mean, std = config["mean"], config["std"]
    return Normalized(model, mean, std)
