"""`lp_distance` and its interval version, as `torch.library` operators.

A back end is a module with the functions of `reference`. At infinity, `largest` gives the distances and
their places, ±(i + 1) with the sign of x − w, and `scatter` turns those into gradients. At finite p, `forward`
gives the distances and what its own `backward` needs: the largest |x − w|, the sum of (|x − w| / largest)^p,
and an int64 for the back end's own use. All have the shape (batch, outputs). Where a mask is False, x − w is 0.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .operands import as_box, as_mask, as_rows, back_end_for, entries, shaped

_AS_INFINITY = 2.0**24
"""From this p on, ℓp and ℓ∞ differ only by float32's rounding."""


@torch.library.custom_op("linf_plugins::linf_distance", mutates_args=())
def _largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return back_end_for(x, len(weight)).largest(x, weight, mask)


@torch.library.custom_op("linf_plugins::linf_distance_backward", mutates_args=())
def scatter(grad: Tensor, places: Tensor, inputs: int, of_weight: bool) -> tuple[Tensor, Tensor]:
    return back_end_for(grad, grad.shape[1]).scatter(grad, places, inputs, of_weight)


@scatter.register_fake
def _(grad: Tensor, places: Tensor, inputs: int, of_weight: bool) -> tuple[Tensor, Tensor]:
    return grad.new_empty(grad.shape[0], inputs), grad.new_empty(grad.shape[1] if of_weight else 0, inputs)


def _save_places(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(output[1])
    ctx.inputs = inputs[0].shape[1]
    ctx.set_materialize_grads(False)


def _differentiate_largest(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    of_weight = ctx.needs_input_grad[1]
    grad_x, grad_weight = scatter(grad, ctx.saved_tensors[0], ctx.inputs, of_weight)
    return grad_x, grad_weight if of_weight else None, None


_largest.register_fake(lambda x, weight, _: (entries(x, weight), entries(x, weight, torch.int32)))
_largest.register_autograd(_differentiate_largest, setup_context=_save_places)


def _is_infinite(p: float, dtype: torch.dtype) -> bool:
    if not p >= 1:
        raise ValueError(f"p must be at least 1, or infinity, but is {p}")
    return p >= (_AS_INFINITY if dtype == torch.float32 else math.inf)


@torch.library.custom_op("linf_plugins::lp_distance", mutates_args=())
def _forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    back_end = back_end_for(x, len(weight))
    if _is_infinite(float(p), x.dtype):
        distance, places = back_end.largest(x, weight, mask)
        return distance, distance.clone(), torch.ones_like(distance), places.long()
    return back_end.forward(x, weight, mask, float(p))


@torch.library.custom_op("linf_plugins::lp_distance_backward", mutates_args=())
def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    p: Tensor,
    peak: Tensor,
    total: Tensor,
    supports: Tensor,
) -> tuple[Tensor, Tensor]:
    back_end = back_end_for(x, len(weight))
    if _is_infinite(float(p), x.dtype):
        return back_end.scatter(grad, supports.int(), x.shape[1], True)
    return back_end.backward(grad, x, weight, mask, float(p), peak, total, supports)


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    return (None,) * 4 if grad is None else (*_backward(grad, *ctx.saved_tensors), None, None)


_forward.register_fake(lambda x, weight, *_: (*(entries(x, weight) for _ in range(3)), entries(x, weight, torch.int64)))
_forward.register_autograd(_differentiate, setup_context=_save)
_backward.register_fake(lambda grad, x, weight, *_: (x.new_empty(x.shape), weight.new_empty(weight.shape)))


@torch.library.custom_op("linf_plugins::linf_distance_bounds", mutates_args=())
def _bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if (lower > upper).any():
        raise ValueError("lower must not exceed upper")
    return back_end_for(lower, len(weight)).bounds(lower, upper, weight)


_bounds.register_fake(lambda lower, upper, weight: (entries(lower, weight), entries(lower, weight)))


def lp_distance(x: Tensor, weight: Tensor, p: float | Tensor = math.inf, *, mask: Tensor | None = None) -> Tensor:
    """The ℓp distance from every row of `x`, (..., I), to every row of `weight`, (O, I), as (..., O).

    `p` is any number from 1 to infinity. Under `torch.compile`, pass a changing `p` as a 0-d CPU tensor.
    At infinity the result is exact, and the gradient goes to one of several largest terms.
    Where `mask`, of the shape of `x`, is False, the difference counts as 0. Autocast has no effect.
    """
    rows, mask = as_rows(x, weight), as_mask(mask, x)
    if not isinstance(p, Tensor):
        if _is_infinite(p, rows.dtype):
            return shaped(_largest(rows, weight.to(rows.dtype), mask)[0], x, weight)
        p = torch.tensor(p, dtype=torch.float64, device="cpu")
    return shaped(_forward(rows, weight.to(rows.dtype), mask, p.detach())[0], x, weight)


def linf_distance_bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest `lp_distance(x, weight)` over `lower ≤ x ≤ upper`. It has no gradient.

    The ends go through the same rounded subtraction as `x` would, and rounding is monotone, so these bound
    the computed distance with no slack.
    """
    low, high = as_box(lower, upper, weight)
    nearest, farthest = _bounds(low, high, weight.detach().to(low.dtype))
    return shaped(nearest, lower, weight), shaped(farthest, lower, weight)
