"""A model's costs: its parameters, its FLOPs, and the time to train it and to certify an image."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from statistics import median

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
from .probes import is_custom_layer

_KNOWN_PACKAGES = ("linf_plugins", "timm", "torch", "torchvision")


def _flops_by_rules(model: nn.Module, x: Tensor) -> int:
    total = 0
    for layer in layers_of(model):
        total += sum(_flops_by_rules(member, x) for member in members_of(layer))
        x = layer(x)
        rule = rules_for(layer).flops
        if rule:
            total += rule(layer, x)
    return total


def _distance_operations(x: torch.Size, *_: object, out_shape: Sequence[torch.Size], **__: object) -> int:
    return 2 * x[1] * out_shape[0].numel()


def _has_unknown_weights(layer: nn.Module) -> bool:
    """Return True for a user's own layer that holds a weight matrix, and so must cost some FLOPs."""
    is_known = type(layer).__module__.partition(".")[0] in _KNOWN_PACKAGES
    return not is_known and any(weight.squeeze().ndim > 1 for weight in layer.parameters(recurse=False))


def _flops_by_operators(model: nn.Module, x: Tensor) -> int | None:
    """Count with torch's counter. Return None if a user's layer applies its weights in a way that it misses."""
    distances = torch.ops.linf_plugins.linf_distance, torch.ops.linf_plugins.sorted_distance
    counter = FlopCounterMode(display=False, custom_mapping=dict.fromkeys(distances, _distance_operations))
    counts: dict[nn.Module, list[int]] = {layer: [] for layer in model.modules() if _has_unknown_weights(layer)}

    def record_count(layer: nn.Module, *_: object) -> None:
        counts[layer].append(counter.get_total_flops())

    with ExitStack() as stack:
        for layer in counts:
            stack.enter_context(layer.register_forward_pre_hook(record_count))
            stack.enter_context(layer.register_forward_hook(record_count))
        stack.enter_context(freeze_parameters(model))
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # the counter cannot see inside fused attention
        stack.enter_context(counter)
        model(x)
    if any(seen and seen[0] == seen[1] for seen in counts.values()):
        return None
    return counter.get_total_flops() // 2  # torch counts a multiply-add as two


def _count_flops(loaded: LoadedModel) -> int | None:
    network = loaded.network
    if loaded.why_not_certifiable:
        return _flops_by_operators(network, loaded.example)
    if any(is_custom_layer(layer) and not rules_for(layer).flops for layer in network.modules()):
        return None
    return _flops_by_rules(network, loaded.example)


@torch.no_grad()
def costs(loaded: LoadedModel) -> dict[str, float | None]:
    """Return `parameters`, `flops` and `seconds_per_epoch`, with None for what is unknown.

    As in the papers, a multiply-add counts as one FLOP, and so does each pair of values in a distance.
    """
    seconds = [row["seconds"] for row in loaded.history]
    return {
        "parameters": sum(parameter.numel() for parameter in loaded.network.parameters()),
        "flops": _count_flops(loaded),
        "seconds_per_epoch": median(seconds[1:] or seconds) if seconds else None,  # the first may include compiling
    }


def proof_seconds(
    model: nn.Module, images: Tensor, labels: Tensor, eps: float, domain: Sequence[float] | None
) -> float:
    """Return the time to certify one image. The faster of two calls counts, because the first may compile."""
    times = []
    for _ in range(2):
        start = time.perf_counter()
        prove(model, images, labels, eps, domain).certified.cpu()
        times.append(time.perf_counter() - start)
    return min(times) / len(images)
