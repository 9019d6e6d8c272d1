"""`torch.library` operators: a plain PyTorch reference beside the tuned back ends."""

from .log_sum_exp import lse_distance
from .lp import linf_distance_bounds, lp_distance
from .operands import denormals_flushed
from .ranked import sorted_distance, sorted_distance_bounds

__all__ = [
    "denormals_flushed",
    "linf_distance_bounds",
    "lp_distance",
    "lse_distance",
    "sorted_distance",
    "sorted_distance_bounds",
]
