"""Measure how much CPU time `baseline=` adds to a comparison, in the worst case: with no attacks to dilute it.

python benchmarks/baseline_overhead.py
"""

import tempfile
import time

import linf_plugins

MODELS = ["linf_dist_tiny.e01_fmnist", "linf_dist_tiny.e01_fmnist"]
LABELS = ["first", "second"]
REPEATS = 3


def cpu_seconds(baseline: str | None) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        linf_plugins.compare(MODELS, baseline=baseline, labels=LABELS, attacks=["none"], limit=200, output=folder)
        return time.process_time() - start


if __name__ == "__main__":
    cpu_seconds(None)  # the first call compiles kernels and imports matplotlib
    plain, paired = zip(*[(cpu_seconds(None), cpu_seconds(LABELS[0])) for _ in range(REPEATS)], strict=True)
    print(f"without a baseline {min(plain):.2f} s, with one {min(paired):.2f} s")
