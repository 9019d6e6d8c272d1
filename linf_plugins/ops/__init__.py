"""The distance operators, registered with `torch.library`.

Each operator has a reference implementation in plain PyTorch, Numba kernels in `cpu` and Triton kernels in `cuda`.
The sparse operator has no Triton kernels, and its reference implementation is in `sparse`.
"""

from .log_sum_exp import lse_distance
from .lp import linf_distance_bounds, lp_decay_direction, lp_distance
from .operands import denormals_flushed, load_backend
from .sortnet import sorted_distance, sorted_distance_bounds

__all__ = [
    "denormals_flushed",
    "linf_distance_bounds",
    "load_backend",
    "lp_decay_direction",
    "lp_distance",
    "lse_distance",
    "sorted_distance",
    "sorted_distance_bounds",
]
