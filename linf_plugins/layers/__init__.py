"""The layers that the models are chains of."""

from .dense import Dense
from .distance import Distance, DistanceHead
from .mean_shift import MeanShift, recompute_means
from .pixels import ClassSubset, Normalize, check_pixels

__all__ = [
    "ClassSubset",
    "Dense",
    "Distance",
    "DistanceHead",
    "MeanShift",
    "Normalize",
    "check_pixels",
    "recompute_means",
]
