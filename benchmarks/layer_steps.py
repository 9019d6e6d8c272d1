"""A step of one layer, of 512 × 1024 × 1024 on N(0, 1) data, with the CPU's kernels and with stock torch alone.

python benchmarks/layer_steps.py
"""

from functools import partial
from unittest import mock

import torch

from linf_plugins import lp_distance, lse_distance
from linf_plugins.bench.kernels import layer_step
from linf_plugins.bench.timing import Work, describe_machine, median_seconds
from linf_plugins.ops import operands, reference

CPU = torch.device("cpu")


def without_kernels(step: Work) -> None:
    with mock.patch.object(operands, "_cpu_back_end", lambda: reference):
        step()


if __name__ == "__main__":
    layers = {"dense, float32": torch.nn.functional.linear}
    layers |= {f"p = {p}": partial(lp_distance, p=p) for p in (8, 38, 1000, float("inf"))}
    smooth = {"log-sum-exp, float32": False, "log-sum-exp, bfloat16": True}
    layers |= {name: partial(lse_distance, temperature=8, bfloat16=half) for name, half in smooth.items()}
    steps = {name: layer_step(layer, 512, 1024, CPU, backward=True) for name, layer in layers.items()}
    steps |= {f"{name}, without kernels": partial(without_kernels, steps[name]) for name in smooth}
    seconds = median_seconds(steps, CPU, rounds=10)
    print(describe_machine(CPU))
    for name, each in seconds.items():
        print(f"{name}: {1e3 * each:.1f} ms, or {each / seconds['dense, float32']:.2f} dense steps")
