"""timm's optimisers, from our settings."""

from typing import Any

from timm.optim import create_optimizer_v2
from torch import nn
from torch.optim import Optimizer

from ..errors import refusals_of
from .settings import Optimisation


def create_optimizer(optimised: nn.Module | list[dict[str, Any]], settings: Optimisation, fused: bool) -> Optimizer:
    """`fused` is for distance layers: at p = ∞, Adam's unfused step takes longer than they do."""
    given = {
        "eps": settings.opt_eps,
        "betas": settings.opt_betas and tuple(settings.opt_betas),
        "layer_decay": settings.layer_decay,
    }
    kwargs: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if fused and settings.opt.lower() in ("adam", "adamw"):
        kwargs["fused"] = True
    kwargs |= settings.opt_kwargs or {}
    with refusals_of(f"cannot create --opt {settings.opt}", IndexError):
        return create_optimizer_v2(
            optimised, settings.opt, settings.lr, settings.weight_decay, settings.momentum, **kwargs
        )
