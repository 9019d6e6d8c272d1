"""The ℓp distance, its interval bounds at p = ∞, and the direction of ℓp weight decay."""

import math

import torch
from torch import Tensor

from ..utils.errors import UsageError
from . import reference
from .backend import NeedsGrad, Route, Saved
from .operands import (
    AutogradContext,
    as_box,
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

_MAX_FINITE_P = 2.0**24
"""From this p on, the ℓp and ℓ∞ distances differ only by float32 rounding."""


def is_infinite(p: float, dtype: torch.dtype) -> bool:
    """Validate p, and return True if it should be treated as infinity."""
    if not p >= 1:
        raise UsageError(f"p must be at least 1, or infinity, but is {p}")
    return p >= (_MAX_FINITE_P if dtype == torch.float32 else math.inf)


@torch.library.custom_op("linf_plugins::linf_distance", mutates_args=())
def linf_forward(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return backend_for(x, len(weight)).linf_forward(x, weight, mask)


@linf_forward.register_fake
def _(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return empty_result(x, weight), empty_result(x, weight, torch.int32)


@torch.library.custom_op("linf_plugins::linf_distance_backward", mutates_args=())
def linf_backward(grad: Tensor, argmax: Tensor, inputs: int, for_x: bool, for_weight: bool) -> tuple[Tensor, Tensor]:
    needs = NeedsGrad(for_x, for_weight)
    gradients = backend_for(grad, grad.shape[1]).linf_backward(grad, argmax, inputs, needs)
    return pack_gradients(gradients, grad, inputs, needs)


@linf_backward.register_fake
def _(grad: Tensor, argmax: Tensor, inputs: int, for_x: bool, for_weight: bool) -> tuple[Tensor, Tensor]:
    return empty_gradients(grad, inputs, NeedsGrad(for_x, for_weight))


def _save_linf(ctx: AutogradContext, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(output[1])
    ctx.in_features = inputs[0].shape[1]
    ctx.set_materialize_grads(False)


def _differentiate_linf(ctx: AutogradContext, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None
    needs = NeedsGrad(*ctx.needs_input_grad[:2])
    (argmax,) = ctx.saved_tensors
    return *unpack_gradients(linf_backward(grad, argmax, ctx.in_features, *needs), needs), None


linf_forward.register_autograd(_differentiate_linf, setup_context=_save_linf)


@torch.library.custom_op("linf_plugins::lp_distance", mutates_args=())
def lp_forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, p: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the distances, the fields of `Saved`, and the argmax, which is used only if p is infinite.

    One compiled graph serves every p, so the shapes of the results cannot depend on it. An operator can return only
    tensors, so the route is a 0-d tensor.
    """
    backend = backend_for(x, len(weight))
    if is_infinite(float(p), x.dtype):
        distance, argmax = backend.linf_forward(x, weight, mask)
        saved = Saved(Route.INFINITY, distance.clone(), torch.ones_like(distance))
    else:
        distance, saved = backend.lp_forward(x, weight, mask, float(p))
        argmax = torch.zeros_like(distance, dtype=torch.int32)
    return distance, torch.tensor(int(saved.route), device="cpu"), saved.divisor, saved.total, argmax


@lp_forward.register_fake
def _(x: Tensor, weight: Tensor, mask: Tensor | None, p: Tensor) -> tuple[Tensor, ...]:
    distance, divisor, total = (empty_result(x, weight) for _ in range(3))
    route = p.new_empty((), dtype=torch.int64, device="cpu")
    return distance, route, divisor, total, empty_result(x, weight, torch.int32)


@torch.library.custom_op("linf_plugins::lp_distance_backward", mutates_args=())
def lp_backward(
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
    saved = Saved(Route(int(route)), divisor, total)
    needs = NeedsGrad(for_x, for_weight)
    backend = reference if saved.route is Route.REFERENCE else backend_for(x, len(weight))
    if saved.route is Route.INFINITY:
        gradients = backend.linf_backward(grad, argmax, x.shape[1], needs)
    else:
        gradients = backend.lp_backward(grad, x, weight, mask, float(p), saved, needs)
    return pack_gradients(gradients, grad, x.shape[1], needs)


@lp_backward.register_fake
def _(grad: Tensor, x: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    return empty_gradients(grad, x.shape[1], NeedsGrad(*map(bool, rest[-2:])))


def _save_lp(ctx: AutogradContext, inputs: tuple, output: tuple) -> None:
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_lp(ctx: AutogradContext, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return None, None, None, None
    needs = NeedsGrad(*ctx.needs_input_grad[:2])
    return *unpack_gradients(lp_backward(grad, *ctx.saved_tensors, *needs), needs), None, None


lp_forward.register_autograd(_differentiate_lp, setup_context=_save_lp)


@torch.library.custom_op("linf_plugins::linf_distance_bounds", mutates_args=())
def linf_bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if (lower > upper).any():
        raise UsageError("lower must not exceed upper")
    return backend_for(lower, len(weight)).linf_bounds(lower, upper, weight)


@linf_bounds.register_fake
def _(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return empty_result(lower, weight), empty_result(lower, weight)


def lp_distance(x: Tensor, weight: Tensor, p: float | Tensor = math.inf, *, mask: Tensor | None = None) -> Tensor:
    """Return the ℓp distance from every row of `x` to every row of `weight`.

    At p = ∞ the result is exact, and if several terms tie for the maximum, one of them receives the gradient.
    Autocast has no effect.

    Args:
        x: Inputs, of shape (..., I).
        weight: Weights, of shape (O, I).
        p: Any number from 1 to infinity. Under `torch.compile`, pass a changing `p` as a 0-d CPU tensor.
        mask: A boolean tensor with the shape of `x`. Where it is False, the difference counts as 0.

    Returns:
        Distances, of shape (..., O).

    Examples:
        >>> linf_plugins.lp_distance(torch.tensor([[3.0, 4.0]]), torch.zeros(1, 2), p=2)
        tensor([[5.]])
    """
    rows = as_rows(x, weight)
    mask = as_mask(mask, x)
    if not isinstance(p, Tensor) and is_infinite(p, rows.dtype):
        distance, _ = linf_forward(rows, weight.to(rows.dtype), mask)
    else:
        distance, *_ = lp_forward(rows, weight.to(rows.dtype), mask, as_host_scalar(p))
    return restore_shape(distance, x, weight)


def linf_distance_bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the minimum and maximum of the ℓ∞ distance over the box `lower ≤ x ≤ upper`.

    The corners go through the same rounded subtraction as `x` would. Rounding is monotone, so the results bound the
    computed distance with no slack. They have no gradient.

    Args:
        lower: The lower corner of the box, of shape (..., I).
        upper: The upper corner, of the same shape.
        weight: Weights, of shape (O, I).

    Returns:
        The nearest and the farthest distances, each of shape (..., O).

    Examples:
        >>> linf_plugins.linf_distance_bounds(torch.ones(1, 2), torch.full((1, 2), 3.0), torch.zeros(1, 2))
        (tensor([[1.]]), tensor([[3.]]))
    """
    low, high = as_box(lower, upper, weight)
    nearest, farthest = linf_bounds(low, high, weight.detach().to(low.dtype))
    return restore_shape(nearest, lower, weight), restore_shape(farthest, lower, weight)


def lp_decay_direction(weight: Tensor, p: float) -> Tensor:
    """Return the direction of ℓp weight decay (Zhang, Cai, Lu, He and Wang, ICML 2021).

    For each row w this is (|w| / ‖w‖p)^(p − 2) · w, the gradient of ½‖w‖p². The result itself has no gradient.

    Args:
        weight: Weights, of shape (O, I).
        p: Any number from 1 to infinity. At 2 the result is `weight`. At infinity it keeps one largest weight of each
            row, and is 0 elsewhere.

    Returns:
        A tensor with the shape and dtype of `weight`.

    Examples:
        >>> lp_decay_direction(torch.tensor([[1.0, -3.0]]), p=float("inf"))
        tensor([[ 0., -3.]])
    """
    rows = as_rows(weight.detach(), weight)
    p = math.inf if is_infinite(p, rows.dtype) else float(p)
    return backend_for(rows, 1).decay_direction(rows, p).to(weight.dtype)
