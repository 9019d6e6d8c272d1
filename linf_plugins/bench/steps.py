"""Whole training steps, optimiser included, and proofs."""

from functools import partial
from typing import Any

import torch

from ..certification import certify
from ..data import Shard
from ..runs import create_model
from ..training import assembly, resolve
from .timing import Row, Work, median_seconds, peak_bytes

_PROVED = [
    f"{family}_tiny"
    for family in ("linf_dist", "linf_dist_hybrid", "linf_dist_conv", "linf_sortnet", "relu_mlp", "groupsort_mlp")
]
_TINY = {"batch_size": 2, "img_size": 32}


def _step(device: torch.device, preset: str, flags: dict[str, Any]) -> Work:
    settings = resolve(preset, {"num_classes": 10, "grad_accum_steps": 1, "mixup": 0.0, **flags})
    model = assembly.build_model(settings, load_weights=False)
    config = assembly.data_config(model, settings)
    stepper = assembly.build_stepper(model, settings, config, device, Shard())
    images = torch.rand(settings.batch_size, *config["input_size"], device=device)
    labels = torch.randint(10, (settings.batch_size,), device=device)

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
            {"forward": partial(model, images), "proof": partial(certify, model, images, labels, 0.1)}, device, rounds
        )
        rows.append(
            {
                "model": name,
                "µs for each image": 1e6 * seconds["proof"] / batch,
                "in forward passes": seconds["proof"] / seconds["forward"],
            }
        )
    return rows
