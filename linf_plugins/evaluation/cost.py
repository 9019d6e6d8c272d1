"""What a model costs to hold, run and train."""

from statistics import fmean
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from .subject import Subject


def _distance_operations(x: torch.Size, *_: Any, out_shape: tuple[torch.Size, torch.Size]) -> int:
    return 2 * x[1] * out_shape[0].numel()


def costs(subject: Subject) -> dict[str, Any]:
    """FLOPs count one for each multiply-add, and one for each pair in a distance, as the papers do."""
    distances = torch.ops.linf_plugins.linf_distance, torch.ops.linf_plugins.sorted_distance
    counter = FlopCounterMode(display=False, custom_mapping=dict.fromkeys(distances, _distance_operations))
    with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), counter:  # the counter cannot see inside fused attention
        subject.model(torch.zeros(1, *subject.config["input_size"], device=subject.device))
    return {
        "parameters": sum(parameter.numel() for parameter in subject.model.parameters()),
        "flops": counter.get_total_flops() // 2,
        "seconds_per_epoch": fmean(row["seconds"] for row in subject.history) if subject.history else None,
    }
