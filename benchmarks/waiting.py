"""How long the whole of `linf train` takes: the first time, later, and beside another.

    python benchmarks/waiting.py [flags of linf train]

The kernels are compiled into a new folder. Run it on a machine that is otherwise idle.
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

ROUNDS = 3


def seconds(*commands: list[str]) -> float:
    """Until the last of them has ended. They start together."""
    start = time.perf_counter()
    processes = [subprocess.Popen([sys.executable, *command], stdout=subprocess.DEVNULL) for command in commands]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit("a command failed")
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["NUMBA_CACHE_DIR"] = scratch
        train, imports = (
            ["-m", "linf_plugins", "train", "--output", scratch, *sys.argv[1:]],
            ["-c", "import torch, timm"],
        )
        seconds(["-c", "import linf_plugins"])  # so that the first run does not also wait for the disk
        first = seconds(train)
        importing, later = map(median, zip(*[(seconds(imports), seconds(train)) for _ in range(ROUNDS)], strict=True))
        together = seconds(train, train)
    print(f"import torch, timm: {importing:.1f} s")
    print(f"A later run: {later:.1f} s, or {later / importing:.2f} imports")
    print(f"The first run: {first:.1f} s, or {first / later:.2f} later ones")
    print(f"Two at once: {together:.1f} s, or {together / later:.2f} runs alone")
