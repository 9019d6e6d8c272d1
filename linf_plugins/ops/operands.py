"""What the operators share: checking and shaping their operands, and choosing a back end for them."""

from types import ModuleType

import torch
from torch import Tensor

from . import reference


def back_end_for(like: Tensor, outputs: int) -> ModuleType:
    if like.dtype == torch.float32 and like.device.type == "cpu" and len(like) and outputs:
        from . import cpu  # importing the package must not wait for Numba

        return cpu
    return reference


def entries(x: Tensor, weight: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=dtype)


def as_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Check a pair of operands, and flatten the first to a matrix of at least float32's precision."""
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1] or weight.shape[1] == 0:
        shapes = f"{tuple(x.shape)} and {tuple(weight.shape)}"
        raise ValueError(f"expected inputs (..., I) and weights (O, I) with I ≥ 1, but got {shapes}")
    if not (x.is_floating_point() and weight.is_floating_point()):
        raise TypeError(f"expected floating-point inputs and weights, but got {x.dtype} and {weight.dtype}")
    if x.device != weight.device:
        raise ValueError(f"the inputs are on {x.device}, but the weights are on {weight.device}")
    return x.reshape(-1, x.shape[-1]).to(torch.promote_types(torch.promote_types(x.dtype, weight.dtype), torch.float32))


def shaped(result: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return result.reshape(*x.shape[:-1], weight.shape[0]).to(torch.promote_types(x.dtype, weight.dtype))
