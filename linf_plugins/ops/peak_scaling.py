"""The steps around a finite-p kernel, which sums (|x − w| / peak)^p and so cannot overflow."""

import torch
from torch import Tensor

MAX_WHOLE = 4096
"""Above this p, repeated squaring loses more precision than exp2 and log2 do."""


def power_(base: Tensor, exponent: float) -> Tensor:
    """In place. On a CPU it takes half the time of `pow`, or of `log` and `exp`."""
    return base.log2_().mul_(exponent).exp2_()


def scale_from(peak: Tensor) -> Tensor:
    return peak.clamp_min(torch.finfo(peak.dtype).tiny).reciprocal_()


def distance_from(peak: Tensor, total: Tensor, p: float) -> Tensor:
    # The largest term is 1 but for rounding, unless it is denormal or infinite. The latter gives NaN.
    return power_(total.clone(), 1 / p).nan_to_num_(1.0).clamp_min_(1).mul_(peak)


def gain_from(grad: Tensor, total: Tensor, p: float) -> Tensor:
    """What multiplies sign(x − w) · (|x − w| / peak)^(p − 1) in the gradient."""
    return power_(total.clamp_min(1e-30), 1 / p - 1).mul_(grad)
