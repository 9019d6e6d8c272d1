"""Clocks and memory gauges."""

import multiprocessing
import os
import platform
import re
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from statistics import median
from typing import Any
from unittest import mock

import torch

from ..utils.system import cpu_info

Work = Callable[[], Any]
Row = dict[str, str | float | None]
_BURST_SECONDS = 0.1


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = re.search(r"model name\s*: (.*)", cpu_info())
    processor = name[1] if name else platform.processor() or platform.machine()
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{processor}, {vectors}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _seconds(work: Work, device: torch.device) -> float:
    torch.get_device_module(device).synchronize(device)
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize(device)
    return time.perf_counter() - start


def median_seconds(works: Mapping[str, Work], device: torch.device, rounds: int) -> dict[str, float]:
    """Each one's time, after a warm-up. They take turns, so that a busy spell slows all alike."""
    times: dict[str, list[float]] = {name: [] for name in works}
    for work in works.values():
        work()
    for _ in range(rounds):
        for name, work in works.items():
            end = time.perf_counter() + _BURST_SECONDS
            times[name].append(_seconds(work, device))
            while time.perf_counter() < end:
                times[name].append(_seconds(work, device))
    return {name: median(seconds) for name, seconds in times.items()}


def _peak_resident() -> int:
    import resource  # not on Windows

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _measure_alone(prepare: Callable[[], Work], warm_up: Callable[[], Work], threads: int) -> tuple[int, int]:
    torch.set_num_threads(threads)
    warm_up()()
    before, work = _peak_resident(), prepare()
    work()
    work()  # the second call holds the optimiser's state as well
    return _peak_resident() - before, _peak_resident()


def peak_bytes(prepare: Callable[[], Work], warm_up: Callable[[], Work], device: torch.device) -> tuple[int, int]:
    """The peak memory that `prepare` and its work add, and the peak in all.

    `warm_up` is a tiny case that loads the libraries.
    On a CPU this is the resident memory of a fresh process, in which the allocator hands freed blocks back at once.
    """
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work = prepare()
        work()
        work()
        return torch.cuda.max_memory_allocated(device) - before, torch.cuda.max_memory_allocated(device)
    context = multiprocessing.get_context("forkserver")  # a spawned process would inherit this one's peak
    context.set_forkserver_preload([__name__])
    with mock.patch.dict(os.environ, MALLOC_MMAP_THRESHOLD_="65536"), ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure_alone, prepare, warm_up, torch.get_num_threads()).result()
