"""Layers to build certifiable networks from. `certify` also has rules for some of torch's own."""

from .branches import Concat, Ensemble, Residual
from .dense import Dense, DenseConv
from .distance import Distance, DistanceConv, DistanceHead, SortedDistance, SortedDistanceHead
from .dual_statistics import DualStatistics
from .group_sort import GroupSort, UnitDense
from .mean_shift import MeanShift, Standardize, recompute_means
from .pixels import ClassSubset, Normalize, check_pixels
from .pooling import Pool
from .sequential import Sequential
from .sparse import SparseDistance, SparseDistanceHead

__all__ = [
    "ClassSubset",
    "Concat",
    "Dense",
    "DenseConv",
    "Distance",
    "DistanceConv",
    "DistanceHead",
    "DualStatistics",
    "Ensemble",
    "GroupSort",
    "MeanShift",
    "Normalize",
    "Pool",
    "Residual",
    "Sequential",
    "SortedDistance",
    "SortedDistanceHead",
    "SparseDistance",
    "SparseDistanceHead",
    "Standardize",
    "UnitDense",
    "check_pixels",
    "recompute_means",
]
