"""The direction of ℓp decay at a finite p. It takes each row alone, so it needs no pair kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .packing import aligned
from .power import TINY, real_power, signed_real_power
from .tiles import greater

_BLOCK = 1024


@triton.jit(do_not_specialize=["inputs"])
def decay_rows(weight: tl.tensor, result: tl.tensor, p: tl.tensor, inputs: tl.tensor, BLOCK: tl.constexpr) -> None:
    """peak · total^(2/p − 1) · sign(t) · |t|^(p − 1), with t = w / peak, peak = max |w| and total = Σ |t|^p."""
    row, lanes = tl.program_id(0).to(tl.int64) * inputs, tl.arange(0, BLOCK)
    peaks, totals = tl.full((BLOCK,), TINY, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, inputs, BLOCK):
        peaks = tl.maximum(peaks, tl.abs(tl.load(weight + row + start + lanes, start + lanes < inputs, 0.0)))
    peak = tl.max(peaks)
    scale = 1 / peak
    for start in range(0, inputs, BLOCK):
        totals += real_power(tl.abs(tl.load(weight + row + start + lanes, start + lanes < inputs, 0.0) * scale), p)
    gain = peak * real_power(greater(tl.sum(totals), 1e-30), 2 / p - 1)
    for start in range(0, inputs, BLOCK):
        t = tl.load(weight + row + start + lanes, start + lanes < inputs, 0.0) * scale
        tl.store(result + row + start + lanes, gain * signed_real_power(t, p - 1), start + lanes < inputs)


def decay_direction(weight: Tensor, p: float) -> Tensor:
    rows = aligned(weight)
    result = torch.empty_like(rows)
    launch(decay_rows, (len(rows),), rows, result, float(p), rows.shape[1], BLOCK=_BLOCK)
    return result
