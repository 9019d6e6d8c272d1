"""What the operators share: checking and shaping their operands, and choosing a back end for them."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch import Tensor

from ..utils.errors import UsageError
from . import reference
from .back_end import BackEnd, Gradients, Wanted


@cache
def _cpu_back_end() -> BackEnd:
    try:
        from . import cpu
    except (ImportError, OSError) as error:  # llvmlite raises OSError if its library does not load
        warnings.warn(
            f"Numba cannot load, so distances on the CPU run in plain PyTorch, far slower ({error})", stacklevel=1
        )
        return reference
    return cpu


@cache
def _gpu_back_end() -> BackEnd:
    try:
        from . import cuda
    except ImportError as error:
        warnings.warn(
            f"Triton is missing, so distances on the GPU run in plain PyTorch, far slower ({error})", stacklevel=1
        )
        return reference
    return cuda


def _suits_kernels(like: Tensor, outputs: int) -> bool:
    return like.dtype == torch.float32 and len(like) > 0 and outputs > 0


def gpu_back_end_for(like: Tensor, outputs: int) -> BackEnd:
    return _gpu_back_end() if like.is_cuda and _suits_kernels(like, outputs) else reference


def back_end_for(like: Tensor, outputs: int) -> BackEnd:
    """They are imported at first use, so that importing the package waits for neither Numba nor Triton."""
    if like.device.type == "cpu" and _suits_kernels(like, outputs):
        return _cpu_back_end()
    return gpu_back_end_for(like, outputs)


def denormals_flushed(device: torch.device) -> AbstractContextManager[None]:
    """Inside, torch's operations on a CPU take denormal numbers for 0, where computing with them would be slow."""
    if device.type != "cpu" or _cpu_back_end() is reference:
        return nullcontext()
    from .cpu import denormals

    return denormals.flushed()


def entries(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


def blank_gradients(like: Tensor, batch: int, outputs: int, inputs: int, wanted: Wanted) -> tuple[Tensor, Tensor]:
    """The shapes that a backward operator returns. It cannot return None, so an unwanted gradient has no rows."""
    return like.new_empty(batch if wanted.x else 0, inputs), like.new_empty(outputs if wanted.weight else 0, inputs)


def as_results(gradients: Gradients, wanted: Wanted, like: Tensor, inputs: int) -> tuple[Tensor, Tensor]:
    """From a back end's gradients to those shapes."""
    grad_x, grad_weight = (
        gradient if is_wanted and gradient is not None else like.new_empty(0, inputs)
        for gradient, is_wanted in zip(gradients, wanted, strict=True)
    )
    return grad_x, grad_weight


def only_wanted(results: tuple[Tensor, Tensor], wanted: Wanted) -> Gradients:
    """From those shapes to what autograd takes."""
    return results[0] if wanted.x else None, results[1] if wanted.weight else None


def as_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Check a pair of operands, and flatten the first to a matrix of at least float32's precision."""
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1] or weight.shape[1] == 0:
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise UsageError(f"expected inputs (..., I) and weights (O, I) with I ≥ 1, but got {shapes}")
    if not (x.is_floating_point() and weight.is_floating_point()):
        raise TypeError(f"expected floating-point inputs and weights, but got {x.dtype} and {weight.dtype}")
    if x.device != weight.device:
        raise UsageError(f"the inputs are on {x.device}, but the weights are on {weight.device}")
    return x.reshape(-1, x.shape[-1]).to(torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32))


def as_box(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if lower.shape != upper.shape or lower.dtype != upper.dtype:
        raise UsageError(
            f"lower is {lower.dtype} {tuple(lower.shape)}, but upper is {upper.dtype} {tuple(upper.shape)}"
        )
    return as_rows(lower.detach(), weight), as_rows(upper.detach(), weight)


def as_mask(mask: Tensor | None, x: Tensor) -> Tensor | None:
    """A mask for the rows that `as_rows` gives."""
    if mask is None:
        return None
    if mask.dtype != torch.bool or mask.shape != x.shape or mask.device != x.device:
        raise UsageError(
            f"expected a bool mask of shape {tuple(x.shape)} on {x.device}, "
            f"but got {mask.dtype} {tuple(mask.shape)} on {mask.device}"
        )
    return mask.reshape(-1, x.shape[-1])


def shaped(result: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return result.reshape(*x.shape[:-1], weight.shape[0]).to(torch.promote_types(x.dtype, weight.dtype))
