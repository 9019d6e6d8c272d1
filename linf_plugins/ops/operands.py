"""Helpers that the operators share: choosing a backend, validating operands and shaping results."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from ..utils.errors import UsageError
from . import reference
from .backend import Backend, Gradients, NeedsGrad


class AutogradContext(Protocol):
    """The `ctx` argument of the operators' autograd functions."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    in_features: int
    coefficients: list[float]

    def save_for_backward(self, *tensors: Tensor | None) -> None: ...

    def mark_non_differentiable(self, *tensors: Tensor) -> None: ...

    def set_materialize_grads(self, value: bool) -> None: ...


def _use_reference(device_name: str, problem: str, fix: str, error: Exception) -> Backend:
    warnings.warn(
        f"{problem}, so distance layers on the {device_name} will run in plain PyTorch, which is far slower. {fix} "
        f"({type(error).__name__}: {error})",
        stacklevel=1,
    )
    return reference


@cache
def _cpu_backend() -> Backend:
    try:
        from . import cpu
    except (ImportError, OSError) as error:  # llvmlite raises OSError if its shared library does not load
        return _use_reference("CPU", "Numba cannot be loaded", "Reinstall numba and llvmlite.", error)
    return cpu


@cache
def _gpu_backend() -> Backend:
    try:
        from . import cuda
    except ImportError as error:
        fix = "Install the version of Triton that your version of torch requires."
        return _use_reference("GPU", "Triton cannot be loaded", fix, error)
    try:
        cuda.start_driver()
    except Exception as error:  # the type depends on the compiler, and on the version of Triton
        fix = "Triton needs a C compiler and Python.h; on Debian or Ubuntu, run `apt install gcc python3-dev`."
        return _use_reference("GPU", "Triton cannot build its GPU driver", fix, error)
    return cuda


def load_backend(device: torch.device) -> Backend:
    """Return the backend for float32 operands on a device. Warn once if its kernels are not available.

    Backends are imported on first use, so that importing the package loads neither Numba nor Triton.
    """
    if device.type == "cpu":
        return _cpu_backend()
    if device.type == "cuda":
        return _gpu_backend()
    return reference


def cpu_kernels_available() -> bool:
    """Return True if Numba loads, so that the modules in `cpu` can be imported."""
    return _cpu_backend() is not reference


def backend_for(rows: Tensor, outputs: int) -> Backend:
    """Return the backend for one call. The kernels accept only float32 operands that are not empty."""
    if rows.dtype == torch.float32 and len(rows) > 0 and outputs > 0:
        return load_backend(rows.device)
    return reference


def denormals_flushed(device: torch.device) -> AbstractContextManager[None]:
    """Return a context in which torch's CPU operations treat denormal numbers as 0, which can be much faster."""
    if device.type != "cpu" or not cpu_kernels_available():
        return nullcontext()
    from .cpu import threads

    return threads.denormals_flushed()


def as_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Validate a pair of operands, and flatten `x` to a matrix with at least float32 precision."""
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1] or weight.shape[1] == 0:
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise UsageError(f"expected inputs (..., I) and weights (O, I) with I ≥ 1, but got {shapes}")
    if not (x.is_floating_point() and weight.is_floating_point()):
        raise TypeError(f"expected floating-point inputs and weights, but got {x.dtype} and {weight.dtype}")
    if x.device != weight.device:
        raise UsageError(f"the inputs are on {x.device}, but the weights are on {weight.device}")
    dtype = torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32)
    return x.reshape(-1, x.shape[-1]).to(dtype)


def as_box(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Validate the corners of a box, and flatten each of them as `as_rows` does."""
    if lower.shape != upper.shape or lower.dtype != upper.dtype:
        raise UsageError(
            f"lower is {lower.dtype} {tuple(lower.shape)}, but upper is {upper.dtype} {tuple(upper.shape)}"
        )
    return as_rows(lower.detach(), weight), as_rows(upper.detach(), weight)


def as_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """Validate a mask for `x`, and flatten it as `as_rows` does."""
    if mask is None:
        return None
    if mask.dtype != torch.bool or mask.shape != x.shape or mask.device != x.device:
        raise UsageError(
            f"expected a bool mask of shape {tuple(x.shape)} on {x.device}, "
            f"but got {mask.dtype} {tuple(mask.shape)} on {mask.device}"
        )
    return mask.reshape(-1, x.shape[-1])


def as_host_scalar(value: float | Tensor) -> Tensor:
    """Return p or a temperature as a 0-d CPU tensor, which an operator can read without waiting for a GPU."""
    return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()


def restore_shape(result: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Undo `as_rows` on a result: restore the leading dimensions of `x` and the dtype of the operands."""
    return result.reshape(*x.shape[:-1], weight.shape[0]).to(torch.promote_types(x.dtype, weight.dtype))


def empty_result(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return an uninitialised (batch, outputs) tensor."""
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


def empty_gradients(grad: Tensor, inputs: int, needs: NeedsGrad) -> tuple[Tensor, Tensor]:
    """Return uninitialised gradients in the shapes that `pack_gradients` produces."""
    batch, outputs = grad.shape
    return grad.new_empty(batch if needs.x else 0, inputs), grad.new_empty(outputs if needs.weight else 0, inputs)


def pack_gradients(gradients: Gradients, grad: Tensor, inputs: int, needs: NeedsGrad) -> tuple[Tensor, Tensor]:
    """Replace each unneeded gradient by a tensor with no rows, because an operator cannot return None."""
    grad_x, grad_weight = gradients
    if grad_x is None or not needs.x:
        grad_x = grad.new_empty(0, inputs)
    if grad_weight is None or not needs.weight:
        grad_weight = grad.new_empty(0, inputs)
    return grad_x, grad_weight


def unpack_gradients(packed: tuple[Tensor, Tensor], needs: NeedsGrad) -> Gradients:
    """Undo `pack_gradients`, for autograd."""
    grad_x, grad_weight = packed
    return grad_x if needs.x else None, grad_weight if needs.weight else None
