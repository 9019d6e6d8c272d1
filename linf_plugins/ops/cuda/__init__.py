"""The float32 GPU back end: lays operands out and launches the Triton kernels. It has never run on a GPU."""

from typing import Any

import torch
import triton
from torch import Tensor

from ..back_end import Gradients, Route, Saved, Wanted
from ..peak_scaling import MAX_WHOLE, distance_from, gain_from, scale_from
from ..reference import CEILING, FLOOR, product, scatter, smooth_entries, smooth_slopes
from . import kernels

__all__ = [
    "backward",
    "bounds",
    "contract",
    "exponentials",
    "forward",
    "largest",
    "product",
    "ranked",
    "scatter",
    "smooth_entries",
    "smooth_slopes",
]

ELEMENTWISE_TILE = {"ROWS": 8, "COLUMNS": 256}


def _launch(kernel: Any, result: Tensor, *args: Any, **kwargs: Any) -> None:
    """One program for each tile of `result`."""
    rows, columns = result.shape
    with torch.cuda.device_of(result):
        kernel[lambda meta: (triton.cdiv(rows, meta["ROWS"]) * triton.cdiv(columns, meta["COLUMNS"]),)](
            *args, rows=rows, columns=columns, **kwargs
        )


def _transposed(matrix: Tensor) -> Tensor:
    return matrix.T.contiguous()


def _ones_where(mask: Tensor | None, transposed: bool) -> Tensor | None:
    return None if mask is None else (mask.T if transposed else mask).float().contiguous()


def _exponent(exponent: float) -> tuple[float, int, int, bool]:
    whole = int(exponent) if exponent.is_integer() and exponent <= MAX_WHOLE else 0
    return exponent, whole, max(0, whole.bit_length() - 1), whole > 0


def _largest(x_t: Tensor, weight_t: Tensor, mask_t: Tensor | None) -> tuple[Tensor, Tensor]:
    peaks = x_t.new_empty(x_t.shape[1], weight_t.shape[1])
    places = torch.empty_like(peaks, dtype=torch.int32)
    _launch(kernels.largest, peaks, x_t, weight_t, mask_t, peaks, places, depth=len(x_t))
    return peaks, places


def largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    return _largest(_transposed(x), _transposed(weight), _ones_where(mask, True))


def bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    nearest, farthest = (lower.new_empty(len(lower), len(weight)) for _ in range(2))
    _launch(kernels.bounds, nearest, *map(_transposed, (lower, upper, weight)), nearest, farthest, depth=lower.shape[1])
    return nearest, farthest


def ranked(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    terms, operands = len(coefficients), map(_transposed, (high, low, weight))
    sums = high.new_empty(len(high), len(weight))
    places = high.new_empty(len(high), terms, len(weight), dtype=torch.int32)
    _launch(kernels.ranked, sums, *operands, coefficients, terms, sums, places, depth=high.shape[1])
    return sums, places


def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    x_t, weight_t, mask_t = _transposed(x), _transposed(weight), _ones_where(mask, True)
    peak, places = _largest(x_t, weight_t, mask_t)
    total = torch.empty_like(peak)
    _launch(kernels.sum_powers, total, x_t, weight_t, mask_t, scale_from(peak), total, *_exponent(p), depth=len(x_t))
    return distance_from(peak, total, p), Saved(Route.OWN_PEAK, peak, total, places.long())


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
) -> Gradients:
    x, weight = x.contiguous(), weight.contiguous()
    scale, gain = scale_from(saved.divisor), gain_from(grad, saved.total, p)
    grad_x, grad_weight = torch.empty_like(x), torch.empty_like(weight)
    for result, *operands in (
        (grad_x, x, weight, None, _transposed(scale), _transposed(gain)),
        (grad_weight, weight, x, _ones_where(mask, False), scale, gain),
    ):
        _launch(kernels.sum_slopes, result, *operands, result, *_exponent(p - 1), depth=len(operands[1]))  # type: ignore[arg-type]
    return grad_x if mask is None else grad_x.where(mask, 0), grad_weight


def exponentials(x: Tensor, t: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    peaks, factors = torch.linalg.vector_norm(x, torch.inf, dim=1), x.new_empty(len(x), 2 * x.shape[1], dtype=dtype)
    _launch(kernels.exponentials, x, x.contiguous(), peaks, factors, t, CEILING, FLOOR, **ELEMENTWISE_TILE)
    return factors, abs(t) * peaks - CEILING


def contract(factors: Tensor, products: Tensor, scale: Tensor) -> Tensor:
    result = scale.new_empty(len(factors), factors.shape[1] // 2)
    _launch(kernels.contract, result, factors, products.contiguous(), scale, result, **ELEMENTWISE_TILE)
    return result
