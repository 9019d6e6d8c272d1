"""The direction of ℓp weight decay (Zhang, Cai, Lu, He and Wang, ICML 2021)."""

import math

from torch import Tensor

from .lp import is_infinite
from .operands import as_rows, back_end_for


def lp_decay_direction(weight: Tensor, p: float) -> Tensor:
    """(|w| / ‖w‖p)^(p − 2) · w for each row w, which is the gradient of ½‖w‖p². It has no gradient itself.

    Args:
        weight: Weights, of shape (O, I).
        p: Any number from 1 to infinity. At 2 the result is `weight`. At infinity it keeps one largest weight of each
            row, and the rest are 0.

    Returns:
        A tensor like `weight`.

    Example:
        >>> lp_decay_direction(torch.tensor([[1.0, -3.0]]), p=float("inf"))
        tensor([[ 0., -3.]])
    """
    rows = as_rows(weight.detach(), weight)
    order = math.inf if is_infinite(p, rows.dtype) else float(p)
    return back_end_for(rows, 1).decay_direction(rows, order).to(weight.dtype)
