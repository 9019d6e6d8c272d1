"""The steps around a finite-p kernel, which sums (|x − w| / peak)^p and so cannot overflow."""

import torch
from torch import Tensor

MAX_WHOLE = 4096
"""Above this p, repeated squaring loses more precision than exp2 and log2 do."""


def scale_from(peak: Tensor) -> Tensor:
    return peak.clamp_min(torch.finfo(peak.dtype).tiny).reciprocal_()


def distance_from(peak: Tensor, total: Tensor, p: float) -> Tensor:
    # The largest term is 1 but for rounding, unless it is denormal or infinite. fmax also discards the latter's NaN.
    return total.log().div_(p).exp_().fmax(total.new_ones(())).mul_(peak)


def gain_from(grad: Tensor, total: Tensor, p: float) -> Tensor:
    """What multiplies sign(x − w) · (|x − w| / peak)^(p − 1) in the gradient."""
    return total.clamp_min(1e-30).log_().mul_(1 / p - 1).exp_().mul_(grad)
