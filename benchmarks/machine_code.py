"""What the GPU kernels cost, read from their machine code. It needs Triton, but no GPU.

    python benchmarks/machine_code.py [--quick]

Each operation is compiled as it would be launched for a layer of 5120 → 5120 at batch 512. Its count is all that all
threads of its Triton kernels execute, with set-up, stores and the search for argmax, over the layer's pairs.
PyTorch's copies and elementwise steps around the kernels are left out.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from machine_code_reader import compile_launches, count_launch, registers_and_spills

from linf_plugins.bench.timing import Row
from linf_plugins.cli.info import print_part
from linf_plugins.ops.back_end import Route, Saved, Wanted
from linf_plugins.ops.cuda import decay, elementwise, finite, intervals, ranking, repair
from linf_plugins.ops.cuda.launching import TILES, forced_tile
from linf_plugins.ops.orders import is_unrolled

Operations = dict[str, Callable[[], Any]]

_BATCH, _WIDTH = 512, 5120
_INSTRUCTIONS, _LOADS = "instructions a pair", "loads a pair"
_INFINITY = "∞, with the place"
_PASSES = "sum of powers", "inputs' gradient", "weights' gradient"
_ORDERS = 8, 897
"""The first p of the papers' schedule, and of all that `fast_order` gives, the one with the most products."""
_GPUS = {"sm_80": ("A100", 9.7e12), "sm_90": ("H100", 3e13)}
"""Float32 thread instructions a second."""
_FIRST_PAIRS = _BATCH * 3072 * _WIDTH
_LATER_PAIRS = _BATCH * _WIDTH * (4 * _WIDTH + 10)
"""Of `linf_dist_base` on CIFAR-10. Its first layer needs no gradient for its inputs."""


def _matrix(rows: int = _BATCH, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(rows, _WIDTH, dtype=dtype, device="meta")


def power_passes(p: float, masked: bool) -> Operations:
    """The passes at a finite p that come after the one at ∞."""
    x, weight, entries, unrolled = _matrix(), _matrix(_WIDTH), _matrix(), is_unrolled(p)
    mask = _matrix(dtype=torch.bool) if masked else None
    backward = partial(finite.backward, entries, x, weight, mask, p, Saved(Route.OWN_PEAK, entries, entries, entries))
    works: tuple[Callable[[], Any], ...] = (
        partial(finite.forward, x, weight, mask, p, (entries, entries), unrolled),
        partial(backward, Wanted(x=True, weight=False), unrolled),
        partial(backward, Wanted(x=False, weight=True), unrolled),
    )
    order, suffix = f"p = {p:g}" if unrolled else "any other p", ", masked" if masked else ""
    return {f"{order}, {name}{suffix}": work for name, work in zip(_PASSES, works, strict=True)}


def pair_operations(quick: bool) -> Operations:
    x, weight = _matrix(), _matrix(_WIDTH)
    operations: Operations = {_INFINITY: partial(ranking.largest, x, weight, None)}
    if quick:
        return operations | power_passes(_ORDERS[0], masked=False)
    operations[f"{_INFINITY}, masked"] = partial(ranking.largest, x, weight, _matrix(dtype=torch.bool))
    operations["bounds"] = partial(intervals.bounds, x, x, weight)
    operations["SortNet, ten ranks"] = partial(ranking.ranked, x, x, weight, x.new_empty(10))
    for p in (*_ORDERS, math.pi):
        operations |= power_passes(p, masked=False) | power_passes(p, masked=True)
    return operations


def other_operations() -> Operations:
    x, weight, flags = _matrix(), _matrix(_WIDTH), _matrix(dtype=torch.bool)

    def around_products() -> None:
        for dtype in (torch.bfloat16, torch.float32):
            factors, _ = elementwise.exponentials(x, 8.0, dtype)
            elementwise.contract(factors, factors, x.new_empty(()))

    def mend() -> None:
        for mask in (None, flags):
            repair.smooth_slopes(x, x, weight, mask, 8.0, flags, (x, weight))

    return {
        "log-sum-exp, around the products": around_products,
        "log-sum-exp, lost entries": mend,
        "ℓp decay": partial(decay.decay_direction, weight, 8.0),
    }


def inspect_operation(name: str, work: Callable[[], Any], capability: int, visits_pairs: bool = True) -> Row:
    """Each figure is the worst among the tiles that the autotuner may pick."""
    usage, instructions, loads, pairs = [], [], [], _BATCH * _WIDTH * _WIDTH
    for index in range(len(TILES)):
        with forced_tile(index):
            launches = compile_launches(work, capability)
        usage += [registers_and_spills(launch) for launch in launches]
        if visits_pairs:
            counts = [count_launch(launch) for launch in launches]
            instructions.append(sum(count.instructions for count in counts) / pairs)
            loads.append(sum(count.loads for count in counts) / pairs)
    return {
        "operation": name,
        "target": f"sm_{capability}",
        "registers": max(registers for registers, _ in usage),
        "spilled bytes": max(spills for _, spills in usage),
        _INSTRUCTIONS: max(instructions, default=None),
        _LOADS: max(loads, default=None),
    }


def inspect_kernels(capability: int, quick: bool = False) -> list[Row]:
    """Registers, spills, and instructions and global loads for each pair, with a row for each operation.

    Args:
        capability: What to compile for: 80 for an A100, 90 for an H100.
        quick: Whether to take only ∞ and p = 8.
    """
    rows = [inspect_operation(name, work, capability) for name, work in pair_operations(quick).items()]
    if not quick:
        rows += [inspect_operation(name, work, capability, False) for name, work in other_operations().items()]
    return rows


def estimate_steps(rows: list[Row]) -> list[Row]:
    """The time that those instructions imply for a training step of the 6 × 5120 net at batch 512.

    It supposes that the GPU never stalls, and leaves out all but the pair kernels, so a real step takes longer.

    Args:
        rows: From `inspect_kernels`, for sm_80, sm_90 or both.
    """
    pairs, estimates = _FIRST_PAIRS + _LATER_PAIRS, []
    for target, (gpu, rate) in _GPUS.items():
        cost = {row["operation"]: float(row[_INSTRUCTIONS] or 0) for row in rows if row["target"] == target}
        if _INFINITY not in cost:
            continue
        steps = {"p = ∞": pairs * cost[_INFINITY]}
        for p in _ORDERS:
            names = [f"p = {p}, {name}" for name in _PASSES]
            if all(name in cost for name in names):
                powers, of_x, of_weight = (cost[name] for name in names)
                steps[f"p = {p}"] = pairs * (cost[_INFINITY] + powers + of_weight) + _LATER_PAIRS * of_x
        for step, instructions in steps.items():
            estimate: Row = {"step": step, "GPU": gpu, "estimated ms, not measured": 1e3 * instructions / rate}
            estimates.append(estimate)
    return estimates


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="only ∞ and p = 8")
    quick = parser.parse_args().quick
    counted = [row for capability in (80, 90) for row in inspect_kernels(capability, quick)]
    print_part({"title": "One layer of 5120 → 5120, at batch 512", "rows": counted})
    print_part({"title": "A step of linf_dist_base that those instructions imply", "rows": estimate_steps(counted)})
