"""SortNet (Zhang, Jiang, He and Wang, NeurIPS 2022): ℓ∞-dist nets whose later layers weigh their largest terms."""

from typing import Any

from timm.models import generate_default_cfgs

from .family import default_cfg
from .linf_dist import HYBRID, PLAIN, DistanceNet, HybridNet

_KEEP = 0.85

default_cfgs = generate_default_cfgs(
    {
        "linf_sortnet_tiny.untrained": default_cfg((1, 28, 28)),
        "linf_sortnet_small.untrained": default_cfg((3, 32, 32)),
        "linf_sortnet_base.untrained": default_cfg((3, 32, 32)),
        "linf_sortnet_hybrid_tiny.untrained": default_cfg((1, 28, 28)),
        "linf_sortnet_hybrid_small.untrained": default_cfg((3, 32, 32)),
        "linf_sortnet_hybrid_base.untrained": default_cfg((3, 32, 32)),
    }
)


@PLAIN.model
def linf_sortnet_tiny(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    sizes = {"depth": 3, "width": 1024, "keep": _KEEP}
    return PLAIN.build("linf_sortnet_tiny", pretrained, **sizes | kwargs)


@PLAIN.model
def linf_sortnet_small(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    sizes = {"depth": 4, "width": 3072, "keep": _KEEP}
    return PLAIN.build("linf_sortnet_small", pretrained, **sizes | kwargs)


@PLAIN.model
def linf_sortnet_base(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    sizes = {"depth": 6, "width": 5120, "keep": _KEEP}
    return PLAIN.build("linf_sortnet_base", pretrained, **sizes | kwargs)


@HYBRID.model
def linf_sortnet_hybrid_tiny(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    sizes = {"depth": 2, "width": 1024, "head_width": 256, "keep": _KEEP}
    return HYBRID.build("linf_sortnet_hybrid_tiny", pretrained, **sizes | kwargs)


@HYBRID.model
def linf_sortnet_hybrid_small(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    sizes = {"depth": 3, "width": 3072, "keep": _KEEP}
    return HYBRID.build("linf_sortnet_hybrid_small", pretrained, **sizes | kwargs)


@HYBRID.model
def linf_sortnet_hybrid_base(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    sizes = {"depth": 5, "width": 5120, "keep": _KEEP}
    return HYBRID.build("linf_sortnet_hybrid_base", pretrained, **sizes | kwargs)
