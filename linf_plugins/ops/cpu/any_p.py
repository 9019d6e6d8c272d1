"""Any finite p: each entry is scaled by its largest term, and the kernels visit the inputs that count."""

import math

import torch
from torch import Tensor

from ..back_end import Gradients, Route, Saved, Wanted
from ..peak_scaling import MAX_WHOLE, distance_from, gain_from, scale_from
from . import any_p_kernels
from .buffers import cropped, empty, padded, zeros
from .power import Power
from .target import LINE, STRIP, Matrix
from .team import thread_count


def cutoff(p: float, inputs: int) -> float:
    """All terms below this share of the largest add up to less than e^−17 of a distance.

    Of its gradient they make up less than p · e^−17, which is what the rounding of one difference costs there.
    """
    return math.exp(-(17 + math.log(max(1, inputs / p))) / (p - 1)) if p > 1 else 0.0


def _power(p: float, inputs: int) -> Power:
    return int(p) if p.is_integer() and p <= MAX_WHOLE else p, cutoff(p, inputs)


def _stacked(matrix: Tensor, unit: int) -> Tensor:
    """(strips, STRIP, columns). Zeros pad the columns to a multiple of `unit`, and the rows to whole strips."""
    return torch.from_numpy(padded(matrix, STRIP, unit)).unflatten(0, (-1, STRIP))


def _transposed_each(stack: Matrix) -> Matrix:
    count, rows, columns = stack.shape
    if rows % 8 or columns % 8:
        return torch.from_numpy(stack).mT.contiguous().flatten(0, 1).numpy()
    result = empty(count * columns, rows)
    any_p_kernels.transpose_each(thread_count(), stack, result.reshape(count, columns, rows))
    return result


def _in_strips(matrix: Tensor, unit: int = 1) -> Matrix:
    """Zeros pad the columns to a multiple of `unit`."""
    return _transposed_each(_stacked(matrix, unit).numpy())


def _from_strips(strips: Matrix, rows: int, columns: int) -> Tensor:
    return cropped(_transposed_each(strips.reshape(math.ceil(rows / STRIP), -1, STRIP)), rows, columns)


def _with_whole_strips(matrix: Tensor) -> Tensor:
    """Extra rows repeat the last, and so change no range."""
    missing = -len(matrix) % STRIP
    return torch.cat([matrix, matrix[-1:].expand(missing, -1)]) if missing else matrix


def _ranges(x: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each input's highest and lowest value in each strip."""
    high, low = (x, x) if mask is None else (x.where(mask, -math.inf), x.where(mask, math.inf))
    return _stacked(high, LINE).amax(1), _stacked(low, LINE).amin(1)


def _least_in_strips(entries: Tensor) -> Tensor:
    """(strips, outputs)."""
    return _stacked(_with_whole_strips(entries), 1).amin(1)


def _layer(x: Tensor, weight: Tensor, mask: Tensor | None) -> any_p_kernels.Layer:
    x, mask = _with_whole_strips(x.detach()), None if mask is None else _with_whole_strips(mask)
    rows = _in_strips(x, LINE) if mask is None else (_in_strips(x * mask, LINE), _in_strips(-mask.float(), LINE))
    highs, lows = _ranges(x, mask)
    return rows, padded(weight, 1, LINE), highs.numpy(), lows.numpy()


def live_share(x: Tensor, weight: Tensor, mask: Tensor | None, p: float, peaks: Tensor) -> float:
    """The share of all pairs that the kernels would visit, given the ℓ∞ distances. It is meant for a small sample."""
    highs, lows = _ranges(_with_whole_strips(x), None if mask is None else _with_whole_strips(mask))
    ws, least = torch.from_numpy(padded(weight, 1, LINE)), _least_in_strips(peaks)
    reach = torch.maximum(highs[:, None] - ws, ws - lows[:, None])
    return int((reach > least[..., None] * cutoff(p, x.shape[1])).count_nonzero()) / reach.numel()


def forward(x: Tensor, weight: Tensor, mask: Tensor | None, p: float) -> tuple[Tensor, Saved]:
    layer, strips, threads = _layer(x, weight, mask), math.ceil(len(x) / STRIP), thread_count()
    peaks, floors = empty(strips * len(weight), STRIP), empty(strips, len(weight))
    any_p_kernels.find_peaks(threads, layer, peaks, floors)
    floors *= cutoff(p, x.shape[1])
    scales, sums = scale_from(torch.from_numpy(peaks)).numpy(), zeros(*peaks.shape)
    any_p_kernels.sum_powers(threads, layer, floors, scales, _power(p, x.shape[1]), sums)
    peak, total = (_from_strips(strips, len(x), len(weight)) for strips in (peaks, sums))
    return distance_from(peak, total, p), Saved(Route.OWN_PEAK, peak, total, torch.zeros_like(peak, dtype=torch.int64))


def backward(
    grad: Tensor, x: Tensor, weight: Tensor, mask: Tensor | None, p: float, saved: Saved, wanted: Wanted
) -> Gradients:
    layer, peak = _layer(x, weight, mask), saved.divisor
    floors = _least_in_strips(peak).mul_(cutoff(p, x.shape[1])).numpy()
    entries = map(_in_strips, (scale_from(peak), gain_from(grad, saved.total, p)))
    threads = thread_count()
    width = LINE * math.ceil(x.shape[1] / (LINE * threads))
    grad_x = zeros(layer[2].size if wanted.x else 0, STRIP)
    slabs = zeros(threads * len(weight), width).reshape(threads, -1, width)
    any_p_kernels.sum_slopes(threads, layer, floors, *entries, _power(p, x.shape[1]), grad_x, slabs)
    grad_weight = torch.from_numpy(slabs).transpose(0, 1).flatten(1).numpy()
    return _from_strips(grad_x, *x.shape) if wanted.x else None, cropped(grad_weight, *weight.shape)
