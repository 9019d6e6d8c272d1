"""Speed and memory, beside the peers and as ratios."""

from .kernels import check_kernels, time_kernels
from .machine_code import estimate_steps, inspect_kernels
from .steps import time_distance_steps, time_preset_steps, time_proofs, time_pyramid_steps
from .timing import describe_machine

__all__ = [
    "check_kernels",
    "describe_machine",
    "estimate_steps",
    "inspect_kernels",
    "time_distance_steps",
    "time_kernels",
    "time_preset_steps",
    "time_proofs",
    "time_pyramid_steps",
]
