"""Whole training steps, optimiser included, and proofs."""

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from ..certification import prove
from ..data import DataConfig, eval_batches, open_data
from ..layers import Distance
from ..models.creation import create_model
from ..training.preparation import build_model, build_stepper
from ..training.settings import Settings, complete_method, resolve
from .timing import Row, Work, median_seconds, peak_bytes

_PROVED = [
    f"{family}_tiny"
    for family in ("linf_dist", "linf_dist_hybrid", "linf_dist_conv", "linf_sortnet", "relu_mlp", "groupsort_mlp")
]
_CPU_PRESETS = ("fashion-mnist-long", "mnist-long", "cifar10-long")
_TRAINED = {"model": "linf_dist_mini.e01_fmnist_cpu", "pretrained": True, "lr": 0}
"""Trained weights. With no learning rate, the steps leave it as it is."""
_TINY = {"batch_size": 2, "img_size": 32}


def _step(device: torch.device, preset: str, flags: dict[str, Any], progress: float = 0.0) -> Work:
    settings = resolve(preset, {"num_classes": 10, "grad_accum_steps": 1, "mixup": 0.0, **flags})
    loaded, batch_size = build_model(settings), settings.config.batch_size
    loaded.model.to(device)
    stepper = build_stepper(complete_method(settings, loaded.on_pixels, tuple(loaded.example.shape[1:])), loaded)
    stepper.task.before_step(progress)
    images = torch.rand(batch_size, *loaded.example.shape[1:], device=device)
    labels = torch.randint(10, (batch_size,), device=device)
    if settings.config.pretrained:  # which inputs are live depends on the images too
        sample = open_data(None, DataConfig()).for_evaluation(None)
        images, labels = next(eval_batches(sample, loaded.description.data_config, batch_size, device=device))

    def step() -> None:
        stepper.backward([(images, labels)])
        stepper.update(0)

    return step


def time_distance_steps(device: torch.device, batch: int, width: int, rounds: int) -> list[Row]:
    """`linf_dist_base` under the paper's CIFAR-10 settings."""
    cases: dict[str, dict[str, Any]] = {f"p = {p}": {"p_start": p} for p in (8, 1000)}
    cases |= {"log-sum-exp": {"relaxation": "lse"}, "p = ∞": {"relaxation": "none"}}
    rows: list[Row] = []
    for name, flags in cases.items():
        prepare, tiny = (
            partial(_step, device, "cifar10", {**flags, "batch_size": b, "model_kwargs": {"width": w}})
            for b, w in ((batch, width), (32, 32))
        )
        _, peak = peak_bytes(prepare, tiny, device)
        rows.append(
            {
                "relaxation": name,
                "ms": 1e3 * median_seconds({name: prepare()}, device, rounds)[name],
                "peak GB": peak / 1e9,
            }
        )
    return rows


def _dense_step(device: torch.device, settings: Settings) -> Work:
    """A ReLU net of `nn.Linear` layers, with as many weights as the preset's net, under fused AdamW."""
    distances = build_model(settings).model.modules()
    layers = [nn.Linear(each.in_features, each.out_features) for each in distances if isinstance(each, Distance)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1].to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows = torch.rand(settings.config.batch_size, layers[0].in_features, device=device)
    labels = torch.randint(10, (settings.config.batch_size,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(rows), labels).backward()
        optimizer.step()

    return step


def time_preset_steps(device: torch.device, quick: bool, rounds: int) -> list[Row]:
    """Each preset for two cores, in each phase of its relaxation: untrained on noise, and one trained on its images."""
    small: dict[str, Any] = {"batch_size": 8, "model_kwargs": {"width": 32}} if quick else {}
    cases = [(preset, "untrained", small) for preset in _CPU_PRESETS]
    cases += [("fashion-mnist-long", "trained", small | _TRAINED | {"model_kwargs": {}})]
    rows: list[Row] = []
    for preset, weights, changes in cases:
        flags = {"num_classes": 10, **changes}
        settings = resolve(preset, flags)
        begin, end = settings.method.relaxed_fraction, 1 - settings.method.exact_fraction
        phases = {"start": 0.0, "half tightened": (begin + end) / 2, "tightest": end - 1e-3, "exact": 1.0}
        works = {name: _step(device, preset, flags, progress) for name, progress in phases.items()}
        seconds = median_seconds(works | {"dense": _dense_step(device, settings)}, device, rounds)
        times = {f"{name}, ms": 1e3 * each for name, each in seconds.items()}
        rows.append({"preset": preset, "weights": weights, **times})
    return rows


def time_pyramid_steps(device: torch.device, batch: int, side: int, rounds: int) -> list[Row]:
    """ViT-Ti/16, in bfloat16 on a GPU."""
    common = {"batch_size": batch, "img_size": side, "amp": device.type == "cuda", "amp_dtype": "bfloat16"}
    cases = {name: {**common, "adversary": name} for name in ("none", "pyramid", "universal-pyramid")}
    cases["pyramid, one attack step"] = {**cases["pyramid"], "attack_steps": 1}
    step = partial(_step, device, "pyramid-vit-ti16")
    peaks = {
        name: peak_bytes(partial(step, flags), partial(step, {**flags, **_TINY, "model_kwargs": {"depth": 1}}), device)[
            0
        ]
        for name, flags in cases.items()
    }
    seconds = median_seconds({name: step(flags) for name, flags in cases.items()}, device, rounds)
    return [
        {
            "adversary": name,
            "ms": 1e3 * seconds[name],
            "in standard steps": seconds[name] / seconds["none"],
            "peak MB": peaks[name] / 1e6,
            "in standard peaks": peaks[name] / max(1, peaks["none"]),
        }
        for name in cases
    ]


@torch.no_grad()
def time_proofs(device: torch.device, batch: int, width: int, rounds: int) -> list[Row]:
    """Untrained weights are the slowest case: one forward pass settles no image, so all need intervals."""
    rows: list[Row] = []
    for name in _PROVED:
        model = create_model(name, width=max(1, width // 64) if "conv" in name else width).to(device).eval()
        images, labels = (
            torch.rand(batch, 1, 28, 28, device=device),
            torch.zeros(batch, dtype=torch.int64, device=device),
        )
        seconds = median_seconds(
            {"forward": partial(model, images), "proof": partial(prove, model, images, labels, 0.1)}, device, rounds
        )
        rows.append(
            {
                "model": name,
                "µs for each image": 1e6 * seconds["proof"] / batch,
                "in forward passes": seconds["proof"] / seconds["forward"],
            }
        )
    return rows
