"""Time single layers, whole training steps and certification, as `linf bench` does.

Each `time_*` function measures one part of the benchmark, and returns the rows of its table.
"""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..certification import prove
from ..data import DataConfig, eval_batches, open_data
from ..layers import Distance
from ..models.creation import create_model
from ..ops import lp_distance, lse_distance
from ..ops.first_use import check_kernels
from ..runs import check_outputs, output_file, write_json
from ..training.preparation import build_model, build_stepper
from ..training.settings import Settings, complete_method, resolve
from ..utils.modules import choose_device
from ..utils.values import ListOf, integer, one_of, parse_value
from .timing import Layer, Workload, describe_machine, layer_step, median_seconds, peak_memory

Row = dict[str, str | float | None]
Flags = Mapping[str, object]

PARTS = ("kernels", "wide", "steps", "presets", "pyramid", "proofs")

_MAX_CDIST_P = 100
"""From this p on, `torch.cdist` overflows."""
_CPU_PRESETS = ("fashion-mnist-long", "mnist-long", "cifar10-long")
_TRAINED: Flags = {"model": "linf_dist_mini.e01_fmnist_cpu", "pretrained": True, "lr": 0, "model_kwargs": {}}
"""A trained model. With a learning rate of 0, the timed steps do not change it."""
_CERTIFIED_FAMILIES = ("linf_dist", "linf_dist_hybrid", "linf_dist_conv", "linf_sortnet", "relu_mlp", "groupsort_mlp")


def _broadcast_distance(x: Tensor, weight: Tensor, p: float) -> Tensor:
    terms = (x[:, None] - weight).abs()
    if p == math.inf:
        return terms.amax(-1)
    peak = terms.amax(-1).detach()
    return peak * (terms / peak[..., None]).pow(p).sum(-1).pow(1 / p)


def _alternatives(p: float, device: torch.device) -> dict[str, Layer]:
    """Return the ways to compute an ℓp distance with torch alone."""
    layers: dict[str, Layer] = {}
    if (p == math.inf or p < _MAX_CDIST_P) and device.type in ("cpu", "cuda"):  # others may lack cdist's gradient
        layers["cdist"] = partial(torch.cdist, p=p)
    if device.type == "cuda":
        torch.compiler.reset()
        layers["compiled"] = torch.compile(partial(_broadcast_distance, p=p), dynamic=False)
    return layers


def _rows_for_alternatives(p: float, batch: int, width: int, device: torch.device) -> int:
    """Return how many rows the alternatives are timed on. They are too slow for the whole batch."""
    max_terms = 1 << 29 if p == math.inf else 1 << 26
    if device.type == "cuda":
        max_terms = 1 << 31 if p == math.inf else 1 << 29
    return min(batch, max(8, max_terms // width**2))


def _time_layer(p: float | None, backward: bool, device: torch.device, batch: int, width: int, rounds: int) -> Row:
    """Time one distance layer. If `p` is None, it uses log-sum-exp."""
    step = partial(layer_step, width=width, device=device, backward=backward)
    layer = partial(lse_distance, temperature=8.0) if p is None else partial(lp_distance, p=p)
    workloads = {"ours": step(layer, batch), "dense": step(F.linear, batch)}
    rows = batch
    if p is not None:
        rows = _rows_for_alternatives(p, batch, width, device)
        workloads |= {name: step(alternative, rows) for name, alternative in _alternatives(p, device).items()}
    seconds = median_seconds(workloads, device, rounds)
    speedups = {
        f"× faster than {name}": seconds[name] * batch / rows / seconds["ours"] if name in seconds else None
        for name in ("cdist", "compiled")
    }
    memory = peak_memory(partial(step, layer, batch), partial(step, layer, 32, width=32), device)
    return {
        "ms": 1e3 * seconds["ours"],
        **speedups,
        "in dense layers": seconds["ours"] / seconds["dense"],
        "peak MB": memory.added / 1e6 if memory else None,
    }


def time_layers(device: torch.device, batch: int, width: int, rounds: int) -> list[Row]:
    """Time one layer against `torch.cdist`, a dense layer and, on a GPU, the compiled broadcast formula."""
    cases = {
        "forward, p = ∞": (math.inf, False),
        "with backward, p = ∞": (math.inf, True),
        "with backward, p = 8": (8.0, True),
        "with backward, p = 38": (38.0, True),
        "with backward, p = 1000": (1000.0, True),
        "with backward, log-sum-exp": (None, True),
    }
    return [
        {"case": name, **_time_layer(p, backward, device, batch, width, rounds)}
        for name, (p, backward) in cases.items()
    ]


def training_step(device: torch.device, preset: str, flags: Flags, progress: float = 0.0) -> Workload:
    """Return one training step of a preset, including the optimiser, at a fraction `progress` of its schedule."""
    settings = resolve(preset, {"num_classes": 10, "grad_accum_steps": 1, "mixup": 0.0, **flags})
    batch_size = settings.config.batch_size
    loaded = build_model(settings)
    loaded.model.to(device)
    settings = complete_method(settings, loaded.on_pixels, tuple(loaded.example.shape[1:]))
    stepper = build_stepper(settings, loaded)
    stepper.task.before_step(progress)
    if settings.config.pretrained:  # how many terms the kernels skip also depends on the images
        sample = open_data(None, DataConfig()).for_evaluation(None)
        images, labels = next(eval_batches(sample, loaded.description.data_config, batch_size, device=device))
    else:
        images = torch.rand(batch_size, *loaded.example.shape[1:], device=device)
        labels = torch.randint(10, (batch_size,), device=device)

    def step() -> None:
        stepper.backward([(images, labels)])
        stepper.update(0)

    return step


def time_distance_steps(device: torch.device, batch: int, width: int, rounds: int) -> list[Row]:
    """Time a step of `linf_dist_base` with the paper's CIFAR-10 settings, under each relaxation."""
    cases: dict[str, Flags] = {
        "p = 8": {"p_start": 8},
        "p = 1000": {"p_start": 1000},
        "log-sum-exp": {"relaxation": "lse"},
        "p = ∞": {"relaxation": "none"},
    }
    step = partial(training_step, device, "cifar10")
    rows: list[Row] = []
    for name, flags in cases.items():
        prepare = partial(step, {**flags, "batch_size": batch, "model_kwargs": {"width": width}})
        warm_up = partial(step, {**flags, "batch_size": 32, "model_kwargs": {"width": 32}})
        memory = peak_memory(prepare, warm_up, device)
        seconds = median_seconds({name: prepare()}, device, rounds)[name]
        rows.append({"relaxation": name, "ms": 1e3 * seconds, "peak GB": memory.total / 1e9 if memory else None})
    return rows


def _dense_step(device: torch.device, settings: Settings) -> Workload:
    """Return a step of fused AdamW on a ReLU network whose linear layers have the shapes of the preset's layers."""
    modules = build_model(settings).model.modules()
    layers = [nn.Linear(each.in_features, each.out_features) for each in modules if isinstance(each, Distance)]
    model = nn.Sequential(*(part for layer in layers for part in (layer, nn.ReLU())))[:-1].to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    inputs = torch.rand(settings.config.batch_size, layers[0].in_features, device=device)
    labels = torch.randint(10, (settings.config.batch_size,), device=device)

    def step() -> None:
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    return step


def time_preset_steps(device: torch.device, quick: bool, rounds: int) -> list[Row]:
    """Time each CPU preset in each phase of its relaxation: untrained on noise, and once trained on real images."""
    size: Flags = {"batch_size": 8, "model_kwargs": {"width": 32}} if quick else {}
    cases = [(preset, "untrained", size) for preset in _CPU_PRESETS]
    cases.append(("fashion-mnist-long", "trained", {**size, **_TRAINED}))
    rows: list[Row] = []
    for preset, weights, flags in cases:
        settings = resolve(preset, {"num_classes": 10, **flags})
        start = settings.method.relaxed_fraction
        end = 1 - settings.method.exact_fraction
        phases = {"start": 0.0, "half tightened": (start + end) / 2, "tightest": end - 1e-3, "exact": 1.0}
        workloads = {name: training_step(device, preset, flags, progress) for name, progress in phases.items()}
        workloads["dense"] = _dense_step(device, settings)
        times = {f"{name}, ms": 1e3 * each for name, each in median_seconds(workloads, device, rounds).items()}
        rows.append({"preset": preset, "weights": weights, **times})
    return rows


def time_pyramid_steps(device: torch.device, batch: int, img_size: int, rounds: int) -> list[Row]:
    """Time a step of ViT-Ti/16 under each adversary. On a GPU it uses bfloat16."""
    common = {"batch_size": batch, "img_size": img_size, "amp": device.type == "cuda", "amp_dtype": "bfloat16"}
    cases = {name: {**common, "adversary": name} for name in ("none", "pyramid", "universal-pyramid")}
    cases["pyramid, one attack step"] = {**cases["pyramid"], "attack_steps": 1}
    tiny = {"batch_size": 2, "img_size": 32, "model_kwargs": {"depth": 1}}
    step = partial(training_step, device, "pyramid-vit-ti16")
    memories = {
        name: peak_memory(partial(step, flags), partial(step, {**flags, **tiny}), device)
        for name, flags in cases.items()
    }
    seconds = median_seconds({name: step(flags) for name, flags in cases.items()}, device, rounds)
    standard = memories["none"]
    return [
        {
            "adversary": name,
            "ms": 1e3 * seconds[name],
            "in standard steps": seconds[name] / seconds["none"],
            "peak MB": memory.added / 1e6 if memory else None,
            "in standard peaks": memory.added / max(1, standard.added) if memory and standard else None,
        }
        for name, memory in memories.items()
    ]


@torch.no_grad()
def time_proofs(device: torch.device, batch: int, width: int, rounds: int) -> list[Row]:
    """Time certification on untrained models. This is the slowest case, because every image needs interval bounds."""
    images = torch.rand(batch, 1, 28, 28, device=device)
    labels = torch.zeros(batch, dtype=torch.int64, device=device)
    rows: list[Row] = []
    for family in _CERTIFIED_FAMILIES:
        name = f"{family}_tiny"
        model = create_model(name, width=max(1, width // 64) if "conv" in name else width).to(device).eval()
        workloads = {"forward": partial(model, images), "proof": partial(prove, model, images, labels, 0.1, (0, 1))}
        seconds = median_seconds(workloads, device, rounds)
        rows.append(
            {
                "model": name,
                "µs for each image": 1e6 * seconds["proof"] / batch,
                "in forward passes": seconds["proof"] / seconds["forward"],
            }
        )
    return rows


def _define_parts(device: torch.device, quick: bool) -> dict[str, tuple[str, Callable[[], list[Row]]]]:
    """Return the title of each part, and the function that measures it."""
    on_gpu = device.type == "cuda"
    batch = 32 if quick else 512
    narrow = 32 if quick else 1024
    wide = 64 if quick else 5120
    img_size = 32 if quick else 224
    vit_batch = 128 if on_gpu else 8
    if quick:
        vit_batch = 2

    def rounds(on_cpu: int) -> int:
        if quick:
            return 1
        return 10 if on_gpu else on_cpu

    return {
        "kernels": (
            f"One layer, {narrow} → {narrow}, batch {batch}",
            partial(time_layers, device, batch, narrow, rounds(on_cpu=5)),
        ),
        "wide": (
            f"One layer, {wide} → {wide}, batch {batch}",
            partial(time_layers, device, batch, wide, rounds(on_cpu=1)),
        ),
        "steps": (
            f"A step of linf_dist_base, 6 × {wide}, batch {batch}",
            partial(time_distance_steps, device, batch, wide, rounds(on_cpu=1)),
        ),
        "presets": (
            "A step of each CPU preset in each phase, and of a dense network of the same shape",
            partial(time_preset_steps, device, quick, rounds(on_cpu=5)),
        ),
        "pyramid": (
            f"A step of ViT-Ti/16 at {img_size} × {img_size}, batch {vit_batch}",
            partial(time_pyramid_steps, device, vit_batch, img_size, rounds(on_cpu=7)),
        ),
        "proofs": (
            f"certify at one radius, width {narrow}, batch {batch}",
            partial(time_proofs, device, batch, narrow, rounds(on_cpu=5)),
        ),
    }


def benchmark(
    parts: Sequence[str] = (),
    *,
    device: str | torch.device | None = None,
    threads: int | None = None,
    quick: bool = False,
    json: str | os.PathLike | None = None,
    on_part: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Check the kernels, then time them and whole training steps against alternatives, as `linf bench` does.

    CPU memory is measured in fresh processes, so a script that calls this needs `if __name__ == "__main__":`.

    Args:
        parts: Any of `kernels`, `wide`, `steps`, `presets`, `pyramid` and `proofs`. By default, all of them.
        device: The device to measure. By default it is cuda, if that is available.
        threads: The number of CPU threads. By default it is torch's.
        quick: Whether to use tiny sizes, to test that the benchmark runs.
        json: A file to write the results to.
        on_part: Called with the `title` and `rows` of each part as soon as it has been measured.

    Returns:
        A dictionary with `machine`, and with the `title` and `rows` of each part under that part's name.

    Examples:
        >>> linf_plugins.benchmark(["proofs"], quick=True)["proofs"]["rows"][0]["model"]  # doctest: +SKIP
        'linf_dist_tiny'
    """
    names = parse_value("parts", parts, ListOf(one_of(*PARTS))) or PARTS
    device = choose_device(device)
    definitions = _define_parts(device, quick)
    file = parse_value("json", json, output_file) if json else None
    check_outputs([file])
    previous_threads = torch.get_num_threads()
    torch.set_num_threads(parse_value("threads", threads, integer(1, 4096)) if threads else previous_threads)
    try:
        results: dict[str, Any] = {"machine": describe_machine(device)}
        check_kernels(device)
        for name in names:
            title, measure = definitions[name]
            results[name] = {"title": title, "rows": measure()}
            if on_part:
                on_part(results[name])
    finally:
        torch.set_num_threads(previous_threads)
    if file:
        write_json(file, results)
    return results
