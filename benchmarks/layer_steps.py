"""Time the forward and backward pass of one 512 × 1024 × 1024 layer on a CPU, with normally distributed operands.

    python benchmarks/layer_steps.py

Log-sum-exp is also timed without the Numba kernels, in plain PyTorch.
"""

import math
from functools import partial
from unittest import mock

import torch

from linf_plugins import lp_distance, lse_distance
from linf_plugins.bench.timing import Workload, describe_machine, layer_step, median_seconds
from linf_plugins.ops import operands, reference

CPU = torch.device("cpu")


def run_without_kernels(step: Workload) -> None:
    with mock.patch.object(operands, "load_backend", lambda device: reference):
        step()


if __name__ == "__main__":
    layers = {"dense, float32": torch.nn.functional.linear}
    layers |= {f"p = {p}": partial(lp_distance, p=p) for p in (8, 38, 1000, math.inf)}
    uses_bfloat16 = {"log-sum-exp, float32": False, "log-sum-exp, bfloat16": True}
    layers |= {name: partial(lse_distance, temperature=8, bfloat16=flag) for name, flag in uses_bfloat16.items()}
    steps = {name: layer_step(layer, 512, 1024, CPU, backward=True) for name, layer in layers.items()}
    steps |= {f"{name}, without kernels": partial(run_without_kernels, steps[name]) for name in uses_bfloat16}
    seconds = median_seconds(steps, CPU, rounds=10)
    print(describe_machine(CPU))
    for name, each in seconds.items():
        print(f"{name}: {1e3 * each:.1f} ms, or {each / seconds['dense, float32']:.2f} dense steps")
