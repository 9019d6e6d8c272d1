"""The cores, processor and memory allocator of this process.

Import this module before torch, whose OpenMP runtime reads the environment only once.
"""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# By default GNU's idle threads spin for milliseconds, against other processes and our own data workers.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def cpu_info() -> str:
    """Linux's whole listing, or elsewhere the one line that Python knows."""
    listing = Path("/proc/cpuinfo")
    return listing.read_text() if listing.exists() else platform.processor()


_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """It would walk torch's and timm's modules again and again while they are imported."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """glibc hands large blocks back to the system at once, and faulting them in again costs a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
