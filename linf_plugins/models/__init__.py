"""Architectures. Importing this package registers them with timm."""

from .chain import ChainNet
from .linf_dist import DistanceNet, HybridNet
from .normalized import Normalized, with_normalization

__all__ = ["ChainNet", "DistanceNet", "HybridNet", "Normalized", "with_normalization"]
