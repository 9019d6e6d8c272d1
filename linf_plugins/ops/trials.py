"""The small, awkward cases on which a kernel must match the reference before it is used.

Each trial has the name of the back end's function that it tries, and raises `FloatingPointError` on a mismatch.
What proofs rest on is compared bit for bit. Operands come from a generator of their own, never from the global one.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .back_end import Gradients, Wanted

_ROUNDING = 2.0**-24
_TEMPERATURE = 30.0


class Case(NamedTuple):
    """One variant of a kernel on one device. The fields that a trial has no use for keep their defaults."""

    device: torch.device
    shape: tuple[int, int, int]
    """Rows, outputs and inputs."""
    masked: bool = False
    p: float | None = None
    terms: int = 1
    dtype: torch.dtype = torch.float32
    """Of log-sum-exp's factors."""
    wanted: Wanted = Wanted(x=True, weight=True)
    special_values: bool = False
    """Whether to include NaN, infinities and denormals. The exact trials then need eight rows and outputs."""

    def __str__(self) -> str:
        details = [str(self.device)]
        if self.p is not None:
            details.append(f"p = {self.p:g}")
        if self.terms > 1:
            details.append(f"{self.terms} ranks")
        if self.masked:
            details.append("masked")
        return ", ".join(details)


def _uniform(case: Case, seed: int, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(shape, generator=generator, dtype=torch.float32, device="cpu").to(case.device)


def _operands(case: Case) -> tuple[Tensor, Tensor, Tensor | None]:
    """Far from the origin, so that padding which leaks in shows. The first rows of both are coarse, and so tie."""
    rows, outputs, inputs = case.shape
    x, weight = _uniform(case, 0, rows, inputs), _uniform(case, 1, outputs, inputs)
    x[:4], weight[:16] = x[:4].round(), (2 * weight[:16]).round() / 2
    return x + 30, weight + 30, _uniform(case, 2, rows, inputs) < 0.7 if case.masked else None


def _exact_operands(case: Case) -> tuple[Tensor, Tensor, Tensor | None]:
    """Also a distance of 0, subtractions that round, and a largest term at each end of a row."""
    x, weight, mask = _operands(case)
    x[0] = weight[0]
    x[1, 0], x[2, -1] = 40, 20
    x[-1] = _uniform(case, 3, x.shape[1]) - 0.5
    weight[-1] = 1e-3 * _uniform(case, 4, x.shape[1])
    if case.special_values:
        x[3, 5], x[4, -1], weight[3, -2], weight[4, -1], weight[5, 0] = (
            math.nan,
            math.inf,
            math.nan,
            math.inf,
            -math.inf,
        )
        x[6], weight[6] = (x[6] - 30) * 1e-20 * 1e-20, (weight[6] - 30) * 1e-20 * 1e-20
    return x, weight, mask


def _radii(case: Case) -> Tensor:
    """Every other row is a point."""
    rows, _, inputs = case.shape
    radii = 0.3 * _uniform(case, 5, rows, inputs)
    radii[::2] = 0
    return radii


def _grad(case: Case) -> Tensor:
    return _uniform(case, 6, *case.shape[:2]) - 0.4


def _expect(what: str, ours: Tensor | None, right: Tensor, relative: float = 0, absolute: float = 0) -> None:
    """With no tolerance, they must be equal. NaN must meet NaN."""
    if ours is None or ours.shape != right.shape:
        raise FloatingPointError(f"{what} has the wrong shape")
    agrees = torch.isclose(ours.double(), right.double(), relative, absolute, equal_nan=True)
    if not agrees.all():
        error = float((ours.double() - right.double())[~agrees].abs().max())
        raise FloatingPointError(f"{what} is off by {error:.1e}")


def _expect_gradients(ours: Gradients, right: Gradients, share: float) -> None:
    for name, mine, true in zip(("the inputs' gradient", "the weights' gradient"), ours, right, strict=True):
        if true is not None:
            _expect(name, mine, true, absolute=share * float(true.abs().max()))


def _terms_at(argmax: Tensor, high: Tensor, low: Tensor, weight: Tensor) -> Tensor:
    """The terms that (rows, ranks, outputs) argmax points to. Of equal terms, a kernel may point to any."""
    if argmax.abs().max() > high.shape[1]:
        raise FloatingPointError("a place lies outside its row")
    at = (argmax.abs() - 1).clamp_min(0).long()
    rows = torch.arange(len(high), device=at.device)[:, None, None]
    w = weight[torch.arange(len(weight), device=at.device), at]
    return torch.where(argmax > 0, high[rows, at] - w, w - low[rows, at]).where(argmax != 0, 0)


def largest(kernel: Callable, case: Case) -> None:
    x, weight, mask = _exact_operands(case)
    (distance, argmax), (right, _) = kernel(x, weight, mask), reference.largest(x, weight, mask)
    _expect("the distance", distance, right)
    kept = x if mask is None else x.where(mask, math.nan)
    _expect("the term at a place", _terms_at(argmax[:, None], kept, kept, weight)[:, 0], right.where(right > 0, 0))


def bounds(kernel: Callable, case: Case) -> None:
    (x, weight, _), radii = _exact_operands(case), _radii(case)
    box = x - radii, x + radii
    ours, right = kernel(*box, weight), reference.bounds(*box, weight)
    _expect("the lower bound", ours[0], right[0])
    _expect("the upper bound", ours[1], right[1])


def ranked(kernel: Callable, case: Case) -> None:
    """Each rank's term must be exact. Their sum may round once for each term, in any order, as proofs allow for."""
    (x, weight, _), radii = _exact_operands(case), _radii(case)
    radii[1::4] *= -1  # a lower bound has the ends of its box swapped
    operands = x + radii, x - radii, weight
    coefficients = 0.5 + _uniform(case, 7, case.terms)
    (sums, argmax), (right_sums, right_argmax) = (
        kernel(*operands, coefficients),
        reference.ranked(*operands, coefficients),
    )
    terms = _terms_at(right_argmax, *operands)
    _expect("the term at a place", _terms_at(argmax, *operands), terms)
    inputs = argmax.abs().sort(1).values
    if ((inputs[:, 1:] == inputs[:, :-1]) & (inputs[:, 1:] > 0)).any():
        raise FloatingPointError("one input has two ranks")
    exact = (terms.double() * coefficients[:, None]).sum(1).where(~right_sums.isnan(), math.nan)
    _expect("the weighted sum", sums, exact, (case.terms + 1) * _ROUNDING, case.terms * 2.0**-149)
    only_last = torch.zeros_like(coefficients)
    only_last[-1] = 1
    _expect("the last rank", kernel(*operands, only_last)[0], reference.ranked(*operands, only_last)[0])


def scatter(kernel: Callable, case: Case) -> None:
    rows, outputs, inputs = case.shape
    argmax = ((2 * _uniform(case, 8, rows, outputs) - 1) * inputs).round().int()
    operands = _grad(case), argmax, inputs, case.wanted
    _expect_gradients(kernel(*operands), reference.scatter(*operands), 1e-5)


def _order(case: Case) -> float:
    assert case.p is not None
    return case.p


def forward(kernel: Callable, case: Case) -> None:
    (x, weight, mask), p = _operands(case), _order(case)
    right, _ = reference.forward(x.double(), weight.double(), mask, p)
    _expect("the distance", kernel(x, weight, mask, p)[0], right, relative=2e-5)


def backward(forward_kernel: Callable, kernel: Callable, case: Case) -> None:
    """It takes what its own forward pass saves, which has been checked and compiled by then."""
    (x, weight, mask), p, grad = _operands(case), _order(case), _grad(case)
    _, saved = forward_kernel(x, weight, mask, p)
    exact = x.double(), weight.double(), mask, p
    right = reference.backward(grad.double(), *exact, reference.forward(*exact)[1], case.wanted)
    _expect_gradients(kernel(grad, x, weight, mask, p, saved, case.wanted), right, 1e-4 + 2e-6 * p)


def decay_direction(kernel: Callable, case: Case) -> None:
    weight, p = 4 * _uniform(case, 9, *case.shape[1:]) - 2, _order(case)
    weight[0], weight[1, 1] = 0, 0
    _expect("the direction", kernel(weight, p), reference.decay_direction(weight.double(), p), 2e-4, 1e-6)


def exponentials(kernel: Callable, case: Case) -> None:
    rows, _, inputs = case.shape
    x = 5 * _uniform(case, 10, rows, inputs) - 2  # wide enough for some factors to fall under the floor
    for t in (_TEMPERATURE, -_TEMPERATURE):
        (factors, shifts), right = kernel(x, t, case.dtype), reference.exponentials(x.double(), t, torch.float64)
        _expect("a factor", factors, right[0], 2e-4 + torch.finfo(case.dtype).eps, 2 * math.exp(reference.FLOOR))
        _expect("a shift", shifts, right[1], absolute=1e-4)


def contract(kernel: Callable, case: Case) -> None:
    rows, _, inputs = case.shape
    factors, products = (_uniform(case, seed, rows, 2 * inputs).to(case.dtype) for seed in (11, 12))
    scale = factors.new_full((), -3, dtype=torch.float32)
    right = reference.contract(factors, products, scale.double())
    _expect("the gradient", kernel(factors, products, scale), right, absolute=1e-5)


def _lost(case: Case) -> Tensor:
    lost = _uniform(case, 13, *case.shape[:2]) < 0.3
    lost[0], lost[-1, -1] = False, True
    return lost


def smooth_entries(kernel: Callable, case: Case) -> None:
    (x, weight, mask), ours, right = _operands(case), _grad(case), _grad(case).double()
    kernel(x, weight, mask, _TEMPERATURE, _lost(case), ours)
    reference.smooth_entries(x.double(), weight.double(), mask, _TEMPERATURE, _lost(case), right)
    _expect("the distance", ours, right, relative=2e-5)


def smooth_slopes(kernel: Callable, case: Case) -> None:
    def added(function: Callable, dtype: torch.dtype) -> Gradients:
        x, weight, mask = _operands(case)
        grad_x = torch.full_like(x, 0.01, dtype=dtype) if case.wanted.x else None
        grad_weight = torch.full_like(weight, 0.01, dtype=dtype) if case.wanted.weight else None
        operands = _grad(case).to(dtype), x.to(dtype), weight.to(dtype), mask
        function(*operands, _TEMPERATURE, _lost(case), (grad_x, grad_weight))
        return grad_x, grad_weight

    _expect_gradients(added(kernel, torch.float32), added(reference.smooth_slopes, torch.float64), 2e-4)
