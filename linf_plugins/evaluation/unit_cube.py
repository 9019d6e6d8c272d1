"""Rows, and values in any range, made to look like images in [0, 1], which is all that most attacks know."""

import torch
from torch import Tensor, nn

from ..layers.domain import Domain
from .attacks import Run


class _FromUnitCube(nn.Module):
    def __init__(self, module: nn.Module, low: float, span: float, shape: torch.Size) -> None:
        super().__init__()
        self.module, self.low, self.span, self.shape, self.training = module, low, span, shape, module.training

    def inputs(self, images: Tensor) -> Tensor:
        return (self.low + self.span * images).flatten(1)[:, : self.shape.numel()].reshape(len(images), *self.shape)

    def forward(self, images: Tensor) -> Tensor:
        return self.module(self.inputs(images))


def attacked(attack: Run, model: nn.Module, inputs: Tensor, labels: Tensor, eps: float, domain: Domain) -> Tensor:
    """What the attack proposes, clipped to the budget and the domain."""
    lower, upper = domain.ball(inputs, torch.tensor(eps, dtype=torch.float64))
    if inputs.ndim == 4 and domain.is_unit:
        proposed = attack(model, inputs, labels, eps).detach()
    else:
        low, span = float(lower.min()), float(upper.max() - lower.min()) or 1.0
        wrapper, images = _FromUnitCube(model, low, span, inputs.shape[1:]), ((inputs - low) / span).clamp(0, 1)
        if images.ndim != 4:  # one more column, since the Square attack never changes an image's last
            images = nn.functional.pad(images.reshape(len(images), 1, 1, -1), (0, 1))
        proposed = wrapper.inputs(attack(wrapper, images, labels, min(1.0, eps / span)).detach())
    return proposed.where(proposed.isfinite(), inputs).clamp(lower, upper)
