"""Inspect a module, and change its mode, device or random state temporarily."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .errors import UsageError


@contextmanager
def freeze_parameters(model: nn.Module) -> Iterator[None]:
    """Inside, no weight gradient is computed, prepared for or left behind."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)


@contextmanager
def preserve_modes(model: nn.Module) -> Iterator[None]:
    """Restore each module's own mode. A blanket `train()` would wake modules that were frozen in evaluation mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    with preserve_modes(model):
        model.eval()
        yield


def device_of(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


@cache
def has_float64(device: torch.device) -> bool:
    """Apple's GPUs, for one, have none."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (RuntimeError, TypeError):
        return False
    return True


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UsageError(f"--device {name} cannot be used: {str(error).splitlines()[0]}") from error
    return device


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)


@contextmanager
def on_device(model: nn.Module, device: torch.device) -> Iterator[None]:
    before = device_of(model)
    try:
        model.to(device)
        yield
    finally:
        model.to(before)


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
