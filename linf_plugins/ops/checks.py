"""Compare kernels with the reference on small, difficult operands.

`check_NAME` checks the backend function NAME, and raises `FloatingPointError` on a mismatch. Results that certificates
depend on must match bit for bit. The reference always runs on the CPU, so that a faulty device cannot hide its own
errors, and so that the device needs no float64.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .backend import MIN_LOG_FACTOR, Backend, Gradients, NeedsGrad

_UNIT_ROUNDOFF = 2.0**-24
_MIN_DENORMAL = 2.0**-149
_TEMPERATURE = 30.0
_CPU = torch.device("cpu")


class Case(NamedTuple):
    """One variant of a kernel on one device. A check ignores the fields that do not apply to it."""

    device: torch.device
    shape: tuple[int, int, int]
    """The numbers of rows, outputs and inputs."""
    masked: bool = False
    p: float = math.inf
    ranks: int = 1
    """The number of terms that SortNet sums."""
    dtype: torch.dtype = torch.float32
    """The dtype of the log-sum-exp factors."""
    needs: NeedsGrad = NeedsGrad(x=True, weight=True)
    special_values: bool = False
    """Whether the bit-exact checks include NaN, infinities and denormals. This needs eight rows and eight outputs."""

    def __str__(self) -> str:
        details = [str(self.device)]
        if self.p < math.inf:
            details.append(f"p = {self.p:g}")
        if self.ranks > 1:
            details.append(f"{self.ranks} ranks")
        if self.masked:
            details.append("masked")
        return ", ".join(details)


Check = Callable[[Callable, Case], None]
"""Runs a kernel on a case, and raises if the result is wrong."""


def uniform(seed: int, *shape: int) -> Tensor:
    """Return a CPU tensor of uniform random numbers, without touching the global generator."""
    return torch.rand(shape, generator=torch.Generator(_CPU).manual_seed(seed), dtype=torch.float32, device=_CPU)


def _move(device: torch.device, *values: object) -> list:
    return [value.to(device) if isinstance(value, Tensor) else value for value in values]


def _run(kernel: Callable, case: Case, *args: object) -> list:
    """Call a kernel on the case's device, and return a list of its results on the CPU."""
    results = kernel(*_move(case.device, *args))
    return [results.cpu()] if isinstance(results, Tensor) else _move(_CPU, *results)


def _operands(case: Case) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `x`, `weight` and `mask`. The values are far from 0, so zero padding that leaks in changes the result."""
    rows, outputs, inputs = case.shape
    x = uniform(0, rows, inputs)
    weight = uniform(1, outputs, inputs)
    # Coarse values in the first rows produce ties.
    x[:4] = x[:4].round()
    weight[:16] = (2 * weight[:16]).round() / 2
    mask = uniform(2, rows, inputs) < 0.7 if case.masked else None
    return x + 30, weight + 30, mask


def exact_operands(case: Case) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return `x`, `weight` and `mask` with the edge cases that a bit-exact kernel must handle."""
    x, weight, mask = _operands(case)
    x[0] = weight[0]  # a distance of 0
    x[1, 0] = 40  # the largest term is the first
    x[2, -1] = 20  # the largest term is the last
    # Operands of different magnitudes make the subtractions round.
    x[-1] = uniform(3, x.shape[1]) - 0.5
    weight[-1] = 1e-3 * uniform(4, x.shape[1])
    if case.special_values:
        x[3, 5] = weight[3, -2] = math.nan
        x[4, -1] = weight[4, -1] = math.inf
        weight[5, 0] = -math.inf
        x[6] = (x[6] - 30) * 1e-20 * 1e-20
        weight[6] = (weight[6] - 30) * 1e-20 * 1e-20
    return x, weight, mask


def _radii(case: Case) -> Tensor:
    """Return the half-widths of a box. In every other row they are 0."""
    rows, _, inputs = case.shape
    radii = 0.3 * uniform(5, rows, inputs)
    radii[::2] = 0
    return radii


def _grad(case: Case) -> Tensor:
    return uniform(6, *case.shape[:2]) - 0.4


def _underflowed(case: Case) -> Tensor:
    flags = uniform(13, *case.shape[:2]) < 0.3
    flags[0] = False
    flags[-1, -1] = True
    return flags


def expect(what: str, actual: Tensor | None, expected: Tensor, rtol: float = 0, atol: float = 0) -> None:
    """Raise `FloatingPointError` unless two tensors match. By default they must be equal, with NaN matching NaN."""
    if actual is None or actual.shape != expected.shape:
        raise FloatingPointError(f"{what} has the wrong shape")
    actual = actual.cpu().double()
    matches = torch.isclose(actual, expected.double(), rtol, atol, equal_nan=True)
    if not matches.all():
        error = float((actual - expected.double())[~matches].abs().max())
        raise FloatingPointError(f"{what} is off by {error:.1e}")


def _expect_gradients(actual: Gradients | list, expected: Gradients, tolerance: float) -> None:
    """Compare two pairs of gradients. The tolerance is relative to the largest element of each."""
    names = ("the gradient of the inputs", "the gradient of the weights")
    for name, gradient, expected_gradient in zip(names, actual, expected, strict=True):
        if expected_gradient is not None:
            expect(name, gradient, expected_gradient, atol=tolerance * float(expected_gradient.abs().max()))


def _terms_at(argmax: Tensor, high: Tensor, low: Tensor, weight: Tensor) -> Tensor:
    """Return the terms that a (rows, ranks, outputs) argmax selects.

    The checks compare these and not the indices, because a kernel may select any one of several equal terms.
    """
    if argmax.abs().max() > high.shape[1]:
        raise FloatingPointError("an argmax is out of range")
    index = (argmax.abs() - 1).clamp_min(0).long()
    rows = torch.arange(len(high), device=_CPU)[:, None, None]
    w = weight[torch.arange(len(weight), device=_CPU), index]
    return torch.where(argmax > 0, high[rows, index] - w, w - low[rows, index]).where(argmax != 0, 0)


def check_linf_forward(kernel: Callable, case: Case) -> None:
    x, weight, mask = exact_operands(case)
    distance, argmax = _run(kernel, case, x, weight, mask)
    expected, _ = reference.linf_forward(x, weight, mask)
    expect("the distance", distance, expected)
    unmasked = x if mask is None else x.where(mask, math.nan)
    selected = _terms_at(argmax[:, None], unmasked, unmasked, weight)[:, 0]
    expect("the term at an argmax", selected, expected.where(expected > 0, 0))


def check_linf_backward(kernel: Callable, case: Case) -> None:
    rows, outputs, inputs = case.shape
    argmax = ((2 * uniform(8, rows, outputs) - 1) * inputs).round().int()
    args = (_grad(case), argmax, inputs, case.needs)
    _expect_gradients(_run(kernel, case, *args), reference.linf_backward(*args), 1e-5)


def check_linf_bounds(kernel: Callable, case: Case) -> None:
    x, weight, _ = exact_operands(case)
    radii = _radii(case)
    nearest, farthest = _run(kernel, case, x - radii, x + radii, weight)
    expected_nearest, expected_farthest = reference.linf_bounds(x - radii, x + radii, weight)
    expect("the lower bound", nearest, expected_nearest)
    expect("the upper bound", farthest, expected_farthest)


def check_sorted_forward(kernel: Callable, case: Case) -> None:
    """Require the exact term at each rank. The sum may round once per term, in any order, as certificates allow."""
    x, weight, _ = exact_operands(case)
    radii = _radii(case)
    radii[1::4] *= -1  # a lower bound swaps the corners of its box
    operands = (x + radii, x - radii, weight)
    coefficients = 0.5 + uniform(7, case.ranks)
    sums, argmax = _run(kernel, case, *operands, coefficients)
    expected_sums, expected_argmax = reference.sorted_forward(*operands, coefficients)
    terms = _terms_at(expected_argmax, *operands)
    expect("the term at an argmax", _terms_at(argmax, *operands), terms)

    indices = argmax.abs().sort(1).values
    if ((indices[:, 1:] == indices[:, :-1]) & (indices[:, 1:] > 0)).any():
        raise FloatingPointError("one input is selected for two ranks")

    exact = (terms.double() * coefficients[:, None]).sum(1).where(~expected_sums.isnan(), math.nan)
    expect("the weighted sum", sums, exact, rtol=(case.ranks + 1) * _UNIT_ROUNDOFF, atol=case.ranks * _MIN_DENORMAL)

    last_only = torch.zeros_like(coefficients)
    last_only[-1] = 1
    last_term, _ = _run(kernel, case, *operands, last_only)
    expect("the last rank", last_term, reference.sorted_forward(*operands, last_only)[0])


def check_lp_forward(kernel: Callable, case: Case) -> None:
    x, weight, mask = _operands(case)
    distance, _ = _run(kernel, case, x, weight, mask, case.p)
    expected, _ = reference.lp_forward(x.double(), weight.double(), mask, case.p)
    expect("the distance", distance, expected, rtol=2e-5)


def check_lp_backward(forward_kernel: Callable, kernel: Callable, case: Case) -> None:
    """Check a backward kernel on the state that its own forward kernel saves."""
    x, weight, mask = _operands(case)
    grad = _grad(case)
    _, saved = _run(forward_kernel, case, x, weight, mask, case.p)
    gradients = _run(kernel, case, grad, x, weight, mask, case.p, saved, case.needs)
    exact_args = (x.double(), weight.double(), mask, case.p)
    _, exact_saved = reference.lp_forward(*exact_args)
    expected = reference.lp_backward(grad.double(), *exact_args, exact_saved, case.needs)
    _expect_gradients(gradients, expected, 1e-4 + 2e-6 * case.p)


def check_decay_direction(kernel: Callable, case: Case) -> None:
    weight = 4 * uniform(9, *case.shape[1:]) - 2
    weight[0] = 0
    weight[1, 1] = 0
    (direction,) = _run(kernel, case, weight, case.p)
    expect("the direction", direction, reference.decay_direction(weight.double(), case.p), rtol=2e-4, atol=1e-6)


def check_lse_factors(kernel: Callable, case: Case) -> None:
    rows, _, inputs = case.shape
    x = 5 * uniform(10, rows, inputs) - 2  # the range is wide enough for some factors to be set to 0
    rtol = 2e-4 + torch.finfo(case.dtype).eps
    for t in (_TEMPERATURE, -_TEMPERATURE):
        factors, shifts = _run(kernel, case, x, t, case.dtype)
        expected_factors, expected_shifts = reference.lse_factors(x.double(), t, torch.float64)
        expect("a factor", factors, expected_factors, rtol=rtol, atol=2 * math.exp(MIN_LOG_FACTOR))
        expect("a shift", shifts, expected_shifts, atol=1e-4)


def check_matmul(kernel: Callable, case: Case) -> None:
    rows, outputs, inputs = case.shape
    left = uniform(14, rows, inputs).to(case.dtype)
    right = uniform(15, outputs, inputs).to(case.dtype).T
    (product,) = _run(kernel, case, left, right)
    rtol = 2e-3 + torch.finfo(case.dtype).eps  # the user may have enabled TF32
    expect("the product", product, reference.matmul(left.double(), right.double()), rtol=rtol)


def check_lse_contract(kernel: Callable, case: Case) -> None:
    rows, _, inputs = case.shape
    factors = uniform(11, rows, 2 * inputs).to(case.dtype)
    products = uniform(12, rows, 2 * inputs).to(case.dtype)
    scale = factors.new_full((), -3, dtype=torch.float32)
    (gradient,) = _run(kernel, case, factors, products, scale)
    expect("the gradient", gradient, reference.lse_contract(factors, products, scale.double()), atol=1e-5)


def check_lse_repair_forward(kernel: Callable, case: Case) -> None:
    x, weight, mask = _operands(case)
    distance = _grad(case).to(case.device)
    expected = _grad(case).double()
    kernel(*_move(case.device, x, weight, mask, _TEMPERATURE, _underflowed(case)), distance)
    reference.lse_repair_forward(x.double(), weight.double(), mask, _TEMPERATURE, _underflowed(case), expected)
    expect("the distance", distance, expected, rtol=2e-5)


def check_lse_repair_backward(kernel: Callable, case: Case) -> None:
    def accumulate(function: Callable, device: torch.device, dtype: torch.dtype) -> Gradients:
        x, weight, mask = _operands(case)
        grad_x = torch.full_like(x, 0.01, dtype=dtype).to(device) if case.needs.x else None
        grad_weight = torch.full_like(weight, 0.01, dtype=dtype).to(device) if case.needs.weight else None
        args = (_grad(case).to(dtype), x.to(dtype), weight.to(dtype), mask, _TEMPERATURE, _underflowed(case))
        function(*_move(device, *args), (grad_x, grad_weight))
        return grad_x, grad_weight

    gradients = accumulate(kernel, case.device, torch.float32)
    _expect_gradients(gradients, accumulate(reference.lse_repair_backward, _CPU, torch.float64), 2e-4)


def check_backend(backend: Backend, device: torch.device, bfloat16: bool) -> None:
    """Check every function of a backend, with the variants that training and certification use."""
    plain = Case(device, (67, 70, 208))
    masked = plain._replace(masked=True)
    dtypes = [torch.float32, torch.bfloat16] if bfloat16 else [torch.float32]
    lp_cases = [case._replace(p=p) for case in (plain, masked) for p in (8.0, 38.0, 38.5, 1000.0)]
    lse_cases = [plain._replace(dtype=dtype) for dtype in dtypes]
    checks: dict[str, tuple[Check, list[Case]]] = {
        "linf_forward": (check_linf_forward, [plain, masked]),
        "linf_backward": (check_linf_backward, [plain]),
        "linf_bounds": (check_linf_bounds, [plain]),
        "sorted_forward": (check_sorted_forward, [plain._replace(ranks=10)]),
        "lp_forward": (check_lp_forward, lp_cases),
        "lp_backward": (partial(check_lp_backward, backend.lp_forward), lp_cases),
        "decay_direction": (check_decay_direction, [plain, plain._replace(p=8.0)]),
        "lse_factors": (check_lse_factors, lse_cases),
        "matmul": (check_matmul, lse_cases),
        "lse_contract": (check_lse_contract, lse_cases),
        "lse_repair_forward": (check_lse_repair_forward, [plain, masked]),
        "lse_repair_backward": (check_lse_repair_backward, [plain, masked]),
    }
    for name, (check, cases) in checks.items():
        for case in cases:
            try:
                check(getattr(backend, name), case)
            except FloatingPointError as error:
                raise FloatingPointError(f"{name} failed on {case}: {error}") from error
