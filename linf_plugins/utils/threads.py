"""Sharing cores. This must be imported before torch, whose OpenMP runtime reads the environment once."""

import os

# By default GNU's idle threads spin for milliseconds, against other processes and our own data workers.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
