"""The layers that the models are chains of."""

from .dense import Dense
from .distance import Distance, DistanceHead
from .dual_statistics import DualStatistics
from .lipschitz import GroupSort, UnitDense
from .mean_shift import MeanShift, recompute_means
from .pixels import ClassSubset, Normalize, check_pixels

__all__ = [
    "ClassSubset",
    "Dense",
    "Distance",
    "DistanceHead",
    "DualStatistics",
    "GroupSort",
    "MeanShift",
    "Normalize",
    "UnitDense",
    "check_pixels",
    "recompute_means",
]
