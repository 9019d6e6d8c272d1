"""Time a step of pyramid-vit-randaugment by the fraction attacked, in CPU time: python benchmarks/attack_fraction.py"""

import statistics
import time
from collections.abc import Callable

import torch

from linf_plugins.bench.benchmark import training_step

ROUNDS = 30
CASES = {
    "no adversary": {"adversary": "none"},
    "half of the batch": {"attack_fraction": 0.5},
    "the whole batch": {"attack_fraction": 1},
}


def duration(step: Callable[[], object]) -> float:
    start = time.process_time()
    step()
    return time.process_time() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    steps = {
        name: training_step(torch.device("cpu"), "pyramid-vit-randaugment", flags) for name, flags in CASES.items()
    }
    rounds = [{name: duration(step) for name, step in steps.items()} for _ in range(ROUNDS)]
    seconds = {name: statistics.median(times[name] for times in rounds) for name in steps}
    for name, each in seconds.items():
        print(f"{name}: {1e3 * each:.1f} ms, {each / seconds['no adversary']:.2f} standard steps")
