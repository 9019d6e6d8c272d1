"""Measure the time and the peak memory of a workload."""

import multiprocessing
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

from ..utils.system import cpu_info

Workload = Callable[[], object]
Layer = Callable[[Tensor, Tensor], Tensor]
"""A function of the inputs and the weights, such as `lp_distance`."""

_BURST_SECONDS = 0.1
"""In each round, a workload is repeated for at least this long."""


class Memory(NamedTuple):
    """Peak memory, in bytes."""

    added: int
    """The increase that a workload and its preparation cause."""
    total: int


def describe_machine(device: torch.device) -> str:
    """Return one line that names the hardware and the version of torch."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    match = re.search(r"model name\s*: (.*)", cpu_info())
    processor = match[1] if match else platform.processor() or platform.machine()
    if device.type != "cpu":
        return f"{device.type} on {processor}, torch {torch.__version__}"
    capability = torch.backends.cpu.get_cpu_capability()
    return f"{processor}, {capability}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def layer_step(layer: Layer, batch: int, width: int, device: torch.device, backward: bool) -> Workload:
    """Return a workload that runs a square layer on normally distributed operands."""
    generator = torch.Generator().manual_seed(0)
    weight, x, grad = (torch.randn(rows, width, generator=generator).to(device) for rows in (width, batch, batch))
    if not backward:
        return lambda: layer(x, weight)
    operands = (x.requires_grad_(), weight.requires_grad_())
    return lambda: torch.autograd.grad(layer(*operands), operands, grad)


def _synchronize(device: torch.device) -> None:
    if device.type == "mps":  # unlike the others, this function accepts no device
        torch.mps.synchronize()
    else:
        torch.get_device_module(device).synchronize(device)


def _time_once(workload: Workload, device: torch.device) -> float:
    _synchronize(device)
    start = time.perf_counter()
    workload()
    _synchronize(device)
    return time.perf_counter() - start


def median_seconds(workloads: Mapping[str, Workload], device: torch.device, rounds: int) -> dict[str, float]:
    """Return the median time of each workload after a warm-up. They are interleaved to even out system load."""
    times: dict[str, list[float]] = {name: [] for name in workloads}
    for workload in workloads.values():
        workload()
    for _ in range(rounds):
        for name, workload in workloads.items():
            end = time.perf_counter() + _BURST_SECONDS
            times[name].append(_time_once(workload, device))
            while time.perf_counter() < end:
                times[name].append(_time_once(workload, device))
    return {name: median(seconds) for name, seconds in times.items()}


def _prepare_and_run(prepare: Callable[[], Workload]) -> None:
    workload = prepare()
    workload()
    workload()  # only the second training step starts with the optimiser's state allocated


def _peak_resident_bytes() -> int:
    import resource  # Windows does not have this module

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measure_process(prepare: Callable[[], Workload], warm_up: Callable[[], Workload], threads: int) -> Memory:
    torch.set_num_threads(threads)
    warm_up()()
    before = _peak_resident_bytes()
    _prepare_and_run(prepare)
    peak = _peak_resident_bytes()
    return Memory(peak - before, peak)


def peak_memory(
    prepare: Callable[[], Workload], warm_up: Callable[[], Workload], device: torch.device
) -> Memory | None:
    """Return the peak memory of a workload, or None where it cannot be measured: on a Windows CPU, and on Apple's GPUs.

    On a CPU this is the resident memory of a fresh process whose allocator releases freed blocks immediately.

    Args:
        prepare: Creates the workload.
        warm_up: Creates a tiny version of it, which is run first to load the libraries.
        device: The device that the workload runs on.
    """
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        _prepare_and_run(prepare)
        peak = torch.cuda.max_memory_allocated(device)
        return Memory(peak - before, peak)
    if device.type != "cpu" or "forkserver" not in multiprocessing.get_all_start_methods():
        return None
    context = multiprocessing.get_context("forkserver")  # a spawned process would inherit this process's peak
    context.set_forkserver_preload([__name__])
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure_process, prepare, warm_up, torch.get_num_threads()).result()
