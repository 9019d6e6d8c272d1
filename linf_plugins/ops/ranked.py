"""SortNet's neuron at inference: a weighted sum of the largest |x − w|, in order of size."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import UsageError
from .back_end import Wanted
from .lp import scatter
from .operands import as_box, as_rows, back_end_for, entries, only_wanted, shaped


@torch.library.custom_op("linf_plugins::sorted_distance", mutates_args=())
def _forward(high: Tensor, low: Tensor, weight: Tensor, coefficients: Sequence[float]) -> tuple[Tensor, Tensor]:
    return back_end_for(high, len(weight)).ranked(high, low, weight, high.new_tensor(coefficients))


@_forward.register_fake
def _(high: Tensor, low: Tensor, weight: Tensor, coefficients: Sequence[float]) -> tuple[Tensor, Tensor]:
    return entries(high, weight), high.new_empty(high.shape[0], len(coefficients), weight.shape[0], dtype=torch.int32)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(output[1])
    ctx.inputs, ctx.coefficients = inputs[0].shape[1], inputs[3]
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    """Only for high = low = x, whose gradient goes to `high`."""
    if grad is None:
        return None, None, None, None
    (argmax,), wanted = ctx.saved_tensors, Wanted(ctx.needs_input_grad[0], ctx.needs_input_grad[2])
    shares = grad[:, None] * grad.new_tensor(ctx.coefficients)[:, None]
    of_ranks, grad_weight = only_wanted(
        scatter(shares.flatten(0, 1), argmax.flatten(0, 1), ctx.inputs, *wanted), wanted
    )
    grad_x = None if of_ranks is None else of_ranks.unflatten(0, argmax.shape[:2]).sum(1)
    return grad_x, None, grad_weight, None


_forward.register_autograd(_differentiate, setup_context=_save)


def _checked(coefficients: Sequence[float], inputs: int) -> list[float]:
    if not 0 < len(coefficients) <= inputs or not all(value >= 0 for value in coefficients):
        raise UsageError(f"expected 1 to {inputs} coefficients, none of them negative, but got {coefficients}")
    return list(coefficients)


def sorted_distance(x: Tensor, weight: Tensor, coefficients: Sequence[float]) -> Tensor:
    """Σ coefficients[k] · (the k-th largest |x − w|). Shapes are as for `lp_distance`."""
    rows = as_rows(x, weight)
    sums, _ = _forward(rows, rows.detach(), weight.to(rows.dtype), _checked(coefficients, rows.shape[1]))
    return shaped(sums, x, weight)


def sorted_distance_bounds(
    lower: Tensor, upper: Tensor, weight: Tensor, coefficients: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """`sorted_distance` of each term's least and greatest value over the box. It has no gradient.

    The terms are bounded with no slack, but the caller must allow for the rounding of the sums.
    """
    low, high = as_box(lower, upper, weight)
    operands = weight.detach().to(low.dtype), _checked(coefficients, low.shape[1])
    nearest, farthest = _forward(low, high, *operands)[0], _forward(high, low, *operands)[0]
    return shaped(nearest, lower, weight), shaped(farthest, lower, weight)
