"""The distance operator of pruned nets, in which each neuron keeps only some of its terms.

A dense neuron computes ‖x − w‖∞, the largest of the terms xᵢ − wᵢ and wᵢ − xᵢ. A sparse neuron computes

    max(0, its remaining terms) + bias.

The functions named `reference_...` are plain PyTorch. They run on any device, and the CPU kernels are checked against
them at first use.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..utils.errors import UsageError
from .checks import Case, expect, uniform
from .lp import is_infinite
from .operands import cpu_kernels_available

MAX_VALUES_IN_MEMORY = 1 << 22


class Terms(NamedTuple):
    """The terms of a sparse layer, listed neuron by neuron."""

    counts: Tensor
    """Shape (neurons, 2): the number of terms x − w of each neuron, and the number of terms w − x that follow them."""
    indices: Tensor
    """The input that each term reads."""
    weight: Tensor
    """The w of each term."""

    def neurons_and_signs(self) -> tuple[Tensor, Tensor]:
        """Return the neuron of each term, and the sign of x in it."""
        segments = torch.repeat_interleave(self.counts.flatten().long(), output_size=len(self.indices))
        return segments // 2, 1 - 2 * (segments % 2)

    def select(self, keep: Tensor) -> "Terms":
        """Return the terms for which the boolean tensor `keep` is True."""
        neurons, signs = self.neurons_and_signs()
        segments = 2 * neurons + (signs < 0)
        counts = segments[keep].bincount(minlength=self.counts.numel())
        return Terms(counts.view(-1, 2).to(self.counts.dtype), self.indices[keep], self.weight[keep])

    @classmethod
    def from_matrix(cls, weight: Tensor, keep: Tensor | None = None) -> "Terms":
        """Return the terms of a dense layer that are marked in `keep`, of shape (neurons, 2, inputs), or all terms."""
        if keep is None:
            keep = weight.new_ones(len(weight), 2, weight.shape[1], dtype=torch.bool)
        neurons, _, indices = keep.nonzero(as_tuple=True)
        return cls(keep.sum(2).int(), indices.int(), weight.detach()[neurons, indices])


def check_terms(terms: Terms, inputs: int) -> None:
    """Raise `UsageError` unless every term belongs to one neuron and reads one of the `inputs`."""
    if terms.counts.is_floating_point() or terms.indices.is_floating_point():
        raise UsageError("a sparse layer is damaged: its counts and indices must be integers")
    # NumPy has less overhead than torch, and this runs before every kernel launch.
    counts = terms.counts.cpu().numpy()
    indices = terms.indices.cpu().numpy()
    total = indices.size
    if counts.ndim != 2 or counts.shape[1] != 2 or indices.shape != (total,) or terms.weight.shape != (total,):
        raise UsageError("a sparse layer is damaged: it must have two counts per neuron, and one index per weight")
    if counts.min(initial=0) < 0 or counts.max(initial=0) > total or counts.sum() != total:
        raise UsageError(f"a sparse layer is damaged: its counts do not add up to its {total:,} terms")
    if indices.min(initial=0) < 0 or indices.max(initial=0) >= inputs:
        raise UsageError(f"a sparse layer is damaged: an index lies outside its {inputs:,} inputs")


def _chunks(terms: Terms, *matrices: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Split matrices by rows, so that the values of all terms fit in bounded memory."""
    rows = max(1, MAX_VALUES_IN_MEMORY // max(1, len(terms.indices)))
    return zip(*(matrix.split(rows) for matrix in matrices), strict=True)


def _term_values(high: Tensor, low: Tensor, terms: Terms) -> tuple[Tensor, Tensor]:
    """Return high − w or w − low for each term, and each neuron's largest value. Neither is below 0."""
    neurons, signs = terms.neurons_and_signs()
    indices = terms.indices.long()
    values = torch.where(signs > 0, high[:, indices] - terms.weight, terms.weight - low[:, indices]).clamp_min(0)
    largest = values.new_zeros(len(values), len(terms.counts))
    return values, largest.scatter_reduce(1, neurons.expand_as(values), values, "amax")


def _powers(x: Tensor, terms: Terms, p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return each term's (value / largest)^(p − 1), and each neuron's largest value and sum of (value / largest)^p."""
    neurons, _ = terms.neurons_and_signs()
    values, largest = _term_values(x, x, terms)
    ratios = (values / largest[:, neurons]).where(values > 0, 0)
    powers = ratios.pow(p - 1).where(values > 0, 0)
    totals = torch.zeros_like(largest).index_add(1, neurons, powers * ratios)
    return powers, largest, totals.clamp_min(1)


def _spread_nan(output: Tensor, *inputs: Tensor) -> Tensor:
    """As in a dense layer, one NaN in an input makes all its outputs NaN, even if no term reads it."""
    for x in inputs:
        output = output.masked_fill(x.isnan().any(1, keepdim=True), math.nan)
    return output


def reference_distance(x: Tensor, terms: Terms, bias: Tensor, p: float) -> Tensor:
    """Return the ℓp norm of each neuron's positive terms, plus its bias."""
    outputs = []
    for (rows,) in _chunks(terms, x):
        if p == math.inf:
            outputs.append(_term_values(rows, rows, terms)[1])
        else:
            _, largest, totals = _powers(rows, terms, p)
            outputs.append(largest * totals.pow(1 / p))
    return _spread_nan(torch.cat(outputs) + bias, x)


def reference_gradients(grad: Tensor, x: Tensor, terms: Terms, p: float) -> tuple[Tensor, Tensor]:
    """Return the gradients of `reference_distance` for x and the weights. At p = ∞, tied terms share equally."""
    neurons, signs = terms.neurons_and_signs()
    grad_x = []
    grad_weight = torch.zeros_like(terms.weight)
    for grad_rows, rows in _chunks(terms, grad, x):
        powers, _, totals = _powers(rows, terms, p)
        slopes = signs * powers * (grad_rows * totals.pow(1 / p - 1))[:, neurons]
        grad_x.append(torch.zeros_like(rows).index_add(1, terms.indices.long(), slopes))
        grad_weight -= slopes.sum(0)
    return torch.cat(grad_x), grad_weight


def reference_bounds(lower: Tensor, upper: Tensor, terms: Terms, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the least and greatest output over a box."""
    chunks = list(_chunks(terms, lower, upper))
    least = torch.cat([_term_values(low, high, terms)[1] for low, high in chunks])
    greatest = torch.cat([_term_values(high, low, terms)[1] for low, high in chunks])
    return _spread_nan(least + bias, lower, upper), _spread_nan(greatest + bias, lower, upper)


def reference_exact(corners: list[Tensor], terms: Terms, bias: Tensor) -> list[Tensor]:
    """Return the output at one point, or its bounds over the box between two corners."""
    if len(corners) == 1:
        return [reference_distance(corners[0], terms, bias, math.inf)]
    return list(reference_bounds(corners[0], corners[1], terms, bias))


def _operands_for(case: Case) -> tuple[Tensor, Terms, Tensor]:
    """Return operands with ties, rounded subtractions, a neuron without terms and a neuron with all of them."""
    rows, outputs, inputs = case.shape
    x = uniform(0, rows, inputs) * 3 - 1
    weight = uniform(1, outputs, inputs)
    x[0] = x[0].round()
    weight[:4] = weight[:4].round()
    keep = uniform(2, outputs, 2, inputs) < 0.1
    keep[0] = True
    keep[-2] = False
    terms = Terms.from_matrix(weight, keep)
    return x, terms._replace(indices=terms.indices.to(case.dtype)), uniform(3, outputs) - 2


def check_exact(kernel: Callable[..., list[Tensor]], case: Case) -> None:
    """Compare the kernel for outputs and bounds with the reference, bit for bit, special values included."""
    x, terms, bias = _operands_for(case)
    x[1, :3] = torch.tensor([math.inf, -math.inf, 1e-40], device=x.device)
    x[2, -1] = math.nan
    upper = x + uniform(4, *x.shape)
    upper[-1, 0] = math.nan
    for corners in ([x], [x, upper]):
        for actual, expected in zip(kernel(corners, terms, bias), reference_exact(corners, terms, bias), strict=True):
            expect("a sparse distance", actual, expected)


def check_relaxed(kernel: Callable[..., Tensor], case: Case) -> None:
    """Compare the kernel for finite p with the reference."""
    x, terms, bias = _operands_for(case)
    for p in (1.0, 8.5, 300.0):
        expect("a sparse ℓp distance", kernel(x, terms, bias, p), reference_distance(x, terms, bias, p), 1e-4, 1e-4)


def check_gradients(kernel: Callable[..., tuple[Tensor, Tensor]], case: Case) -> None:
    """Compare the kernel for gradients with the reference."""
    x, terms, bias = _operands_for(case)
    grad = uniform(5, len(x), len(bias)) - 0.4
    for p in (1.0, 8.5, 300.0, math.inf):
        for actual, expected in zip(kernel(grad, x, terms, p), reference_gradients(grad, x, terms, p), strict=True):
            expect("a sparse gradient", actual, expected, 1e-3, 1e-3)


@cache
def load_kernels() -> ModuleType | None:
    """Import the CPU kernels, or return None if Numba is unavailable."""
    if not cpu_kernels_available():
        return None
    from .cpu import sparse

    return sparse


def _kernels_for(x: Tensor, terms: Terms) -> ModuleType | None:
    """Return the CPU kernels if they accept these operands."""
    if not x.is_cpu:
        return None
    check_terms(terms, x.shape[1])  # The kernels do not check bounds, and buffers can be changed in place.
    is_float32 = x.dtype == terms.weight.dtype == torch.float32
    if not (is_float32 and len(x) and len(terms.indices) and math.isfinite(terms.weight.sum())):
        return None
    return load_kernels()


@torch.library.custom_op("linf_plugins::sparse_distance", mutates_args=())
def _distance(x: Tensor, counts: Tensor, indices: Tensor, weight: Tensor, bias: Tensor, p: Tensor | None) -> Tensor:
    terms = Terms(counts, indices, weight)
    order = _order(p, x)
    kernels = _kernels_for(x, terms)
    if kernels and order == math.inf:
        return kernels.exact([x], terms, bias)[0]
    if kernels and math.isfinite(x.sum()):
        return kernels.relaxed(x, terms, bias, order)
    return reference_distance(x, terms, bias, order)


@torch.library.custom_op("linf_plugins::sparse_distance_backward", mutates_args=())
def _gradients(
    grad: Tensor, x: Tensor, counts: Tensor, indices: Tensor, weight: Tensor, p: Tensor | None
) -> tuple[Tensor, Tensor]:
    terms = Terms(counts, indices, weight)
    kernels = _kernels_for(x, terms)
    if kernels and math.isfinite(x.sum()):
        return kernels.gradients(grad, x, terms, _order(p, x))
    return reference_gradients(grad, x, terms, _order(p, x))


@torch.library.custom_op("linf_plugins::sparse_distance_bounds", mutates_args=())
def _bounds(
    lower: Tensor, upper: Tensor, counts: Tensor, indices: Tensor, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    terms = Terms(counts, indices, weight)
    kernels = _kernels_for(lower, terms)
    if kernels:
        least, greatest = kernels.exact([lower, upper], terms, bias)
        return least, greatest
    return reference_bounds(lower, upper, terms, bias)


def _order(p: Tensor | None, x: Tensor) -> float:
    return math.inf if p is None or is_infinite(float(p), x.dtype) else float(p)


def _empty_output(x: Tensor, counts: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], counts.shape[0])


def _save_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    x, counts, indices, weight, _, p = inputs
    ctx.save_for_backward(x, counts, indices, weight, p)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_weight = _gradients(grad, *ctx.saved_tensors)
    return grad_x, None, None, grad_weight, grad.sum(0), None


_distance.register_fake(lambda x, counts, *_: _empty_output(x, counts))
_distance.register_autograd(_backward, setup_context=_save_operands)
_gradients.register_fake(lambda grad, x, counts, indices, weight, p: (x.new_empty(x.shape), torch.empty_like(weight)))
_bounds.register_fake(lambda lower, upper, counts, *_: (_empty_output(lower, counts), _empty_output(lower, counts)))


def sparse_distance(x: Tensor, terms: Terms, bias: Tensor, p: float | Tensor = math.inf) -> Tensor:
    """Return max(0, terms) + bias for a (batch, inputs) tensor. A finite p takes the ℓp norm of the positive terms."""
    dtype = torch.promote_types(x.dtype, terms.weight.dtype)
    working = torch.promote_types(dtype, torch.float32)
    order = None
    if isinstance(p, Tensor) or p != math.inf:
        order = torch.as_tensor(p, dtype=torch.float64, device="cpu").detach()
    output = _distance(x.to(working), terms.counts, terms.indices, terms.weight.to(working), bias.to(working), order)
    return output.to(dtype)


def sparse_distance_bounds(lower: Tensor, upper: Tensor, terms: Terms, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return bounds on `sparse_distance` over the box `lower ≤ x ≤ upper`. They have no gradient.

    The corners go through the same rounded operations as x would, and rounding is monotone, so no error term is needed.
    """
    if lower.shape != upper.shape or not lower.dtype == upper.dtype == terms.weight.dtype:
        raise UsageError("the corners of a box must have the same shape, and the dtype of the weights")
    return _bounds(lower.detach(), upper.detach(), terms.counts, terms.indices, terms.weight.detach(), bias.detach())


def run_all_kernels() -> None:
    """Call each CPU kernel once, which runs its first-use check."""
    for rows in (4, 64):
        x, terms, bias = _operands_for(Case(torch.device("cpu"), (rows, 19, 29), dtype=torch.int16))
        sparse_distance_bounds(x, x, terms, bias)
    _gradients(sparse_distance(x, terms, bias, p=8), x, *terms, None)
