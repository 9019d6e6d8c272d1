"""The distance operators in plain PyTorch, for any device and floating type."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from functools import cache

import torch
from torch import Tensor

from ..utils.system import cpu_info
from .back_end import Gradients, Route, Saved, Wanted

CEILING, FLOOR = 36.0, -87.0
"""Logarithms. Products of two factors under the ceiling can be summed in float32; factors under the floor become 0."""
LOG2E = math.log2(math.e)


def _block(x: Tensor) -> int:
    """Differences held at once, unless a row is longer. A CPU wants its cache, and an accelerator few launches."""
    return 1 << 21 if x.is_cpu else 1 << 26


def _blocks(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice]]:
    inputs = x.shape[1]
    outputs = max(1, min(len(weight), _block(x) // inputs))
    rows = max(1, _block(x) // (outputs * inputs))
    for b in range(0, len(x), rows):
        for o in range(0, len(weight), outputs):
            yield slice(b, b + rows), slice(o, o + outputs)


def _differences(x: Tensor, weight: Tensor, mask: Tensor | None) -> Iterator[tuple[slice, slice, Tensor]]:
    for b, o in _blocks(x, weight):
        difference = x[b, None] - weight[o]
        yield b, o, difference if mask is None else difference.where(mask[b, None], 0)


def _shares(difference: Tensor, peak: Tensor) -> Tensor:
    return difference.abs() / peak.where(peak > 0, 1).unsqueeze(-1)


def largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    peak, argmax = x.new_empty(len(x), len(weight)), x.new_empty(len(x), len(weight), dtype=torch.int32)
    for b, o, difference in _differences(x, weight, mask):
        peak[b, o], at = difference.abs().max(-1)
        winner = difference.gather(-1, at.unsqueeze(-1)).squeeze(-1)
        argmax[b, o] = (at + 1) * ((winner > 0).int() - (winner < 0).int())
    return peak, argmax


def scatter(grad: Tensor, argmax: Tensor, inputs: int, wanted: Wanted) -> Gradients:
    at, step = (argmax.abs() - 1).clamp_min_(0).long(), grad * argmax.sign()
    grad_x = grad.new_zeros(len(grad), inputs).scatter_add_(1, at, step) if wanted.x else None
    grad_weight = grad.new_zeros(grad.shape[1], inputs).scatter_add_(1, at.T, -step.T) if wanted.weight else None
    return grad_x, grad_weight


def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    peak, total = x.new_empty(len(x), len(weight)), x.new_empty(len(x), len(weight))
    for b, o, difference in _differences(x, weight, mask):
        peak[b, o] = difference.abs().amax(-1)
        total[b, o] = _shares(difference, peak[b, o]).pow(p).sum(-1)
    # fmax discards the NaN sum of an infinite distance.
    distance = peak * total.pow(1 / p).fmax(total.new_ones(()))
    return distance, Saved(Route.REFERENCE, peak, total, torch.zeros_like(peak, dtype=torch.int64))


def _add_slopes(slopes: Tensor, b: slice, o: slice, into: Gradients) -> None:
    grad_x, grad_weight = into
    if grad_x is not None:
        grad_x[b].add_(slopes.sum(1))
    if grad_weight is not None:
        grad_weight[o].sub_(slopes.sum(0))


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
) -> Gradients:
    if saved.route is not Route.REFERENCE:  # a kernel's sums are scaled and rounded in its own way
        _, saved = forward(x, weight, mask, p)
    gradients = x.new_zeros(x.shape) if wanted.x else None, weight.new_zeros(weight.shape) if wanted.weight else None
    gain = grad * saved.total.clamp_min(1).pow(1 / p - 1)
    for b, o, difference in _differences(x, weight, mask):
        slopes = difference.sign() * _shares(difference, saved.divisor[b, o]).pow(p - 1) * gain[b, o, None]
        _add_slopes(slopes, b, o, gradients)
    return gradients


def decay_direction(weight: Tensor, p: float) -> Tensor:
    """(|w| / ‖w‖p)^(p − 2) · w for each row. At ∞ that is one largest weight, and zeros."""
    if p == math.inf:
        at = weight.abs().argmax(1, keepdim=True)
        return torch.zeros_like(weight).scatter_(1, at, weight.gather(1, at))
    peak = weight.abs().amax(1)
    shares = _shares(weight, peak)
    slopes = shares.pow(p - 1)
    total = (slopes * shares).sum(1).clamp_min(1)
    return weight.sign() * slopes * (peak * total.pow(2 / p - 1))[:, None]


def bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    nearest, farthest = lower.new_empty(len(lower), len(weight)), lower.new_empty(len(lower), len(weight))
    for b, o in _blocks(lower, weight):
        above, below = upper[b, None] - weight[o], weight[o] - lower[b, None]
        nearest[b, o] = above.minimum(below).amin(-1).neg().clamp_min(0)
        farthest[b, o] = above.maximum(below).amax(-1)
    return nearest, farthest


def ranked(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    sums = high.new_empty(len(high), len(weight))
    argmax = high.new_empty(len(high), len(coefficients), len(weight), dtype=torch.int32)
    for b, o in _blocks(high, weight):
        above, below = high[b, None] - weight[o], weight[o] - low[b, None]
        terms, at = above.maximum(below).clamp_min(0).topk(len(coefficients))
        sums[b, o] = (terms * coefficients).sum(-1)  # not a matrix product, which autocast and TF32 would reach
        argmax[b, :, o] = (torch.where((above > below).gather(-1, at), at + 1, -at - 1) * (terms > 0)).mT
    return sums, argmax


def exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[e^(tx − s), e^(−tx − s)], and each row's s, which puts its largest factor at e^CEILING."""
    peak, exponent = x.abs().amax(1, keepdim=True), x.new_empty(len(x), 2 * x.shape[1])
    rising, falling = exponent.chunk(2, 1)[:: 1 if t > 0 else -1]
    torch.sub(x, peak, out=rising)
    torch.sub(-peak, x, out=falling)
    # Just under the floor, the exponential is still no denormal, which would be slow. exp2 is faster than exp.
    factors = exponent.mul_(abs(t) * LOG2E).add_(CEILING * LOG2E).clamp_min_((FLOOR - 0.1) * LOG2E).exp2_()
    return torch.threshold_(factors, math.exp(FLOOR), 0).to(dtype), abs(t) * peak[:, 0] - CEILING


@cache
def _onednn_is_faster() -> bool:
    """Torch gives float32 products to MKL, which wins on Intel's processors, but is up to twice as slow on AMD's."""
    return "AuthenticAMD" in cpu_info() and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def _suits_onednn(matrix: Tensor) -> bool:
    return _onednn_is_faster() and matrix.device.type == "cpu" and matrix.dtype == torch.float32 and matrix.numel() > 0


def product(left: Tensor, right: Tensor) -> Tensor:
    if _suits_onednn(left) and _suits_onednn(right):
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    kind = left.device.type
    with torch.autocast(kind, enabled=False) if torch.amp.is_autocast_available(kind) else nullcontext():
        return left.to(right.dtype) @ right


def contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    left, right = (factors.to(scale.dtype) * products).chunk(2, 1)
    return (left - right).mul_(scale)


def _listed(x: Tensor, weight: Tensor, mask: Tensor | None, lost: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    for part in lost.nonzero().split(max(1, _block(x) // x.shape[1])):
        b, o = part.unbind(1)
        yield b, o, x[b] - weight[o] if mask is None else (x[b] - weight[o]).where(mask[b], 0)


def _smooth_maximum(difference: Tensor, t: float) -> Tensor:
    return (t * torch.cat([difference, -difference], -1)).logsumexp(-1) / t


def _smooth_slope(difference: Tensor, t: float) -> Tensor:
    rising, falling = (t * torch.cat([difference, -difference], -1)).softmax(-1).chunk(2, -1)
    return rising - falling


def smooth_entries(x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, distance: Tensor) -> None:
    for rows, outputs, difference in _listed(x, weight, mask, lost):
        distance[rows, outputs] = _smooth_maximum(difference, t)


def smooth_slopes(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, t: float, lost: Tensor, into: Gradients
) -> None:
    grad_x, grad_weight = into
    for rows, outputs, difference in _listed(x, weight, mask, lost):
        slopes = grad[rows, outputs, None] * _smooth_slope(difference, t)
        if grad_x is not None:
            grad_x.index_add_(0, rows, slopes)
        if grad_weight is not None:
            grad_weight.index_add_(0, outputs, slopes, alpha=-1)
