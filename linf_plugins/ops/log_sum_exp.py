"""The log-sum-exp relaxation of the ℓ∞ distance, computed as a matrix product.

    y = log Σ (e^(t(x − w)) + e^(−t(x − w))) / t = log([e^(tx), e^(−tx)] · [e^(−tw), e^(tw)]ᵀ) / t

The exponents of each row are shifted so that its factors use the whole range of float32. A sum can still be too small
to be accurate. Such an entry has *underflowed*, and both passes *repair* it by computing it directly from x − w.
"""

import math
from functools import cache

import torch
from torch import Tensor

from ..utils.errors import UsageError
from .backend import MAX_LOG_FACTOR, MIN_LOG_FACTOR, NeedsGrad
from .operands import (
    AutogradContext,
    as_host_scalar,
    as_mask,
    as_rows,
    backend_for,
    empty_gradients,
    empty_result,
    pack_gradients,
    restore_shape,
    unpack_gradients,
)

_GRADIENT_SCALE = math.exp(8)
"""The gradient is scaled to this maximum, which keeps gradient / sum, and its products with factors, in range."""


def _min_accurate_sum(inputs: int) -> float:
    """Return the smallest sum to which the factors that were set to 0 would add a fraction of less than e^−12."""
    return 2 * inputs * math.exp(MAX_LOG_FACTOR + MIN_LOG_FACTOR + 12)


@torch.library.custom_op("linf_plugins::lse_distance", mutates_args=())
def lse_forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, temperature: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    t = float(temperature)
    if not 0 < t < math.inf:
        raise UsageError(f"the temperature must be positive and finite, but is {t}")
    backend = backend_for(x, len(weight))
    x_factors, row_shifts = backend.lse_factors(x, t, dtype)
    weight_factors, column_shifts = backend.lse_factors(weight, -t, dtype)
    if mask is not None:
        x_factors.mul_(mask.repeat(1, 2))
    sums = backend.matmul(x_factors, weight_factors.T).to(x.dtype)
    if mask is not None:  # each masked input adds e^0 twice
        sums += (2 * (~mask).sum(1) * row_shifts.neg().exp())[:, None] * column_shifts.neg().exp()
    distance = sums.log().add_(row_shifts[:, None]).add_(column_shifts).div_(t)
    min_sum = _min_accurate_sum(x.shape[1])
    if sums.numel() and (backend.REPAIRS_ON_DEVICE or not sums.min() >= min_sum):
        underflowed = ~(sums >= min_sum)  # this includes NaN
        backend.lse_repair_forward(x, weight, mask, t, underflowed, distance)
        sums.masked_fill_(underflowed, math.inf)  # removes these entries from the matrix products of the backward pass
    return distance, x_factors, weight_factors, sums


@lse_forward.register_fake
def _(
    x: Tensor, weight: Tensor, mask: Tensor | None, temperature: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    x_factors = x.new_empty(x.shape[0], 2 * x.shape[1], dtype=dtype)
    weight_factors = x.new_empty(weight.shape[0], 2 * x.shape[1], dtype=dtype)
    return empty_result(x, weight), x_factors, weight_factors, empty_result(x, weight)


@torch.library.custom_op("linf_plugins::lse_distance_backward", mutates_args=())
def lse_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    temperature: Tensor,
    x_factors: Tensor,
    weight_factors: Tensor,
    sums: Tensor,
    for_x: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor]:
    needs = NeedsGrad(for_x, for_weight)
    if not grad.numel():
        return pack_gradients((x.new_zeros(x.shape), weight.new_zeros(weight.shape)), grad, x.shape[1], needs)
    backend = backend_for(x, len(weight))
    scale = grad.abs().amax().clamp_min(1e-30) / _GRADIENT_SCALE
    grad_sums = (grad / scale).div_(sums).to(x_factors.dtype)
    grad_x = grad_weight = None
    if needs.x:
        grad_x = backend.lse_contract(x_factors, backend.matmul(grad_sums, weight_factors), scale)
    if needs.weight:
        grad_weight = backend.lse_contract(weight_factors, backend.matmul(grad_sums.T, x_factors), -scale)
    if backend.REPAIRS_ON_DEVICE or sums.max() == math.inf:
        backend.lse_repair_backward(grad, x, weight, mask, float(temperature), sums == math.inf, (grad_x, grad_weight))
    return pack_gradients((grad_x, grad_weight), grad, x.shape[1], needs)


@lse_backward.register_fake
def _(grad: Tensor, x: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return empty_gradients(grad, x.shape[1], NeedsGrad(*map(bool, rest[-2:])))


def _save(ctx: AutogradContext, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: AutogradContext, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    needs = NeedsGrad(*ctx.needs_input_grad[:2])
    return *unpack_gradients(lse_backward(grad, *ctx.saved_tensors, *needs), needs), None, None, None


lse_forward.register_autograd(_differentiate, setup_context=_save)


@cache
def _detect_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    # This function is private in torch. Without it we use float32, which is slower but always correct.
    detect = getattr(torch.cpu, "_is_avx512_bf16_supported", None)
    return device.type == "cpu" and detect is not None and detect()


@torch.compiler.assume_constant_result
def has_fast_bfloat16(device: torch.device) -> bool:
    """Return True if the device multiplies bfloat16 matrices in hardware."""
    return _detect_fast_bfloat16(device)


def lse_distance(
    x: Tensor, weight: Tensor, temperature: float | Tensor, bfloat16: bool | None = None, *, mask: Tensor | None = None
) -> Tensor:
    """Return a smooth ℓ∞ distance, which exceeds the exact one by at most log(2 · I) / temperature.

    Args:
        x: Inputs, of shape (..., I).
        weight: Weights, of shape (O, I).
        temperature: A positive number. Under `torch.compile`, pass a changing temperature as a 0-d CPU tensor.
        bfloat16: Whether to compute the matrix products in bfloat16. By default this is done for float32 operands, if
            the hardware supports it.
        mask: A boolean tensor with the shape of `x`. Where it is False, the difference counts as 0.

    Returns:
        Distances, of shape (..., O).

    Examples:
        >>> linf_plugins.lse_distance(torch.randn(5, 16), torch.randn(7, 16), temperature=4).shape
        torch.Size([5, 7])
    """
    rows = as_rows(x, weight)
    if bfloat16 is None:
        bfloat16 = rows.dtype == torch.float32 and has_fast_bfloat16(rows.device)
    dtype = torch.bfloat16 if bfloat16 else rows.dtype
    distance, *_ = lse_forward(rows, weight.to(rows.dtype), as_mask(mask, x), as_host_scalar(temperature), dtype)
    return restore_shape(distance, x, weight)
