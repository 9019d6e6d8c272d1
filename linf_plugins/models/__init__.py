"""Architectures. Importing this package registers them with timm."""

from .baselines import GroupSortNet, ReluNet
from .chain import ChainNet
from .discrete_vit import VQEncoder
from .linf_dist import TAG_RADII, DistanceNet, HybridNet
from .normalized import Normalized, with_normalization

__all__ = [
    "TAG_RADII",
    "ChainNet",
    "DistanceNet",
    "GroupSortNet",
    "HybridNet",
    "Normalized",
    "ReluNet",
    "VQEncoder",
    "with_normalization",
]
