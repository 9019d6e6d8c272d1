"""SortNet (Zhang, Jiang, He and Wang, NeurIPS 2022): ℓ∞-dist nets whose later layers weigh their largest terms."""

from typing import Any

from timm.models import generate_default_cfgs, register_model

from .chain import build, config
from .linf_dist import DistanceNet, HybridNet

_KEEP = 0.85

default_cfgs = generate_default_cfgs(
    {
        "linf_sortnet_tiny.untrained": config((1, 28, 28)),
        "linf_sortnet_small.untrained": config((3, 32, 32)),
        "linf_sortnet_base.untrained": config((3, 32, 32)),
        "linf_sortnet_hybrid_tiny.untrained": config((1, 28, 28)),
        "linf_sortnet_hybrid_small.untrained": config((3, 32, 32)),
        "linf_sortnet_hybrid_base.untrained": config((3, 32, 32)),
    }
)


@register_model
def linf_sortnet_tiny(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    sizes = {"depth": 3, "width": 1024, "keep": _KEEP}
    return build(DistanceNet, "linf_sortnet_tiny", pretrained, **sizes | kwargs)


@register_model
def linf_sortnet_small(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    sizes = {"depth": 4, "width": 3072, "keep": _KEEP}
    return build(DistanceNet, "linf_sortnet_small", pretrained, **sizes | kwargs)


@register_model
def linf_sortnet_base(pretrained: bool = False, **kwargs: Any) -> DistanceNet:
    sizes = {"depth": 6, "width": 5120, "keep": _KEEP}
    return build(DistanceNet, "linf_sortnet_base", pretrained, **sizes | kwargs)


@register_model
def linf_sortnet_hybrid_tiny(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    sizes = {"depth": 2, "width": 1024, "head_width": 256, "keep": _KEEP}
    return build(HybridNet, "linf_sortnet_hybrid_tiny", pretrained, **sizes | kwargs)


@register_model
def linf_sortnet_hybrid_small(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    sizes = {"depth": 3, "width": 3072, "keep": _KEEP}
    return build(HybridNet, "linf_sortnet_hybrid_small", pretrained, **sizes | kwargs)


@register_model
def linf_sortnet_hybrid_base(pretrained: bool = False, **kwargs: Any) -> HybridNet:
    sizes = {"depth": 5, "width": 5120, "keep": _KEEP}
    return build(HybridNet, "linf_sortnet_hybrid_base", pretrained, **sizes | kwargs)
