"""Test the installation on one device, as `linf check` does."""

import math
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch

from ..evaluation import evaluate
from ..ops import lp_distance, lse_distance, sparse
from ..ops.first_use import check_kernels, no_fallback
from ..runs import check_outputs, output_file, write_json
from ..training.train import train
from ..utils.modules import choose_device
from ..utils.values import parse_value
from .timing import Layer, describe_machine, layer_step, median_seconds

_LIBRARIES = ("linf-plugins", "torch", "timm", "numba", "triton")
_MIN_CERTIFIED = 50
"""A correct short run certifies over 60% of the bundled sample."""
_PRETRAINED = "linf_dist_tiny.e01_fmnist"
_AUDITED_IMAGES = 64
_FOLDERS = re.compile(r"(?:[A-Za-z]:|~|(?<![\w.]))[\\/](?:[^\\/:\"'\n]+[\\/])+")
"""Matches the folders of an absolute path, which may contain the user's name."""


def _check_kernels(device: torch.device) -> str:
    backend = check_kernels(device)
    if device.type == "cpu":  # pruned layers have kernels only there
        with no_fallback():
            sparse.run_all_kernels()
    return f"{backend} agrees with the reference on the CPU"


def _check_speed(device: torch.device) -> str:
    layers: dict[str, Layer] = {
        "p = ∞": partial(lp_distance, p=math.inf),
        "p = 8": partial(lp_distance, p=8),
        "p = 1000": partial(lp_distance, p=1000),
        "log-sum-exp": partial(lse_distance, temperature=8),
        "dense": torch.nn.functional.linear,
    }
    steps = {name: layer_step(layer, 512, 1024, device, backward=True) for name, layer in layers.items()}
    seconds = median_seconds(steps, device, rounds=3)
    dense = seconds.pop("dense")
    ratios = ", ".join(f"{name}: {each / dense:.2g}" for name, each in seconds.items())
    return f"time relative to a dense layer: {ratios}"


def _check_training(relaxation: str, device: torch.device) -> str:
    # Windows cannot delete a file that is still open, which is no reason to fail the check.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, no_fallback():
        run = train(epochs=3, relaxation=relaxation, device=str(device), output=folder, attacks=[], workers=0)
    certified = run.results["certified"]
    if not certified >= _MIN_CERTIFIED:
        raise FloatingPointError(f"the trained model certifies only {certified:.1f}%")
    return f"{certified:.1f}% certified"


def _check_certificates(device: torch.device) -> str:
    """Attack the certified images of a pretrained model, and require that the CPU certifies equally many."""
    with no_fallback():
        audited = evaluate(_PRETRAINED, audit=True, device=str(device), limit=_AUDITED_IMAGES, workers=0)["audited"]
    on_cpu = evaluate(_PRETRAINED, attacks=[], device="cpu", limit=_AUDITED_IMAGES, workers=0)
    expected = round(on_cpu["certified"] * on_cpu["images"] / 100)
    if audited != expected:
        raise FloatingPointError(f"this device certifies {audited} images, but the CPU certifies {expected}")
    return f"{audited} certified images were attacked, and no attack succeeded"


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "kernels": _check_kernels,
    "speed": _check_speed,
    "a run under ℓp": partial(_check_training, "lp"),
    "a run under log-sum-exp": partial(_check_training, "lse"),
    "proofs": _check_certificates,
}
"""Each check returns a description of its result, or raises."""


def check(device: str | torch.device | None = None, json: str | os.PathLike | None = None) -> dict[str, Any]:
    """Test a device, as `linf check` does: run every kernel, train twice briefly, and attack certified images.

    Args:
        device: The device to test. By default it is cuda, if that is available.
        json: A file to write the results to. It contains no folder names, so it can be attached to a bug report.

    Returns:
        A dictionary with `passed`, `machine`, `versions` and `checks`. The last holds the `passed`, `seconds` and
        `detail` of each check.

    Examples:
        >>> linf_plugins.check()["passed"]  # doctest: +SKIP
        True
    """
    device = choose_device(device)
    file = parse_value("json", json, output_file) if json else None
    check_outputs([file])
    outcomes = {}
    for name, run_check in CHECKS.items():
        start = time.perf_counter()
        try:
            detail = run_check(device)
            passed = True
        except Exception as error:  # every kind of failure belongs in the report
            detail = _FOLDERS.sub("…/", f"{type(error).__name__}: {error}")
            passed = False
        outcomes[name] = {"passed": passed, "seconds": time.perf_counter() - start, "detail": detail}
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    results = {
        "passed": all(outcome["passed"] for outcome in outcomes.values()),
        "machine": f"{describe_machine(device)}, {platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version()} | {name: installed.get(name) for name in _LIBRARIES},
        "checks": outcomes,
    }
    if file:
        write_json(file, results)
    return results
