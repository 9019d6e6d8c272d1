"""The log-sum-exp relaxation, which is a matrix multiplication.

    y = log Σ (e^(t(x − w)) + e^(−t(x − w))) / t = log([e^(tx), e^(−tx)] · [e^(−tw), e^(tw)]ᵀ) / t

Each row's factors are shifted to use both ends of float32's exponent. A sum too small to trust is lost:
its entry is computed from the differences instead, forward and backward. The host looks whether any entry is
lost, unless the back end is Triton's, which finds them on the device and so spares the host a wait.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import UsageError
from .back_end import BackEnd, Wanted
from .operands import as_mask, as_results, as_rows, back_end_for, blank_gradients, entries, only_wanted, shaped
from .reference import CEILING, FLOOR

_LIFT = math.exp(8)
"""Keeps gradient / sum, and its products with factors, away from both ends of float32's range."""


@cache
def _is_fast_at_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _finds_lost_entries(back_end: BackEnd) -> bool:
    return getattr(back_end, "FINDS_LOST_ENTRIES", False)


def _least_sum(inputs: int) -> float:
    """Factors that became 0 make up less than e^−12 of a sum this large."""
    return 2 * inputs * math.exp(CEILING + FLOOR + 12)


@torch.library.custom_op("linf_plugins::lse_distance", mutates_args=())
def _forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, temperature: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    t, back_end = float(temperature), back_end_for(x, len(weight))
    if not 0 < t < math.inf:
        raise UsageError(f"the temperature must be positive and finite, but is {t}")
    (of_x, row_shifts), (of_weight, column_shifts) = (
        back_end.exponentials(x, t, dtype),
        back_end.exponentials(weight, -t, dtype),
    )
    if mask is not None:
        of_x.mul_(mask.repeat(1, 2))
    sums = back_end.product(of_x, of_weight.T).to(x.dtype)
    if mask is not None:  # each masked input adds e^0 twice
        sums += (2 * (~mask).sum(1) * row_shifts.neg().exp())[:, None] * column_shifts.neg().exp()
    distance = sums.log().add_(row_shifts[:, None]).add_(column_shifts).div_(t)
    if sums.numel() and (_finds_lost_entries(back_end) or not sums.min() >= _least_sum(x.shape[1])):
        lost = ~(sums >= _least_sum(x.shape[1]))
        back_end.smooth_entries(x, weight, mask, t, lost, distance)
        sums.masked_fill_(lost, math.inf)  # takes them out of backward's products
    return distance, of_x, of_weight, sums


@_forward.register_fake
def _(
    x: Tensor, weight: Tensor, mask: Tensor | None, temperature: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    of_x, of_weight = (x.new_empty(rows.shape[0], 2 * x.shape[1], dtype=dtype) for rows in (x, weight))
    return entries(x, weight), of_x, of_weight, entries(x, weight)


@torch.library.custom_op("linf_plugins::lse_distance_backward", mutates_args=())
def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    temperature: Tensor,
    of_x: Tensor,
    of_weight: Tensor,
    sums: Tensor,
    for_x: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor]:
    wanted = Wanted(for_x, for_weight)
    if not grad.numel():
        return as_results((x.new_zeros(x.shape), weight.new_zeros(weight.shape)), wanted, x, x.shape[1])
    back_end = back_end_for(x, len(weight))
    scale = grad.abs().amax().clamp_min(1e-30) / _LIFT
    shares = (grad / scale).div_(sums).to(of_x.dtype)
    grad_x = back_end.contract(of_x, back_end.product(shares, of_weight), scale) if for_x else None
    grad_weight = back_end.contract(of_weight, back_end.product(shares.T, of_x), -scale) if for_weight else None
    if _finds_lost_entries(back_end) or sums.max() == math.inf:
        back_end.smooth_slopes(grad, x, weight, mask, float(temperature), sums.isinf(), (grad_x, grad_weight))
    return as_results((grad_x, grad_weight), wanted, x, x.shape[1])


@_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return blank_gradients(x, x.shape[0], weight.shape[0], x.shape[1], Wanted(*rest[-2:]))


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs[:4], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 5
    wanted = Wanted(*ctx.needs_input_grad[:2])
    return *only_wanted(_backward(grad, *ctx.saved_tensors, *wanted), wanted), None, None, None


_forward.register_autograd(_differentiate, setup_context=_save)


@torch.compiler.assume_constant_result
def _takes_bfloat16(device: torch.device) -> bool:
    return _is_fast_at_bfloat16(device)


def lse_distance(
    x: Tensor, weight: Tensor, temperature: float | Tensor, bfloat16: bool | None = None, *, mask: Tensor | None = None
) -> Tensor:
    """A smooth ℓ∞ distance, above the exact one by at most log(2 · I) / temperature.

    Args:
        x: Inputs, of shape (..., I).
        weight: Weights, of shape (O, I).
        temperature: A positive number. Under `torch.compile`, pass a changing one as a 0-d CPU tensor.
        bfloat16: Whether to multiply in bfloat16. By default float32 operands are, where the hardware is fast at it.
        mask: As for `lp_distance`.

    Returns:
        Distances, of shape (..., O).

    Example:
        >>> linf_plugins.lse_distance(torch.randn(5, 16), torch.randn(7, 16), temperature=4).shape
        torch.Size([5, 7])
    """
    rows = as_rows(x, weight)
    if bfloat16 is None:
        bfloat16 = rows.dtype == torch.float32 and _takes_bfloat16(rows.device)
    t = torch.as_tensor(temperature, dtype=torch.float64, device="cpu").detach()
    dtype = torch.bfloat16 if bfloat16 else rows.dtype
    return shaped(_forward(rows, weight.to(rows.dtype), as_mask(mask, x), t, dtype)[0], x, weight)
