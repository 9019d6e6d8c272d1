"""Any timm model, made to take pixels in [0, 1]."""

from collections.abc import Sequence
from typing import Any

from timm.data import resolve_input_data_config
from torch import Tensor, nn

from ..errors import UsageError
from ..layers import Normalize
from .chain import ChainNet


class Normalized(nn.Module):
    """A model behind its own mean and std. timm's `unwrap_model` gives the bare model back."""

    def __init__(self, module: Any, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.normalize = Normalize(mean, std, max(len(mean), len(std))).to(next(module.parameters()).device)
        self.module = module
        self.training = self.normalize.training = module.training

    def forward(self, x: Tensor) -> Tensor:
        return self.module(self.normalize(x))


def with_normalization(
    model: nn.Module, mean: Sequence[float] | None = None, std: Sequence[float] | None = None
) -> nn.Module:
    """Put normalisation in front of `model`, by default that of its `pretrained_cfg`, so that it takes [0, 1].

    The weights are shared. A model that takes [0, 1] already comes back as it is.
    """
    if isinstance(model, ChainNet | Normalized):
        if mean is not None or std is not None:
            raise UsageError("this model normalises its own input, so mean and std cannot be given")
        return model
    if mean is None or std is None:
        if not hasattr(model, "pretrained_cfg"):
            raise UsageError(f"{type(model).__name__} has no pretrained_cfg to take them from, so pass mean and std")
        config = resolve_input_data_config(model, {"mean": mean, "std": std})
        mean, std = config["mean"], config["std"]
    return Normalized(model, mean, std)
