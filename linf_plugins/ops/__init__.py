"""`torch.library` operators: a plain PyTorch reference beside the tuned back ends."""

from .decay import lp_decay_direction
from .log_sum_exp import lse_distance
from .lp import linf_distance_bounds, lp_distance
from .operands import denormals_flushed
from .orders import fast_order
from .ranked import sorted_distance, sorted_distance_bounds

__all__ = [
    "denormals_flushed",
    "fast_order",
    "linf_distance_bounds",
    "lp_decay_direction",
    "lp_distance",
    "lse_distance",
    "sorted_distance",
    "sorted_distance_bounds",
]
