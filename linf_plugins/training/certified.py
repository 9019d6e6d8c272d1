"""Certified training: a loss on margins, under a relaxation that tightens until the network is exact."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from timm.optim import param_groups_weight_decay
from torch import Tensor, nn
from torch.nn import functional as F

from ..certification import Interval
from ..errors import UsageError
from ..layers import Distance, MeanShift
from ..models import ChainNet, DistanceNet, HybridNet, ReluNet
from ..ops import lp_distance
from . import losses
from .bounds import least_margins
from .schedules import Tightening, warm_up
from .settings import CertifiedTraining
from .task import Task

_SCALE_LR = 0.2
"""The learned scale's learning rate, as a share of the others'."""


@torch.no_grad()
def lp_decay_(weight: Tensor, p: float, rate: float) -> None:
    """w −= rate · (|w| / ‖w‖p)^(p − 2) · w for each neuron.

    That is a step down ½‖w‖p², which the kernels differentiate.
    """
    with torch.enable_grad():
        rows = weight.detach().requires_grad_()
        norms = lp_distance(rows.new_zeros(1, rows.shape[1]), rows, p)
        (gradient,) = torch.autograd.grad(norms, rows, norms.detach())
    weight.sub_(gradient, alpha=rate)


class _Margins(nn.Module):
    """The part of a step that is compiled and distributed: margins, and for interval losses their least values too."""

    def __init__(self, module: ChainNet, learns_scale: bool) -> None:
        super().__init__()
        self.module = module
        self.scale = nn.Parameter(module.normalize.scale.new_ones(()), requires_grad=learns_scale)

    def forward(
        self, images: Tensor, target: Tensor, eps: Tensor, crown_share: Tensor | None, **relaxation: Any
    ) -> tuple[Tensor, Tensor | None]:
        model = self.module
        features = model.forward_features(images, **relaxation)
        margins = losses.margins_of(model.forward_head(features, **relaxation).float(), target)
        if isinstance(model, HybridNet):  # the features are Lipschitz, so intervals start from them
            radius = eps * model.normalize.scale.max()
            box, layers = Interval(features - radius, features + radius), [*model.pre_logits.children(), model.head]
        elif isinstance(model, ReluNet):
            box = Interval(*(model.normalize((images + step).clamp(0, 1)).flatten(1) for step in (-eps, eps)))
            layers = [*(layer for block in model.blocks for layer in block.children()), model.head]
        else:
            return margins, None
        return margins, least_margins(layers, box, target, crown_share)


_LOSSES = {HybridNet: ("interval",), ReluNet: ("interval", "crown-ibp")}
_LIPSCHITZ_LOSSES = ("scaled", "hinge", "cross-entropy")


class CertifiedTask(Task):
    def __init__(self, model: ChainNet, settings: CertifiedTraining, eps: float, weight_decay: float) -> None:
        suitable = _LOSSES.get(type(model), _LIPSCHITZ_LOSSES)
        self.loss = settings.loss or suitable[0]
        if self.loss not in suitable:
            raise UsageError(f"--loss {self.loss} does not suit this model, which takes {' or '.join(suitable)}")
        super().__init__(margins := _Margins(model, learns_scale=self.loss == "scaled"))
        self.settings, self.weight_decay, self.scale = settings, weight_decay, margins.scale
        self.relaxes = isinstance(model, DistanceNet) and settings.relaxation != "none"
        self.tightening = Tightening(settings.relaxed_fraction, settings.exact_fraction)
        self.train_eps = eps * settings.train_eps_factor if settings.train_eps is None else settings.train_eps
        self.lipschitz = float(model.normalize.scale.max())
        self.before_step(0.0)

    def prepare_distributed(self, device_ids: list | None = None, **ddp_kwargs: Any) -> "CertifiedTask":
        for layer in self.modules():  # the moving average's too, whose means are recomputed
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
        settings, tightening = self.settings, self.tightening
        self.p = tightening.p(settings.p_start, settings.p_end, progress) if self.relaxes else math.inf
        self.relaxation = {} if self.p == math.inf else {"p": self.p}
        temperature = tightening.temperature(
            settings.temperature_start, settings.temperature_end, settings.lse_share, progress
        )
        if self.relaxation and settings.relaxation == "lse" and temperature:
            self.relaxation["temperature"] = temperature
        self.warmth = warm_up(settings.eps_warmup, progress)
        self.ce_weight = tightening.between(settings.ce_start, settings.ce_end, progress)
        return {"p": self.p, **self.relaxation} if self.relaxes else {}

    def losses(self, images: Tensor, target: Tensor) -> Iterator[Tensor]:
        # As tensors, changing values do not make torch.compile start again.
        relaxation = {name: torch.tensor(value) for name, value in self.relaxation.items()}
        crown_share = torch.tensor(1 - self.warmth) if self.loss == "crown-ibp" and self.warmth < 1 else None
        eps = self.warmth * self.train_eps
        margins, least = self.trainable_module(images, target, torch.tensor(eps), crown_share, **relaxation)
        wanted = 2 * eps * self.lipschitz
        if least is not None:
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
                lp_decay_(layer.weight, self.settings.decay_p or self.p, lr * self.weight_decay)

    def _own_tensors(self) -> dict[str, Tensor]:
        return {"scale": self.scale}
