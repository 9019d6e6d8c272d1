"""The distance operators in plain PyTorch, for any device and floating type."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .back_end import Route, Saved

_BLOCK = 1 << 21
"""Differences held at once, unless a single row is longer."""
CEILING, FLOOR = 36.0, -87.0
"""Logarithms. Products of two factors under the ceiling can be summed in float32; factors under the floor become 0."""


def _blocks(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, slice]]:
    inputs = x.shape[1]
    outputs = max(1, min(len(weight), _BLOCK // inputs))
    rows = max(1, _BLOCK // (outputs * inputs))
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
    peak, places = x.new_empty(len(x), len(weight)), x.new_empty(len(x), len(weight), dtype=torch.int32)
    for b, o, difference in _differences(x, weight, mask):
        peak[b, o], at = difference.abs().max(-1)
        winner = difference.gather(-1, at.unsqueeze(-1)).squeeze(-1)
        places[b, o] = (at + 1) * ((winner > 0).int() - (winner < 0).int())
    return peak, places


def scatter(grad: Tensor, places: Tensor, inputs: int, of_weight: bool) -> tuple[Tensor, Tensor]:
    at, step = (places.abs() - 1).clamp_min_(0).long(), grad * places.sign()
    grad_x = grad.new_zeros(len(grad), inputs).scatter_add_(1, at, step)
    if not of_weight:
        return grad_x, grad.new_empty(0, inputs)
    return grad_x, grad.new_zeros(grad.shape[1], inputs).scatter_add_(1, at.T, -step.T)


def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    peak, total = x.new_empty(len(x), len(weight)), x.new_empty(len(x), len(weight))
    for b, o, difference in _differences(x, weight, mask):
        peak[b, o] = difference.abs().amax(-1)
        total[b, o] = _shares(difference, peak[b, o]).pow(p).sum(-1)
    # fmax discards the NaN sum of an infinite distance.
    distance = peak * total.pow(1 / p).fmax(total.new_ones(()))
    return distance, Saved(Route.OWN_PEAK, peak, total, torch.zeros_like(peak, dtype=torch.int64))


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved
) -> tuple[Tensor, Tensor]:
    grad_x, grad_weight = x.new_zeros(x.shape), weight.new_zeros(weight.shape)
    gain = grad * saved.total.clamp_min(1).pow(1 / p - 1)
    for b, o, difference in _differences(x, weight, mask):
        slope = difference.sign() * _shares(difference, saved.divisor[b, o]).pow(p - 1) * gain[b, o, None]
        grad_x[b] += slope.sum(1)
        grad_weight[o] -= slope.sum(0)
    return grad_x, grad_weight


def bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    nearest, farthest = lower.new_empty(len(lower), len(weight)), lower.new_empty(len(lower), len(weight))
    for b, o in _blocks(lower, weight):
        above, below = upper[b, None] - weight[o], weight[o] - lower[b, None]
        nearest[b, o] = above.minimum(below).amin(-1).neg().clamp_min(0)
        farthest[b, o] = above.maximum(below).amax(-1)
    return nearest, farthest


def ranked(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    sums = high.new_empty(len(high), len(weight))
    places = high.new_empty(len(high), len(coefficients), len(weight), dtype=torch.int32)
    for b, o in _blocks(high, weight):
        above, below = high[b, None] - weight[o], weight[o] - low[b, None]
        terms, at = above.maximum(below).clamp_min(0).topk(len(coefficients))
        sums[b, o] = (terms * coefficients).sum(-1)  # not a matrix product, which autocast and TF32 would reach
        places[b, :, o] = (torch.where((above > below).gather(-1, at), at + 1, -at - 1) * (terms > 0)).mT
    return sums, places


def exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """[e^(tx − s), e^(−tx − s)], and each row's s, which puts its largest factor at e^CEILING."""
    peak = x.abs().amax(1, keepdim=True)
    exponent = (torch.cat([x, -x] if t > 0 else [-x, x], 1) - peak) * abs(t) + CEILING
    return exponent.exp().masked_fill_(exponent < FLOOR, 0).to(dtype), abs(t) * peak[:, 0] - CEILING


def product(left: Tensor, right: Tensor) -> Tensor:
    with torch.autocast(left.device.type, enabled=False):
        return left.to(right.dtype) @ right


def contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    left, right = (factors.to(scale.dtype) * products).chunk(2, 1)
    return (left - right) * scale


def _listed(x: Tensor, weight: Tensor, mask: Tensor | None, pairs: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    for part in pairs.split(max(1, _BLOCK // x.shape[1])):
        b, o = part.unbind(1)
        yield b, o, x[b] - weight[o] if mask is None else (x[b] - weight[o]).where(mask[b], 0)


def smooth_entries(x: Tensor, weight: Tensor, mask: Tensor | None, t: float, pairs: Tensor, distance: Tensor) -> None:
    for b, o, difference in _listed(x, weight, mask, pairs):
        distance[b, o] = (t * torch.cat([difference, -difference], 1)).logsumexp(1) / t


def smooth_slopes(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    t: float,
    pairs: Tensor,
    grad_x: Tensor,
    grad_weight: Tensor,
) -> None:
    for b, o, difference in _listed(x, weight, mask, pairs):
        rising, falling = (t * torch.cat([difference, -difference], 1)).softmax(1).chunk(2, 1)
        slope = grad[b, o, None] * (rising - falling)
        grad_x.index_add_(0, b, slope)
        grad_weight.index_add_(0, o, slope, alpha=-1)
