"""The CPU backend: Numba kernels for float32.

Each module holds some kernels and the functions that launch them. A launcher is guarded by a first-use check, whose
case must include everything that selects the code that Numba compiles. This module chooses between the two ℓp routes.
"""

import math

from torch import Tensor

from .. import reference
from ..backend import Gradients, NeedsGrad, Route, Saved
from . import any_p, small_p
from .arrays import all_finite, is_thin
from .compiler import STRIP
from .decay import decay_direction
from .linf import linf_backward, linf_bounds, linf_forward
from .log_sum_exp import lse_contract, lse_factors, lse_repair_backward, lse_repair_forward, matmul
from .sortnet import sorted_forward

__all__ = [
    "NAME",
    "REPAIRS_ON_DEVICE",
    "decay_direction",
    "linf_backward",
    "linf_bounds",
    "linf_forward",
    "lp_backward",
    "lp_forward",
    "lse_contract",
    "lse_factors",
    "lse_repair_backward",
    "lse_repair_forward",
    "matmul",
    "sorted_forward",
]

NAME = "Numba"
REPAIRS_ON_DEVICE = False

_MIN_SKIPPING_P = 12
"""Below this p nearly every input is active (see `any_p`), so looking for inputs to skip wastes time."""
_MAX_ACTIVE_FRACTION = 0.4
"""If at most this fraction of the terms is active, `any_p` is faster than `small_p`."""
_SAMPLED_OUTPUTS = 64


def _few_inputs_are_active(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> bool:
    """Estimate from one strip of rows and a sample of the neurons whether `any_p` would skip most terms."""
    if p < _MIN_SKIPPING_P or is_thin(x, weight):
        return False
    x = x[:STRIP]
    weight = weight[:: math.ceil(len(weight) / _SAMPLED_OUTPUTS)]
    mask = None if mask is None else mask[:STRIP]
    peaks, _ = linf_forward(x, weight, mask)
    return any_p.active_fraction(x, weight, mask, p, peaks) <= _MAX_ACTIVE_FRACTION


def lp_forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    if not all_finite(x, weight):
        return reference.lp_forward(x, weight, mask, p)
    if small_p.supports(p) and not _few_inputs_are_active(x, weight, mask, p):
        result = small_p.lp_forward(x, weight, mask, p)
        if result is not None:
            return result
    return any_p.lp_forward(x, weight, mask, p)


def lp_backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, needs: NeedsGrad
) -> Gradients:
    launch = small_p.lp_backward if saved.route is Route.UNIFORM_SCALED else any_p.lp_backward
    return launch(grad, x, weight, mask, p, saved, needs)
