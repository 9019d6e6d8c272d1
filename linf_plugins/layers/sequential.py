"""Run layers in order, and pass the relaxation to those that accept one."""

from collections.abc import Iterable, Mapping
from typing import Any

from timm.models import checkpoint
from torch import Tensor, nn

from .tracing import exact_if_traced, refuse_torchscript


def takes_relaxation(layer: nn.Module) -> bool:
    """Return True if `forward` accepts `p` and `temperature`, which a layer declares with `relaxable = True`."""
    return getattr(layer, "relaxable", False)


def relaxed_layers(model: nn.Module) -> list[nn.Module]:
    """Return the layers that the relaxation changes, leaving out the containers that only pass it on."""
    return [layer for layer in model.modules() if takes_relaxation(layer) and not any(layer.children())]


def has_relaxation(model: nn.Module) -> bool:
    """Return True if the relaxation changes any layer of the model."""
    return bool(relaxed_layers(model))


def run_layers(
    layers: Iterable[nn.Module], x: Tensor, relaxation: Mapping[str, Any], checkpointing: bool = False
) -> Tensor:
    """Run the layers in order. With `checkpointing`, those with weights are recomputed in the backward pass."""
    for layer in layers:
        keywords = relaxation if takes_relaxation(layer) else {}
        if type(layer) in (nn.Sequential, Sequential) and (checkpointing or (relaxation and not keywords)):
            x = run_layers(layer, x, relaxation, checkpointing)  # type: ignore[arg-type]
        elif checkpointing and list(layer.parameters()) and not list(layer.buffers()):  # update means only once
            x = checkpoint(layer, x, **keywords)
        else:
            x = layer(x, **keywords)
    return x


class Sequential(nn.Sequential):
    """A `torch.nn.Sequential` that passes a relaxation, as in `net(x, p=8)`, to every layer that accepts one.

    The relaxation is never stored, so plain `net(x)` is always the network that is certified.

    Args:
        *args: The layers, in order.

    Examples:
        >>> net = Sequential(Distance(30, 64), MeanShift(64), DistanceHead(64, 2))
        >>> net(torch.randn(5, 30), p=8).shape
        torch.Size([5, 2])
    """

    relaxable = True
    __prepare_scriptable__ = refuse_torchscript

    def forward(self, input: Tensor, **relaxation: Any) -> Tensor:
        return run_layers(self, *exact_if_traced(input, relaxation))
