"""Inspect a module, and change its mode, device or random state temporarily."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from .errors import UsageError


@contextmanager
def preserve_requires_grad(model: nn.Module) -> Iterator[None]:
    """On exit, unfreeze the parameters that were frozen within this context."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad = True


@contextmanager
def freeze_parameters(model: nn.Module) -> Iterator[None]:
    """Turn off `requires_grad` temporarily, so that a backward pass computes and stores no weight gradients."""
    with preserve_requires_grad(model):
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.requires_grad_(False)
        yield


@contextmanager
def preserve_modes(model: nn.Module) -> Iterator[None]:
    """Restore each submodule's mode on exit. Calling `train()` would also switch those kept in evaluation mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode temporarily."""
    with ExitStack() as stack:
        try:
            stack.enter_context(preserve_modes(model))
            model.eval()
        except (AttributeError, NotImplementedError) as error:
            raise UsageError(
                f"the model has no evaluation mode ({error}); pass the module from before torch.export or jit.freeze"
            ) from error
        yield


def device_of(model: nn.Module) -> torch.device:
    """Return the device of a model's first parameter or buffer, or torch's default device if it has none."""
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


@cache
def has_float64(device: torch.device) -> bool:
    """Return True if the device supports float64, which Apple's GPUs do not."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (RuntimeError, TypeError):
        return False
    return True


def default_device() -> str:
    """Return the name of the device to use when the user names none."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named or default device, after checking that it can run a kernel."""
    name = name or default_device()
    try:
        device = torch.device(name)
        # Allocating memory is not enough: that succeeds even on a GPU for which torch has no kernels.
        torch.ones(1, device=device).add(1).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        if "no kernel image" in str(error):
            raise UsageError(_unsupported_gpu_message(torch.device(name))) from error
        reason = str(error).partition("\n")[0]
        raise UsageError(f"--device {name} cannot be used: {reason}") from error
    return device


def _unsupported_gpu_message(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)} (sm_{major}{minor}), "
        f"only for {', '.join(torch.cuda.get_arch_list())}; install a build of torch that supports this GPU "
        "(see https://pytorch.org/get-started), or use --device cpu"
    )


def dtype_of(model: nn.Module) -> torch.dtype:
    """Return the type of a model's first floating-point parameter, or float32 if it has none."""
    return next((weight.dtype for weight in model.parameters() if weight.is_floating_point()), torch.float32)


@contextmanager
def on_device(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move a model to a device temporarily."""
    before = device_of(model)
    try:
        model.to(device)
        yield
    finally:
        model.to(before)


@contextmanager
def without_checkpointing(model: nn.Module) -> Iterator[None]:
    """Turn off gradient checkpointing temporarily. timm stores that switch on a model or on its stages."""
    switched: list[Any] = [module for module in model.modules() if getattr(module, "grad_checkpointing", False)]
    for module in switched:
        module.grad_checkpointing = False
    try:
        yield
    finally:
        for module in switched:
            module.grad_checkpointing = True


class MatchedRandomness:
    """Record the state of the random generators, so that later calls can draw the same numbers again."""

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
        """Reset the generators to the recorded state."""
        self._restore(*self.start)

    @contextmanager
    def replay(self) -> Iterator[None]:
        """Rewind the generators temporarily. On exit they return to their latest state, so later draws are new."""
        latest = self._states()
        self.rewind()
        try:
            yield
        finally:
            self._restore(*latest)
