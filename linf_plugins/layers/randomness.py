"""Drawing the same random numbers again."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class MatchedRandomness:
    """Rewinds the generators to where they stood when it was made, so that the same calls draw the same numbers."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.start = self._states()

    def _states(self) -> tuple[Tensor, Tensor | None]:
        if self.device.type in ("cpu", "meta"):
            return torch.get_rng_state(), None
        return torch.get_rng_state(), torch.get_device_module(self.device).get_rng_state(self.device)

    def _restore(self, on_cpu: Tensor, on_device: Tensor | None) -> None:
        torch.set_rng_state(on_cpu)
        if on_device is not None:
            torch.get_device_module(self.device).set_rng_state(on_device, self.device)

    def rewind(self) -> None:
        self._restore(*self.start)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Afterwards the generators go on from where they were, so that later draws are new."""
        latest = self._states()
        self.rewind()
        try:
            yield
        finally:
            self._restore(*latest)
