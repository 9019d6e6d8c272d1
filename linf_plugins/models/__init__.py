"""Model architectures and their descriptions. Importing this package registers the architectures with timm."""

from . import baselines, ensemble, linf_dist, pruned  # noqa: F401
from .chain_net import ChainNet
from .description import Description, get_description, with_normalization
from .discrete_vit import VQEncoder

__all__ = ["ChainNet", "Description", "VQEncoder", "get_description", "with_normalization"]
