"""SortNet's neuron at inference: a weighted sum of the largest |x − w|, in decreasing order."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..utils.errors import UsageError
from .backend import NeedsGrad
from .lp import linf_backward
from .operands import AutogradContext, as_box, as_rows, backend_for, empty_result, restore_shape, unpack_gradients


@torch.library.custom_op("linf_plugins::sorted_distance", mutates_args=())
def sorted_forward(high: Tensor, low: Tensor, weight: Tensor, coefficients: Sequence[float]) -> tuple[Tensor, Tensor]:
    return backend_for(high, len(weight)).sorted_forward(high, low, weight, high.new_tensor(coefficients))


@sorted_forward.register_fake
def _(high: Tensor, low: Tensor, weight: Tensor, coefficients: Sequence[float]) -> tuple[Tensor, Tensor]:
    argmax = high.new_empty(high.shape[0], len(coefficients), weight.shape[0], dtype=torch.int32)
    return empty_result(high, weight), argmax


def _save(ctx: AutogradContext, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(output[1])
    ctx.in_features = inputs[0].shape[1]
    ctx.coefficients = inputs[3]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: AutogradContext, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    """Differentiate each rank as an ℓ∞ distance. This assumes high = low = x, and gives x's gradient to `high`."""
    if grad is None:
        return None, None, None, None
    (argmax,) = ctx.saved_tensors
    needs = NeedsGrad(x=ctx.needs_input_grad[0], weight=ctx.needs_input_grad[2])
    grad_per_rank = grad[:, None] * grad.new_tensor(ctx.coefficients)[:, None]
    packed = linf_backward(grad_per_rank.flatten(0, 1), argmax.flatten(0, 1), ctx.in_features, *needs)
    grad_x, grad_weight = unpack_gradients(packed, needs)
    if grad_x is not None:
        grad_x = grad_x.unflatten(0, argmax.shape[:2]).sum(1)
    return grad_x, None, grad_weight, None


sorted_forward.register_autograd(_differentiate, setup_context=_save)


def _validate_coefficients(coefficients: Sequence[float], inputs: int) -> None:
    if not 0 < len(coefficients) <= inputs or not all(value >= 0 for value in coefficients):
        raise UsageError(f"expected 1 to {inputs} coefficients, none of them negative, but got {coefficients}")


def sorted_distance(x: Tensor, weight: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Return Σ coefficients[k] · (the k-th largest |x − w|). The shapes are those of `lp_distance`."""
    rows = as_rows(x, weight)
    _validate_coefficients(coefficients, rows.shape[1])
    sums, _ = sorted_forward(rows, rows.detach(), weight.to(rows.dtype), list(coefficients))
    return restore_shape(sums, x, weight)


def sorted_distance_bounds(
    lower: Tensor, upper: Tensor, weight: Tensor, coefficients: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Return `sorted_distance` with every term at its minimum over the box, and with every term at its maximum.

    The terms are bounded with no slack, but the caller must allow for the rounding of the sums. The results have no
    gradient.
    """
    low, high = as_box(lower, upper, weight)
    _validate_coefficients(coefficients, low.shape[1])
    detached = weight.detach().to(low.dtype)
    nearest, _ = sorted_forward(low, high, detached, list(coefficients))
    farthest, _ = sorted_forward(high, low, detached, list(coefficients))
    return restore_shape(nearest, lower, weight), restore_shape(farthest, lower, weight)
