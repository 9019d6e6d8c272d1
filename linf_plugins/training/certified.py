"""Certified training: a loss on margins, under a relaxation that tightens until the network is exact."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.nn import functional as F

from ..certification.margins import folded_margins
from ..layers import Dense, Distance, MeanShift
from ..models import ChainNet
from ..ops import lp_distance
from . import losses
from .schedules import Tightening, warm_up
from .settings import CertifiedTraining
from .task import Task

_SCALE_LR = 0.2
"""The learned scale's learning rate, as a share of the others'."""


@torch.no_grad()
def lp_decay_(weight: Tensor, p: float, rate: float) -> None:
    """w −= rate · (|w| / ‖w‖p)^(p − 2) · w for each neuron. That is a step down ½‖w‖p², which the kernels differentiate."""
    with torch.enable_grad():
        rows = weight.detach().requires_grad_()
        norms = lp_distance(rows.new_zeros(1, rows.shape[1]), rows, p)
        (gradient,) = torch.autograd.grad(norms, rows, norms.detach())
    weight.sub_(gradient, alpha=rate)


def _least_head_margins(model: Any, features: Tensor, radius: Tensor, target: Tensor) -> Tensor:
    """Intervals through a hybrid's MLP, from features that move by at most `radius`."""
    weight, bias = model.pre_logits[0].affine(features.dtype)
    centre, spread = F.linear(features, weight, bias), radius * weight.abs().sum(1)
    lower, upper = (centre - spread).tanh(), (centre + spread).tanh()
    return folded_margins(*model.head.affine(features.dtype), (upper + lower) / 2, (upper - lower) / 2, target)


class _Margins(nn.Module):
    """The part of a step that is compiled and distributed: margins, and with a dense head their least values too."""

    def __init__(self, module: ChainNet, learns_scale: bool) -> None:
        super().__init__()
        self.module = module
        self.scale = nn.Parameter(module.normalize.scale.new_ones(()), requires_grad=learns_scale)

    def forward(
        self, images: Tensor, target: Tensor, radius: Tensor, **relaxation: Any
    ) -> tuple[Tensor, Tensor | None]:
        features = self.module.forward_features(images, **relaxation)
        margins = losses.margins_of(self.module.forward_head(features, **relaxation).float(), target)
        dense = isinstance(self.module.head, Dense)
        return margins, _least_head_margins(self.module, features, radius, target) if dense else None


class CertifiedTask(Task):
    def __init__(self, model: ChainNet, settings: CertifiedTraining, eps: float, weight_decay: float) -> None:
        dense = isinstance(model.head, Dense)
        self.loss = settings.loss or ("interval" if dense else "scaled")
        if dense != (self.loss == "interval"):
            raise ValueError(
                f"--loss {self.loss} does not suit this model: models with a dense head, and only they, take --loss interval"
            )
        super().__init__(margins := _Margins(model, learns_scale=self.loss == "scaled"))
        self.settings, self.weight_decay, self.scale = settings, weight_decay, margins.scale
        self.tightening = Tightening(settings.relaxed_fraction, settings.exact_fraction)
        train_eps = eps * settings.train_eps_factor if settings.train_eps is None else settings.train_eps
        self.full_radius = train_eps * float(model.normalize.scale.max())
        self.before_step(0.0)

    def prepare_distributed(self, device_ids: list | None = None, **ddp_kwargs: Any) -> "CertifiedTask":
        for layer in self.model.modules():
            if isinstance(layer, MeanShift):
                layer.synchronized = True
        super().prepare_distributed(device_ids, **ddp_kwargs)
        return self

    def optimised(self) -> list[dict[str, Any]]:
        groups = param_groups_weight_decay(
            self.model, self.weight_decay, no_weight_decay_list=self.model.no_weight_decay()
        )
        return (
            groups + [{"params": [self.scale], "weight_decay": 0.0, "lr_scale": _SCALE_LR}] * self.scale.requires_grad
        )

    def before_step(self, progress: float) -> dict[str, float]:
        settings = self.settings
        self.p = (
            math.inf if settings.relaxation == "none" else self.tightening.p(settings.p_start, settings.p_end, progress)
        )
        self.radius = self.full_radius * warm_up(settings.eps_warmup, progress)
        self.ce_weight = self.tightening.between(settings.ce_start, settings.ce_end, progress)
        self.relaxation = {} if self.p == math.inf else {"p": self.p}
        if settings.relaxation == "lse" and (
            temperature := self.tightening.temperature(
                settings.temperature_start, settings.temperature_end, settings.lse_share, progress
            )
        ):
            self.relaxation["temperature"] = temperature
        return {"p": self.p, **self.relaxation}

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        # As tensors, changing values do not make torch.compile start again.
        relaxation = {name: torch.tensor(value) for name, value in self.relaxation.items()}
        margins, least = self.trainable_module(images, target, torch.tensor(self.radius), **relaxation)
        wanted = 2 * self.radius
        if self.loss == "interval":
            yield losses.interval(margins, least, target, self.settings.kappa)
        elif self.loss == "scaled":
            yield losses.scaled(margins, target, wanted, self.scale, self.ce_weight)
        elif self.loss == "hinge":
            yield losses.hinge(margins, target, wanted, self.settings.hinge_mix)
        else:
            yield F.cross_entropy(losses.shortfall(margins, target, wanted), target)

    def after_backward(self, lr: float) -> None:
        for layer in self.model.modules():
            if self.weight_decay and isinstance(layer, Distance):
                lp_decay_(layer.weight, self.p, lr * self.weight_decay)

    def get_task_state(self, module: nn.Module | None = None, ema: bool = False) -> dict[str, Any]:
        return {} if ema else {"scale": self.scale.detach()}

    def load_task_state(self, state: dict[str, Any] | None, **_: Any) -> None:  # type: ignore[override]
        if state:
            self.scale.data.copy_(state["scale"])
