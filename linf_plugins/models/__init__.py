"""Architectures, and what a model says of itself. Importing this package registers the architectures with timm."""

from . import baselines, ensemble, linf_dist, linf_dist_conv, sortnet  # noqa: F401
from .chain_net import ChainNet
from .description import Description, with_normalization
from .discrete_vit import VQEncoder

__all__ = ["ChainNet", "Description", "VQEncoder", "with_normalization"]
