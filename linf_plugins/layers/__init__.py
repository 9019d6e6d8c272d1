"""The layers that the models are chains of."""

from .dense import Dense
from .distance import Distance, DistanceConv, DistanceHead
from .dual_statistics import DualStatistics
from .lipschitz import GroupSort, UnitDense
from .mean_shift import MeanShift, Standardize, recompute_means
from .pixels import ClassSubset, Normalize, check_pixels

__all__ = [
    "ClassSubset",
    "Dense",
    "Distance",
    "DistanceConv",
    "DistanceHead",
    "DualStatistics",
    "GroupSort",
    "MeanShift",
    "Normalize",
    "Standardize",
    "UnitDense",
    "check_pixels",
    "recompute_means",
]
