"""Discrete ViT: a ViT whose patch embeddings are concatenated with the codes of a frozen VQ autoencoder."""

import warnings
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from timm.layers import PatchEmbed
from timm.models import build_model_with_cfg, generate_default_cfgs, load_state_dict, register_model
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from ..layers.tracing import leaf, refuse_torchscript
from ..utils.errors import UsageError


class VQEncoder(nn.Module):
    """Map each patch of a normalised image to the index of the nearest of `codes` unit vectors.

    A Discrete ViT contains a frozen one, which `recipes/train_vq_encoder.py` trains.

    Args:
        in_chans: Number of image channels.
        patch_size: Side of a patch. It must be a power of 2.
        codes: Size of the codebook.
        code_dim: Length of a code's vector.

    Examples:
        >>> linf_plugins.VQEncoder(patch_size=4, codes=16, code_dim=8)(torch.randn(2, 3, 8, 8)).shape
        torch.Size([2, 2, 2])
    """

    def __init__(self, in_chans: int = 3, patch_size: int = 16, codes: int = 1024, code_dim: int = 256) -> None:
        super().__init__()
        if patch_size < 2 or patch_size & (patch_size - 1):
            raise UsageError(f"the VQ encoder needs a patch size that is a power of 2, not {patch_size}")
        widths = [in_chans] + [min(32 << n, 256) for n in range(patch_size.bit_length() - 1)]
        halvings: list[nn.Module] = []
        for inputs, outputs in pairwise(widths):
            halvings += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.GELU()]
        self.layers = nn.Sequential(*halvings, nn.Conv2d(widths[-1], code_dim, 1))
        self.codebook = nn.Parameter(torch.randn(codes, code_dim))

    def latents(self, x: Tensor) -> Tensor:
        """Return a unit vector for each patch, with shape (batch, rows, columns, code_dim)."""
        return nn.functional.normalize(self.layers(x).permute(0, 2, 3, 1), dim=-1)

    def vectors(self) -> Tensor:
        """Return the codebook, scaled to unit vectors."""
        return nn.functional.normalize(self.codebook, dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        return (self.latents(x) @ self.vectors().T).argmax(-1)


def _freeze(encoder: VQEncoder) -> VQEncoder:
    """Turn the encoder's parameters into buffers, because timm expects a gradient for every parameter."""
    for layer in encoder.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            delattr(layer, name)
            layer.register_buffer(name, weight.detach())
    return encoder


class DiscretePatchEmbed(PatchEmbed):
    """Embed each patch as a projection of its pixels, followed by `code_dim` learned features of its code."""

    __prepare_scriptable__ = refuse_torchscript

    def __init__(self, *, embed_dim: int, in_chans: int, codes: int, code_dim: int, **kwargs: Any) -> None:
        if not 0 < code_dim < embed_dim:
            raise UsageError(f"code_dim must be positive and below embed_dim {embed_dim}, but is {code_dim}")
        super().__init__(embed_dim=embed_dim - code_dim, in_chans=in_chans, **kwargs)
        self.encoder = _freeze(VQEncoder(in_chans, self.patch_size[0], codes, code_dim))
        self.embedding = nn.Embedding(codes, code_dim)
        self.has_random_encoder = True
        self.to(self.proj.weight)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        self.has_random_encoder &= f"{prefix}encoder.codebook" not in state_dict
        super()._load_from_state_dict(state_dict, prefix, *args)

    @torch.no_grad()
    def load_encoder(self, path: str) -> None:
        """Load the encoder's weights, and initialise the code embedding from its codebook."""
        if not Path(path).is_file():
            raise UsageError(f"the VQ encoder {path} does not exist")
        self.encoder.load_state_dict(load_state_dict(path))
        self.embedding.weight.copy_(self.encoder.vectors())
        self.has_random_encoder = False

    @leaf
    def forward(self, x: Tensor) -> Tensor:
        if self.has_random_encoder and self.training:
            warnings.warn("the VQ encoder is random; pass vq_encoder=FILE to train a Discrete ViT", stacklevel=1)
        pixels = super().forward(x)
        with torch.no_grad():  # codes have no gradient, so attacks reach the image through the pixels alone
            codes = self.encoder(x)
        return torch.cat([pixels, self.embedding(codes).reshape(*pixels.shape[:-1], -1).to(pixels.dtype)], -1)


def check_encoder(model: nn.Module) -> None:
    """Refuse to train a Discrete ViT whose encoder is random, because the encoder is frozen."""
    if any(isinstance(part, DiscretePatchEmbed) and part.has_random_encoder for part in model.modules()):
        raise UsageError(
            "a Discrete ViT needs a trained VQ encoder: give --model-kwargs vq_encoder=FILE, "
            "which recipes/train_vq_encoder.py makes"
        )


def _create_discrete_vit(
    variant: str,
    pretrained: bool,
    codes: int = 1024,
    code_dim: int = 256,
    vq_encoder: str | None = None,
    **kwargs: Any,
) -> nn.Module:
    model = build_model_with_cfg(
        VisionTransformer,
        variant,
        pretrained,
        pretrained_filter_fn=checkpoint_filter_fn,
        feature_cfg={"feature_cls": "getter", "out_indices": 3},
        embed_layer=partial(DiscretePatchEmbed, codes=codes, code_dim=code_dim),
        **kwargs,
    )
    embed = next(module for module in model.modules() if isinstance(module, DiscretePatchEmbed))
    if vq_encoder and not pretrained:  # saved weights include the encoder
        embed.load_encoder(vq_encoder)
    return model


_CONFIG = {
    "input_size": (3, 224, 224),
    "fixed_input_size": True,
    "num_classes": 1000,
    "mean": (0.5, 0.5, 0.5),
    "std": (0.5, 0.5, 0.5),
    "crop_pct": 0.9,
    "pool_size": None,
    "first_conv": "patch_embed.proj",
    "classifier": "head",
}
default_cfgs = generate_default_cfgs(
    {f"discrete_vit_{size}_patch16_224.untrained": _CONFIG for size in ("tiny", "base")}
)


@register_model
def discrete_vit_tiny_patch16_224(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    model_args: dict[str, Any] = {"embed_dim": 192, "num_heads": 3, "code_dim": 64}
    return _create_discrete_vit("discrete_vit_tiny_patch16_224", pretrained, **model_args | kwargs)


@register_model
def discrete_vit_base_patch16_224(pretrained: bool = False, **kwargs: Any) -> nn.Module:
    return _create_discrete_vit("discrete_vit_base_patch16_224", pretrained, **kwargs)
