"""`benchmark`."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..runs import check_outputs, output_file, write_json
from ..utils.modules import choose_device
from ..utils.values import ListOf, integer, one_of, parse_value
from .kernels import check_kernels, time_kernels
from .steps import time_distance_steps, time_preset_steps, time_proofs, time_pyramid_steps
from .timing import describe_machine

PARTS = ("kernels", "wide", "steps", "presets", "pyramid", "proofs")


def _parts(device: torch.device, quick: bool) -> dict[str, tuple[str, Callable[[], list]]]:
    """Each part's title, and what measures it."""
    on_gpu = device.type == "cuda"
    batch, narrow, wide, images, side = (32, 32, 64, 2, 32) if quick else (512, 1024, 5120, 128 if on_gpu else 8, 224)

    def timing(measure: Callable[..., list], count: int, size: int, rounds_on_cpu: int) -> Callable[[], list]:
        return partial(measure, device, count, size, 1 if quick else 10 if on_gpu else rounds_on_cpu)

    return {
        "kernels": (f"One layer, {narrow} → {narrow}, batch {batch}", timing(time_kernels, batch, narrow, 5)),
        "wide": (f"One layer, {wide} → {wide}, batch {batch}", timing(time_kernels, batch, wide, 1)),
        "steps": (
            f"A step of linf_dist_base, 6 × {wide}, batch {batch}",
            timing(time_distance_steps, batch, wide, 1),
        ),
        "presets": (
            "A step of each preset for two cores, by phase, and of a dense net of its shape",
            partial(time_preset_steps, device, quick, 1 if quick else 5),
        ),
        "pyramid": (
            f"A step of ViT-Ti/16 at {side} × {side}, batch {images}",
            timing(time_pyramid_steps, images, side, 7),
        ),
        "proofs": (
            f"certify at one radius, width {narrow}, batch {batch}",
            timing(time_proofs, batch, narrow, 5),
        ),
    }


def benchmark(
    parts: Sequence[str] = (),
    *,
    device: Any = None,
    threads: int | None = None,
    quick: bool = False,
    json: str | os.PathLike | None = None,
    on_part: Callable[[dict[str, Any]], None] | None = None,
) -> dict[str, Any]:
    """Check the kernels, and then time them and whole steps beside their peers, as `linf bench` does.

    Memory is measured in fresh processes, so a script that calls this needs `if __name__ == "__main__":`.

    Args:
        parts: Any of `kernels`, `wide`, `steps`, `presets`, `pyramid` and `proofs`. By default all.
        device: By default cuda where there is one.
        threads: By default torch's.
        quick: Tiny sizes, only to see that it runs.
        json: A file to write the results to.
        on_part: Called with each part's `title` and `rows` as soon as it has been measured.

    Returns:
        `machine`, and under each part's name its `title` and `rows`.

    Example:
        >>> linf_plugins.benchmark(["proofs"], quick=True)["proofs"]["rows"][0]["model"]  # doctest: +SKIP
        'linf_dist_tiny'
    """
    names, chosen = parse_value("parts", parts, ListOf(one_of(*PARTS))) or PARTS, choose_device(device)
    known = _parts(chosen, quick)
    file = parse_value("json", json, output_file) if json else None
    check_outputs([file])
    before = torch.get_num_threads()
    torch.set_num_threads(parse_value("threads", threads, integer(1, 4096)) if threads else before)
    try:
        results: dict[str, Any] = {"machine": describe_machine(chosen)}
        check_kernels(chosen)
        for name in names:
            title, measure = known[name]
            results[name] = {"title": title, "rows": measure()}
            if on_part:
                on_part(results[name])
    finally:
        torch.set_num_threads(before)
    if file:
        write_json(file, results)
    return results
