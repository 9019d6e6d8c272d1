"""`lp_distance` and its interval version, as `torch.library` operators."""

import math
from typing import Any

import torch
from torch import Tensor

from ..utils.errors import UsageError
from . import reference
from .back_end import Route, Saved, Wanted
from .operands import as_box, as_mask, as_results, as_rows, back_end_for, blank_gradients, entries, only_wanted, shaped

_AS_INFINITY = 2.0**24
"""From this p on, ℓp and ℓ∞ differ only by float32's rounding."""


@torch.library.custom_op("linf_plugins::linf_distance", mutates_args=())
def _largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return back_end_for(x, len(weight)).largest(x, weight, mask)


@torch.library.custom_op("linf_plugins::linf_distance_backward", mutates_args=())
def scatter(grad: Tensor, argmax: Tensor, inputs: int, for_x: bool, for_weight: bool) -> tuple[Tensor, Tensor]:
    wanted = Wanted(for_x, for_weight)
    return as_results(back_end_for(grad, grad.shape[1]).scatter(grad, argmax, inputs, wanted), wanted, grad, inputs)


@scatter.register_fake
def _(grad: Tensor, argmax: Tensor, inputs: int, for_x: bool, for_weight: bool) -> tuple[Tensor, Tensor]:
    return blank_gradients(grad, grad.shape[0], grad.shape[1], inputs, Wanted(for_x, for_weight))


def _save_argmax(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(output[1])
    ctx.inputs = inputs[0].shape[1]
    ctx.set_materialize_grads(False)


def _differentiate_largest(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    wanted = Wanted(*ctx.needs_input_grad[:2])
    return *only_wanted(scatter(grad, ctx.saved_tensors[0], ctx.inputs, *wanted), wanted), None


_largest.register_fake(lambda x, weight, _: (entries(x, weight), entries(x, weight, torch.int32)))
_largest.register_autograd(_differentiate_largest, setup_context=_save_argmax)


def is_infinite(p: float, dtype: torch.dtype) -> bool:
    if not p >= 1:
        raise UsageError(f"p must be at least 1, or infinity, but is {p}")
    return p >= (_AS_INFINITY if dtype == torch.float32 else math.inf)


@torch.library.custom_op("linf_plugins::lp_distance", mutates_args=())
def _forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, p: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The distances, and the fields of `Saved`. An operator returns only tensors, so the route is a 0-d one."""
    back_end = back_end_for(x, len(weight))
    if is_infinite(float(p), x.dtype):
        distance, argmax = back_end.largest(x, weight, mask)
        saved = Saved(Route.LARGEST, distance.clone(), torch.ones_like(distance), argmax.long())
    else:
        distance, saved = back_end.forward(x, weight, mask, float(p))
    return distance, torch.tensor(int(saved.route), device="cpu"), saved.divisor, saved.total, saved.argmax


@_forward.register_fake
def _(x: Tensor, weight: Tensor, mask: Tensor | None, p: Tensor) -> tuple[Tensor, ...]:
    route = p.new_empty((), dtype=torch.int64, device="cpu")
    return entries(x, weight), route, entries(x, weight), entries(x, weight), entries(x, weight, torch.int64)


@torch.library.custom_op("linf_plugins::lp_distance_backward", mutates_args=())
def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    p: Tensor,
    route: Tensor,
    divisor: Tensor,
    total: Tensor,
    argmax: Tensor,
    for_x: bool,
    for_weight: bool,
) -> tuple[Tensor, Tensor]:
    saved, wanted = Saved(Route(int(route)), divisor, total, argmax), Wanted(for_x, for_weight)
    back_end = reference if saved.route is Route.REFERENCE else back_end_for(x, len(weight))
    if saved.route is Route.LARGEST:
        gradients = back_end.scatter(grad, saved.argmax.int(), x.shape[1], wanted)
    else:
        gradients = back_end.backward(grad, x, weight, mask, float(p), saved, wanted)
    return as_results(gradients, wanted, x, x.shape[1])


@_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return blank_gradients(x, x.shape[0], weight.shape[0], x.shape[1], Wanted(*rest[-2:]))


def _save(ctx: Any, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    wanted = Wanted(*ctx.needs_input_grad[:2])
    return *only_wanted(_backward(grad, *ctx.saved_tensors, *wanted), wanted), None, None


_forward.register_autograd(_differentiate, setup_context=_save)


@torch.library.custom_op("linf_plugins::linf_distance_bounds", mutates_args=())
def _bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if (lower > upper).any():
        raise UsageError("lower must not exceed upper")
    return back_end_for(lower, len(weight)).bounds(lower, upper, weight)


_bounds.register_fake(lambda lower, upper, weight: (entries(lower, weight), entries(lower, weight)))


def lp_distance(x: Tensor, weight: Tensor, p: float | Tensor = math.inf, *, mask: Tensor | None = None) -> Tensor:
    """The ℓp distance from every row of `x` to every row of `weight`.

    At infinity the result is exact, and the gradient goes to one of several largest terms. Autocast has no effect.

    Args:
        x: Inputs, of shape (..., I).
        weight: Weights, of shape (O, I).
        p: Any number from 1 to infinity. Under `torch.compile`, pass a changing `p` as a 0-d CPU tensor.
        mask: Booleans in the shape of `x`. Where one is False, the difference counts as 0.

    Returns:
        Distances, of shape (..., O).

    Example:
        >>> linf_plugins.lp_distance(torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2), p=2)
        tensor([[5.]])
    """
    rows, mask = as_rows(x, weight), as_mask(mask, x)
    if not isinstance(p, Tensor):
        if is_infinite(p, rows.dtype):
            return shaped(_largest(rows, weight.to(rows.dtype), mask)[0], x, weight)
        p = torch.tensor(p, dtype=torch.float64, device="cpu")
    return shaped(_forward(rows, weight.to(rows.dtype), mask, p.detach())[0], x, weight)


def linf_distance_bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The least and greatest ℓ∞ distance over the box `lower ≤ x ≤ upper`. It has no gradient.

    The ends go through the same rounded subtraction as `x` would, and rounding is monotone, so these bound
    the computed distance with no slack.

    Args:
        lower: The box's lower corner, of shape (..., I).
        upper: Its upper corner.
        weight: Weights, of shape (O, I).

    Returns:
        The nearest and the farthest distances, each of shape (..., O).

    Example:
        >>> linf_plugins.linf_distance_bounds(torch.ones(1, 2), torch.full((1, 2), 3.0), torch.zeros(1, 2))
        (tensor([[1.]]), tensor([[3.]]))
    """
    low, high = as_box(lower, upper, weight)
    nearest, farthest = _bounds(low, high, weight.detach().to(low.dtype))
    return shaped(nearest, lower, weight), shaped(farthest, lower, weight)
