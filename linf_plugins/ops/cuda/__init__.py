"""The GPU backend: Triton kernels for float32.

Each module holds some kernels and the functions that launch them. A launcher is guarded by a first-use check, whose
case must include everything that selects the code that Triton compiles.
"""

import triton

from ..reference import linf_backward, matmul
from .linf import linf_bounds, linf_forward, sorted_forward
from .log_sum_exp import lse_contract, lse_factors, lse_repair_backward, lse_repair_forward
from .lp import decay_direction, lp_backward, lp_forward

__all__ = [
    "NAME",
    "REPAIRS_ON_DEVICE",
    "decay_direction",
    "linf_backward",
    "linf_bounds",
    "linf_forward",
    "lp_backward",
    "lp_forward",
    "lse_contract",
    "lse_factors",
    "lse_repair_backward",
    "lse_repair_forward",
    "matmul",
    "sorted_forward",
]

NAME = "Triton"
REPAIRS_ON_DEVICE = True


def start_driver() -> None:
    """Start Triton's driver. This builds a C extension, so it raises if there is no C compiler or no Python.h."""
    triton.runtime.driver.active.get_current_target()
