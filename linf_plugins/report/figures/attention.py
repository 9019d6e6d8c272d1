"""Where a ViT's last block looks."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.figure import Figure
from timm.models import VisionTransformer
from torch import Tensor

from ...utils.errors import UsageError
from .canvas import Sample, grid, literal, show

_IMAGES = 4


@torch.no_grad()
def attention(sample: Sample, images: Tensor) -> Tensor:
    """The class token's attention to each patch, or without one all tokens', averaged over heads."""
    vit = sample.loaded.model
    if not isinstance(vit, VisionTransformer):
        raise UsageError(
            f"attention maps need a timm VisionTransformer, but {sample.loaded.name} is a {type(vit).__name__}"
        )
    layer: Any = vit.blocks[-1].attn
    seen: list[Tensor] = []
    fused, layer.fused_attn = layer.fused_attn, False  # only the unfused path forms the weights
    try:
        with layer.attn_drop.register_forward_hook(lambda _layer, _inputs, weights: seen.append(weights.mean(1))):
            sample.model(images)
    finally:
        layer.fused_attn = fused
    weights = seen[0][:, 0] if vit.global_pool == "token" else seen[0].mean(1)
    return weights[:, vit.num_prefix_tokens :].unflatten(1, vit.patch_embed.dynamic_feat_size(images.shape[2:]))


def attention_maps(samples: Sequence[Sample]) -> Figure:
    shown = samples[0].first(_IMAGES)[0]
    figure, (top, *rows) = grid(len(samples) + 1, len(shown) + 1, 1.9, 2.0)
    for axes, image in zip(top, shown, strict=False):
        show(axes, image)
    top[-1].axis("off")
    for row, sample in zip(rows, samples, strict=True):
        maps = torch.cat([attention(sample, images) for images, _ in sample.batches()])
        for axes, single in zip(row[:-1], maps, strict=False):
            show(axes, single, cmap="magma")
        show(row[-1], maps.mean(0), f"mean of {len(maps):,}", cmap="magma")
        row[0].set_ylabel(literal(sample.label), fontsize="small")
    return figure
