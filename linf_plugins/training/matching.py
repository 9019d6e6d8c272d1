"""Making several passes over one batch behave alike."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class MatchedRandomness:
    """Rewinds the generators to where they stood when it was made, so that whole passes draw the same masks."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start = self._states()

    def _states(self) -> tuple[Tensor, Tensor | None]:
        on_device = (
            None if self.device.type == "cpu" else torch.get_device_module(self.device).get_rng_state(self.device)
        )
        return torch.get_rng_state(), on_device

    def _restore(self, on_cpu: Tensor, on_device: Tensor | None) -> None:
        torch.set_rng_state(on_cpu)
        if on_device is not None:
            torch.get_device_module(self.device).set_rng_state(on_device, self.device)

    def rewind(self) -> None:
        self._restore(*self.start)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Afterwards the generators go on from where they were, so that the next batch gets new masks."""
        latest = self._states()
        self.rewind()
        try:
            yield
        finally:
            self._restore(*latest)


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """timm's models keep the switch in an attribute of this name, on themselves or on their stages."""
    switched: list[Any] = [module for module in model.modules() if getattr(module, "grad_checkpointing", False)]
    for module in switched:
        module.grad_checkpointing = False
    try:
        yield
    finally:
        for module in switched:
            module.grad_checkpointing = True
