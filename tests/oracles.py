"""The distances, computed directly from their formulas. torch.cdist overflows, ignores NaN and mishandles ties."""

import math

import torch


def differences(x, weight, mask):
    difference = x.double()[:, None] - weight.double()
    return difference if mask is None else difference * mask[:, None]


def lp(x, weight, p, mask=None):
    size = differences(x, weight, mask).abs()
    if p == math.inf:
        return size.max(-1).values
    peak = size.amax(-1).detach()
    return peak * (size / peak[..., None]).pow(p).sum(-1).pow(1 / p)


def lse(x, weight, t, mask=None):
    difference = differences(x, weight, mask)
    return (t * torch.cat([difference, -difference], -1)).logsumexp(-1) / t


def ranked(x, weight, coefficients):
    terms = differences(x, weight, None).abs().sort(descending=True).values[..., : len(coefficients)]
    return terms @ torch.tensor(coefficients, dtype=torch.float64)


def bounds(lower, upper, weight):
    nearest = weight.clamp(lower[:, None], upper[:, None])
    farthest = (upper[:, None] - weight).abs().maximum((lower[:, None] - weight).abs())
    return (nearest - weight).abs().amax(-1), farthest.amax(-1)


def assert_matches(layer, oracle, x, weight, tolerance=2e-5, gradient_tolerance=2e-5):
    """Assert that a layer's values and both of its gradients match an oracle."""
    operands = x.detach().requires_grad_(), weight.detach().requires_grad_()
    ours = layer(*operands)
    exact = oracle(*operands)
    grad = torch.randn(ours.shape)
    torch.testing.assert_close(ours.double(), exact, rtol=tolerance, atol=tolerance)
    for mine, true in zip(
        torch.autograd.grad(ours, operands, grad.to(ours)),
        torch.autograd.grad(exact, operands, grad.double()),
        strict=True,
    ):
        torch.testing.assert_close(mine, true, rtol=0, atol=gradient_tolerance * max(1, float(true.abs().max())))


def decay_direction(weight, p):
    """Return the direction of ℓp decay for a finite p. A row of zeros stays zero."""
    w = weight.double()
    norm = lp(w.new_zeros(1, w.shape[1]), w, p).T
    return (norm * w.sign() * (w.abs() / norm).pow(p - 1)).nan_to_num()
