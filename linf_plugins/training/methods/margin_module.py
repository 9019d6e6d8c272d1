"""The part of a certified step that is compiled and distributed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...certification import Interval
from ...certification.rules import lipschitz_constant
from ...layers import Distance, DistanceHead
from ...layers.sequential import run_layers
from ...models.containers import layers_of
from ...utils.modules import device_of
from .bounds import first_interval_layer, least_margins


class LogitsAndBounds(nn.Module):
    """Runs the list of layers that a proof will bound. It also holds the scale that the scaled loss learns."""

    def __init__(self, module: nn.Module, domain: Sequence[float] | None) -> None:
        super().__init__()
        self.module, self.domain = module, domain
        layers = layers_of(module)
        first = first_interval_layer(layers)
        self.lipschitz_layers, self.interval_layers = layers[:first], layers[first:]
        self.scale = nn.Parameter(torch.ones((), device=device_of(module)))
        self.gain = lipschitz_constant(self.lipschitz_layers)

    def forward(
        self,
        images: Tensor,
        target: Tensor,
        eps: Tensor,
        crown_share: Tensor | None,
        fading_gain: Tensor | None,
        **relaxation: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """The logits, and where the loss is on intervals, the least margins within `eps`."""
        checkpointing = getattr(self.module, "grad_checkpointing", False)
        features = images
        for layer in self.lipschitz_layers:
            features = run_layers([layer], features, relaxation, checkpointing)
            if fading_gain is not None and isinstance(layer, Distance) and not isinstance(layer, DistanceHead):
                features = features * fading_gain
        if not self.interval_layers:
            return features, None
        box = Interval(features - eps * self.gain, features + eps * self.gain)
        if self.domain and not self.lipschitz_layers:
            box = Interval(box.lower.clamp(*self.domain), box.upper.clamp(*self.domain))
        logits = run_layers(self.interval_layers, features, relaxation, checkpointing)
        return logits, least_margins(self.interval_layers, box, target, crown_share)
