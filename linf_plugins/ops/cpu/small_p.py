"""Small whole p: one scale for all entries keeps the powers in range, and the unrolled kernels take them."""

import math

import torch
from torch import Tensor

from ..back_end import Gradients, Route, Saved, Wanted
from ..peak_scaling import power_
from . import small_p_kernels
from .buffers import cropped, empty, masked_rows, padded, zeros
from .target import LINE, PANEL, ROWS, Matrix
from .team import thread_count

_RANGE = 80
"""In bits. No term is above 2^80 and no sum below 2^−80, which leaves room for the gradients' own range."""


def takes(p: float) -> bool:
    return p.is_integer() and int(p) in small_p_kernels.EXPONENTS


def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved] | None:
    """None where no one scale suits all entries."""
    (x_low, x_high), (weight_low, weight_high) = (map(float, operand.aminmax()) for operand in (x, weight))
    widest = max(x_high - weight_low, weight_high - x_low)
    if not 2.0**-40 < widest < 2.0**40:
        return None
    unit = 2.0 ** math.ceil(math.log2(widest) - _RANGE / p)  # a power of two, so that scaling is exact
    ws, threads = padded(weight * (1 / unit), PANEL, LINE), thread_count()
    sums, panels = zeros(len(x) + -len(x) % ROWS, len(ws)), empty(threads, ws.shape[1] * PANEL)
    small_p_kernels.sum_powers(
        threads, masked_rows(x / unit, mask, ROWS, LINE), ws, int(p), sums, panels.reshape(threads, -1, PANEL)
    )
    total = cropped(sums, len(x), len(weight))
    least, greatest = map(float, total.aminmax())
    if not least >= 2.0**-_RANGE:
        return None
    # The root is taken of a number near 1, since float32 keeps too few digits of a large logarithm.
    middle = math.sqrt(least * greatest)
    distance = power_(total * (1 / middle), 1 / p).mul_(middle ** (1 / p) * unit)
    no_argmax = torch.zeros_like(total, dtype=torch.int64)
    return distance, Saved(Route.SHARED_UNIT, torch.full_like(total, unit), total, no_argmax)


def _with_whole_tiles(weight: Tensor) -> Tensor:
    """Extra rows repeat the last. Their gain is 0, but a row of zeros may lie so far away that its power overflows."""
    missing = -len(weight) % small_p_kernels.OUTPUTS
    return torch.cat([weight, weight[-1:].expand(missing, -1)]) if missing else weight


def _strips(matrix: Matrix, factor: float) -> Matrix:
    """The strips of columns, one under another. They are scaled in the same pass."""
    strips = empty(matrix.size // small_p_kernels.WIDTH, small_p_kernels.WIDTH)
    small_p_kernels.cut_strips(thread_count(), matrix, factor, strips)
    return strips


def _joined(strips: Matrix, rows: int, like: Tensor, factor: float) -> Tensor:
    whole = empty(rows, strips.size // rows)
    small_p_kernels.join_strips(thread_count(), strips, factor, whole)
    return cropped(whole, *like.shape)


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
) -> Gradients:
    unit, total = float(saved.divisor[0, 0]), saved.total
    size = max(float(grad.abs().max()), 1e-30)
    gain_t = padded(((grad / size).mul_(power_(total.clone(), 1 / p)).div_(total)).T, small_p_kernels.OUTPUTS, 1)
    rows = masked_rows(x, mask, 1, small_p_kernels.WIDTH)
    xs = (_strips(rows[0], 1 / unit), _strips(rows[1], 1.0)) if isinstance(rows, tuple) else _strips(rows, 1 / unit)
    ws = _strips(padded(_with_whole_tiles(weight), 1, small_p_kernels.WIDTH), 1 / unit)
    grad_x, grad_weight = zeros(len(ws) // len(gain_t) * len(x), small_p_kernels.WIDTH), zeros(*ws.shape)
    small_p_kernels.sum_slopes(thread_count(), xs, ws, gain_t, int(p), grad_x, grad_weight)
    return _joined(grad_x, len(x), x, size) if wanted.x else None, _joined(grad_weight, len(gain_t), weight, -size)
