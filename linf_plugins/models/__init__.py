"""Architectures. Importing this package registers them with timm."""

from . import saved_ensemble, sortnet
from .baselines import GroupSortNet, ReluNet
from .chain_net import ChainNet
from .conv import DistanceConvNet
from .discrete_vit import VQEncoder
from .linf_dist import DistanceNet, HybridNet
from .normalized import Normalized, with_normalization
from .packaged import TAG_CLASSES, TAG_RADII

__all__ = [
    "TAG_CLASSES",
    "TAG_RADII",
    "ChainNet",
    "DistanceConvNet",
    "DistanceNet",
    "GroupSortNet",
    "HybridNet",
    "Normalized",
    "ReluNet",
    "VQEncoder",
    "saved_ensemble",
    "sortnet",
    "with_normalization",
]
