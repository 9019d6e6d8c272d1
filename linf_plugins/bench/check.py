"""`check`."""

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
from ..ops.first_use import no_fallback
from ..runs import check_outputs, output_file, write_json
from ..training.train import train
from ..utils.modules import choose_device
from ..utils.values import parse_value
from .kernels import check_kernels, in_dense_layers
from .timing import describe_machine

_LIBRARIES = ("linf-plugins", "torch", "timm", "numba", "triton")
_MIN_CERTIFIED = 50
"""A sound short run certifies over 60% of the sample."""
_FOLDERS = re.compile(r"(?:[A-Za-z]:|~|(?<![\w.]))[\\/](?:[^\\/:\"'\n]+[\\/])+")


def _kernels(device: torch.device) -> str:
    check_kernels(device)
    return "they agree with the float64 reference"


def _speed(device: torch.device) -> str:
    ratios = ", ".join(f"{name} {ratio:.2g}" for name, ratio in in_dense_layers(device).items())
    return f"a layer's step, in dense layers' steps: {ratios}"


def _short_run(relaxation: str, device: torch.device) -> str:
    with tempfile.TemporaryDirectory() as scratch, no_fallback():
        run = train(epochs=3, relaxation=relaxation, device=str(device), output=scratch, attacks=[], workers=0)
    if not (certified := run.results["certified"]) >= _MIN_CERTIFIED:
        raise FloatingPointError(f"it certifies only {certified:.1f}%")
    return f"{certified:.1f}% certified"


def _proof_under_attack(device: torch.device) -> str:
    """Every device must prove as many images as the CPU does."""
    settings: dict[str, Any] = {"limit": 64, "workers": 0}
    with no_fallback():
        audited = evaluate("linf_dist_tiny.e01_fmnist", audit=True, device=str(device), **settings)["audited"]
    on_cpu = evaluate("linf_dist_tiny.e01_fmnist", attacks=[], device="cpu", **settings)
    if audited != round(on_cpu["certified"] * on_cpu["images"] / 100):
        raise FloatingPointError(f"it certifies {audited} images, and the CPU {on_cpu['certified']:.1f}% of 64")
    return f"{audited} certified images were attacked, and none broke"


CHECKS: dict[str, Callable[[torch.device], str]] = {
    "kernels": _kernels,
    "speed": _speed,
    "a run under ℓp": partial(_short_run, "lp"),
    "a run under log-sum-exp": partial(_short_run, "lse"),
    "proofs": _proof_under_attack,
}


def check(device: Any = None, json: str | os.PathLike | None = None) -> dict[str, Any]:
    """Try every kernel, two short runs and a proof under attack on a device, as `linf check` does.

    Args:
        device: By default cuda where there is one.
        json: A file to write the results to. It names no folder, so it can go into a bug report.

    Returns:
        `passed`, the `machine`, the `versions`, and under `checks` each one's `passed`, `seconds` and `detail`.

    Example:
        >>> linf_plugins.check()["passed"]  # doctest: +SKIP
        True
    """
    chosen, file = choose_device(device), parse_value("json", json, output_file) if json else None
    check_outputs([file])
    outcomes = {}
    for name, run in CHECKS.items():
        start = time.perf_counter()
        try:
            passed, detail = True, run(chosen)
        except Exception as error:  # whatever it is, the report must have it
            passed, detail = False, _FOLDERS.sub("…/", f"{type(error).__name__}: {error}")
        outcomes[name] = {"passed": passed, "seconds": time.perf_counter() - start, "detail": detail}
    installed = {each.name.replace("_", "-"): each.version for each in metadata.distributions()}
    results = {
        "passed": all(outcome["passed"] for outcome in outcomes.values()),
        "machine": f"{describe_machine(chosen)}, {platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version()} | {name: installed.get(name) for name in _LIBRARIES},
        "checks": outcomes,
    }
    if file:
        write_json(file, results)
    return results
