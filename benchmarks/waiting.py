"""Time the whole `linf train` command: its first run, a later run, and two runs at once.

    python benchmarks/waiting.py [flags of linf train]

The kernels are compiled into a new folder. Keep the machine otherwise idle.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

ROUNDS = 3


def time_commands(*commands: list[str]) -> float:
    """Start Python commands together, and return the seconds until the last one finishes."""
    start = time.perf_counter()
    processes = [subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) for command in commands]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit("a command failed")
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NUMBA_CACHE_DIR"] = folder
        train = ["-m", "linf_plugins", "train", "--output", folder, *sys.argv[1:]]
        imports = ["-c", "import torch, timm"]
        time_commands(["-c", "import linf_plugins"])  # warms the disk cache, which the first run should not pay for
        first = time_commands(train)
        rounds = [(time_commands(imports), time_commands(train)) for _ in range(ROUNDS)]
        importing, later = map(median, zip(*rounds, strict=True))
        together = time_commands(train, train)
    print(f"import torch, timm: {importing:.1f} s")
    print(f"A later run: {later:.1f} s, or {later / importing:.2f} times the imports")
    print(f"The first run: {first:.1f} s, or {first / later:.2f} times a later run")
    print(f"Two runs at once: {together:.1f} s, or {together / later:.2f} times one run")
