"""The reference backend: plain PyTorch, for any device and floating-point dtype.

Every kernel is checked against this module, so it favours simplicity over speed. `Backend` documents the functions.
"""

import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from .backend import LOG2E, MAX_LOG_FACTOR, MIN_LOG_FACTOR, Gradients, NeedsGrad, Route, Saved

NAME = "plain PyTorch"
REPAIRS_ON_DEVICE = False


def _block_size(x: Tensor) -> int:
    """Return how many differences to compute at once: few enough for a CPU's cache, or many to save GPU launches."""
    return 1 << 21 if x.is_cpu else 1 << 26


def _blocks(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield slices of the batch and of the outputs that together cover all entries."""
    inputs = x.shape[1]
    outputs = max(1, min(len(weight), _block_size(x) // inputs))
    rows = max(1, _block_size(x) // (outputs * inputs))
    for b in range(0, len(x), rows):
        for o in range(0, len(weight), outputs):
            yield slice(b, b + rows), slice(o, o + outputs)


def _differences(x: Tensor, weight: Tensor, mask: Tensor | None) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the slices of each block, and its (rows, outputs, inputs) tensor of x − w."""
    for b, o in _blocks(x, weight):
        difference = x[b, None] - weight[o]
        if mask is not None:
            difference = difference.where(mask[b, None], 0)
        yield b, o, difference


def _scaled_terms(difference: Tensor, peak: Tensor) -> Tensor:
    return difference.abs() / peak.where(peak > 0, 1).unsqueeze(-1)


def linf_forward(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    distance = x.new_empty(len(x), len(weight))
    argmax = torch.empty_like(distance, dtype=torch.int32)
    for b, o, difference in _differences(x, weight, mask):
        distance[b, o], index = difference.abs().max(-1)
        largest = difference.gather(-1, index.unsqueeze(-1)).squeeze(-1)
        argmax[b, o] = (index + 1) * ((largest > 0).int() - (largest < 0).int())
    return distance, argmax


def linf_backward(grad: Tensor, argmax: Tensor, inputs: int, needs: NeedsGrad) -> Gradients:
    index = (argmax.abs() - 1).clamp_min_(0).long()
    signed = grad * argmax.sign()
    grad_x = grad.new_zeros(len(grad), inputs).scatter_add_(1, index, signed) if needs.x else None
    grad_weight = grad.new_zeros(grad.shape[1], inputs).scatter_add_(1, index.T, -signed.T) if needs.weight else None
    return grad_x, grad_weight


def linf_bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    nearest = lower.new_empty(len(lower), len(weight))
    farthest = torch.empty_like(nearest)
    for b, o in _blocks(lower, weight):
        above = upper[b, None] - weight[o]
        below = weight[o] - lower[b, None]
        nearest[b, o] = above.minimum(below).amin(-1).neg().clamp_min(0)
        farthest[b, o] = above.maximum(below).amax(-1)
    return nearest, farthest


def lp_forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    peak = x.new_empty(len(x), len(weight))
    total = torch.empty_like(peak)
    for b, o, difference in _differences(x, weight, mask):
        peak[b, o] = difference.abs().amax(-1)
        total[b, o] = _scaled_terms(difference, peak[b, o]).pow(p).sum(-1)
    # An infinite peak makes the sum NaN. fmax discards that, so the distance stays infinite.
    distance = peak * total.pow(1 / p).fmax(total.new_ones(()))
    return distance, Saved(Route.REFERENCE, peak, total)


def lp_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, needs: NeedsGrad
) -> Gradients:
    if saved.route is not Route.REFERENCE:  # a kernel scales and rounds its sums differently
        _, saved = lp_forward(x, weight, mask, p)
    grad_x = x.new_zeros(x.shape) if needs.x else None
    grad_weight = weight.new_zeros(weight.shape) if needs.weight else None
    gain = grad * saved.total.clamp_min(1).pow(1 / p - 1)
    for b, o, difference in _differences(x, weight, mask):
        slopes = difference.sign() * _scaled_terms(difference, saved.divisor[b, o]).pow(p - 1) * gain[b, o, None]
        if grad_x is not None:
            grad_x[b].add_(slopes.sum(1))
        if grad_weight is not None:
            grad_weight[o].sub_(slopes.sum(0))
    return grad_x, grad_weight


def decay_direction(weight: Tensor, p: float) -> Tensor:
    if p == math.inf:
        index = weight.abs().argmax(1, keepdim=True)
        return torch.zeros_like(weight).scatter_(1, index, weight.gather(1, index))
    peak = weight.abs().amax(1)
    scaled = _scaled_terms(weight, peak)
    slopes = scaled.pow(p - 1)
    total = (slopes * scaled).sum(1).clamp_min(1)
    return weight.sign() * slopes * (peak * total.pow(2 / p - 1))[:, None]


def sorted_forward(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    sums = high.new_empty(len(high), len(weight))
    argmax = high.new_empty(len(high), len(coefficients), len(weight), dtype=torch.int32)
    for b, o in _blocks(high, weight):
        above = high[b, None] - weight[o]
        below = weight[o] - low[b, None]
        terms, index = above.maximum(below).clamp_min(0).topk(len(coefficients))
        sums[b, o] = (terms * coefficients).sum(-1)  # a matrix product would be affected by autocast and TF32
        signed_index = torch.where((above > below).gather(-1, index), index + 1, -index - 1)
        argmax[b, :, o] = (signed_index * (terms > 0)).mT
    return sums, argmax


def lse_factors(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    peak = x.abs().amax(1, keepdim=True)
    exponent = x.new_empty(len(x), 2 * x.shape[1])
    left, right = exponent.chunk(2, 1)
    torch.sub(x, peak, out=left if t > 0 else right)
    torch.sub(-peak, x, out=right if t > 0 else left)
    # exp2 is faster than exp. Clamping just below the minimum avoids denormal results, which would be slow.
    exponent.mul_(abs(t) * LOG2E).add_(MAX_LOG_FACTOR * LOG2E).clamp_min_((MIN_LOG_FACTOR - 0.1) * LOG2E)
    factors = torch.threshold_(exponent.exp2_(), math.exp(MIN_LOG_FACTOR), 0)
    return factors.to(dtype), abs(t) * peak[:, 0] - MAX_LOG_FACTOR


def matmul(left: Tensor, right: Tensor) -> Tensor:
    device_type = left.device.type
    with torch.autocast(device_type, enabled=False) if torch.amp.is_autocast_available(device_type) else nullcontext():
        return left.to(right.dtype) @ right


def lse_contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    left, right = (factors.to(scale.dtype) * products).chunk(2, 1)
    return (left - right).mul_(scale)


def _selected_differences(
    x: Tensor, weight: Tensor, mask: Tensor | None, selected: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield the row indices, output indices and differences of the selected entries, in blocks."""
    for block in selected.nonzero().split(max(1, _block_size(x) // x.shape[1])):
        rows, outputs = block.unbind(1)
        difference = x[rows] - weight[outputs]
        if mask is not None:
            difference = difference.where(mask[rows], 0)
        yield rows, outputs, difference


def _smooth_maximum(difference: Tensor, t: float) -> Tensor:
    return (t * torch.cat([difference, -difference], -1)).logsumexp(-1) / t


def _smooth_maximum_gradient(difference: Tensor, t: float) -> Tensor:
    positive, negative = (t * torch.cat([difference, -difference], -1)).softmax(-1).chunk(2, -1)
    return positive - negative


def lse_repair_forward(
    x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, distance: Tensor
) -> None:
    for rows, outputs, difference in _selected_differences(x, weight, mask, underflowed):
        distance[rows, outputs] = _smooth_maximum(difference, t)


def lse_repair_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, underflowed: Tensor, gradients: Gradients
) -> None:
    grad_x, grad_weight = gradients
    for rows, outputs, difference in _selected_differences(x, weight, mask, underflowed):
        slopes = grad[rows, outputs, None] * _smooth_maximum_gradient(difference, t)
        if grad_x is not None:
            grad_x.index_add_(0, rows, slopes)
        if grad_weight is not None:
            grad_weight.index_add_(0, outputs, slopes, alpha=-1)
