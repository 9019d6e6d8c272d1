"""`torch.library` operators: a plain PyTorch reference beside the tuned back ends."""

from .distance import linf_distance_bounds, lp_distance
from .ranked import sorted_distance, sorted_distance_bounds
from .smooth import lse_distance

__all__ = ["linf_distance_bounds", "lp_distance", "lse_distance", "sorted_distance", "sorted_distance_bounds"]
