"""timm's optimisers, from our settings."""

from collections.abc import Iterable
from typing import Any

from timm.optim import create_optimizer_v2
from torch import Tensor, nn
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


def with_scaled_rate(groups: list[dict[str, Any]], chosen: Iterable[Tensor], scale: float) -> list[dict[str, Any]]:
    """Move the chosen parameters into groups of their own, whose rate timm's schedulers multiply by `scale`."""
    moved, divided = set(chosen), []
    for group in groups:
        divided.append({**group, "params": [each for each in group["params"] if each not in moved]})
        divided.append({**group, "params": [each for each in group["params"] if each in moved], "lr_scale": scale})
    return [group for group in divided if group["params"]]


def learning_rate(optimizer: Optimizer) -> float:
    """The schedule's current rate. A group with an `lr_scale` may run faster or slower."""
    return max(group["lr"] / max(1, group.get("lr_scale", 1)) for group in optimizer.param_groups)
