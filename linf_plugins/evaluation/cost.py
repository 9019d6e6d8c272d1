"""What a model costs to hold, run, train and prove."""

import time
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from ..certification import prove
from ..certification.rules import rules_for
from ..layers.branches import members_of
from ..loading import LoadedModel
from ..models.containers import layers_of
from ..utils.modules import freeze_parameters


def _flops_by_rules(model: nn.Module, x: Tensor) -> int:
    total = 0
    for layer in layers_of(model):
        total += sum(_flops_by_rules(member, x) for member in members_of(layer))
        x = layer(x)
        if flops := rules_for(layer).flops:
            total += flops(layer, x)
    return total


def _distance_operations(x: torch.Size, *_: Any, out_shape: tuple[torch.Size, torch.Size], **__: Any) -> int:
    return 2 * x[1] * out_shape[0].numel()


def _flops_by_operators(model: nn.Module, x: Tensor) -> int:
    """torch counts a multiply-add as two. A user's own module may call the distance operators."""
    distances = torch.ops.linf_plugins.linf_distance, torch.ops.linf_plugins.sorted_distance
    counter = FlopCounterMode(display=False, custom_mapping=dict.fromkeys(distances, _distance_operations))
    with (
        freeze_parameters(model),
        sdpa_kernel(SDPBackend.MATH),
        counter,
    ):  # the counter cannot see inside fused attention
        model(x)
    return counter.get_total_flops() // 2


@torch.no_grad()
def costs(loaded: LoadedModel) -> dict[str, Any]:
    """FLOPs count one for each multiply-add, and one for each pair in a distance, as the papers do."""
    count_flops = _flops_by_operators if loaded.why_not_certifiable else _flops_by_rules
    seconds = [row["seconds"] for row in loaded.history]
    return {
        "parameters": sum(parameter.numel() for parameter in loaded.network.parameters()),
        "flops": count_flops(loaded.network, loaded.example),
        "seconds_per_epoch": median(seconds[1:] or seconds) if seconds else None,  # the first may include compiling
    }


def proof_seconds(model: nn.Module, images: Tensor, labels: Tensor, eps: float | None, domain: Any) -> float:
    """For each image of a batch. The shorter of two times, so that neither compiling nor loading a kernel counts."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        prove(model, images, labels, eps, domain).certified.cpu()
        times.append(time.perf_counter() - start)
    return min(times) / len(images)
