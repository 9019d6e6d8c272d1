"""Count the registers, spills, instructions and loads of the GPU kernels. This needs Triton, but no GPU.

    python benchmarks/machine_code.py

Each operation is compiled as it would be launched for a 5120 → 5120 layer at batch size 512, and is disassembled with
the tools that Triton ships. The counts cover everything that all threads of its Triton kernels execute, divided by the
layer's number of terms. PyTorch's own operations around the kernels are not counted. The counts are not timings.
"""

import math
import re
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from linf_plugins.bench.benchmark import Row
from linf_plugins.bench.timing import Workload
from linf_plugins.cli.info import print_part
from linf_plugins.ops import cuda, first_use
from linf_plugins.ops.backend import NeedsGrad, Route, Saved
from linf_plugins.ops.cuda.tiles import GROUP

BATCH = 512
WIDTH = 5120
LABEL = re.compile(r"(\.L_\w+):")
INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z0-9_]+)(.*)")


class Launch(NamedTuple):
    """A kernel that was compiled for the arguments of one launch."""

    compiled: CompiledKernel
    grid: tuple[int, ...]
    arguments: dict


class Counts(NamedTuple):
    instructions: float
    loads: float


class StubDriver:
    """The part of a driver that Triton needs to compile for a target, such as 90 for sm_90, or "gfx942"."""

    def __init__(self, target: int | str) -> None:
        self.target = target

    def get_current_device(self) -> str:
        return f"stub {self.target}"  # Triton keeps a separate kernel cache for each device

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        if isinstance(self.target, str):
            return GPUTarget("hip", self.target, 64)
        return GPUTarget("cuda", self.target, 32)


def compile_launches(workload: Workload, target: int | str) -> list[Launch]:
    """Call a workload on meta tensors, and compile each kernel that it launches instead of running it."""
    launches = []
    run = triton.JITFunction.run

    def compile_only(kernel: triton.JITFunction, *args: object, grid: tuple, warmup: bool, **kwargs: object) -> None:
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        launches.append(Launch(run(kernel, *args, grid=grid, warmup=True, **kwargs), grid, arguments))

    with (
        mock.patch.object(triton.runtime.driver, "_active", StubDriver(target)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(first_use, "_passes", lambda *_: True),
        first_use.no_fallback(),
    ):
        workload()
    return launches


def run_tool(tool: str, flag: str, launch: Launch) -> str:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(launch.compiled.asm["cubin"])
        return subprocess.run([tool, flag, file], capture_output=True, text=True, check=True).stdout


def registers_and_spills(launch: Launch) -> tuple[int, int]:
    """Return the registers of one thread, and the bytes that it spills to its stack."""
    usage = dict(re.findall(r"(REG|STACK):(\d+)", run_tool(triton.knobs.nvidia.cuobjdump.path, "-res-usage", launch)))
    return int(usage["REG"]), int(usage["STACK"])


def count_thread(assembly: str, iterations: float) -> Counts:
    """Count what one thread executes: its loop, if it has one, `iterations` times, and everything else once.

    Instructions that a predicate or a forward branch would skip are counted too.
    """
    opcodes: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in assembly.splitlines():
        if label := LABEL.match(line):
            labels[label[1]] = len(opcodes)
        elif instruction := INSTRUCTION.match(line):
            target = re.search(r"\.L_\w+", instruction[2])
            if instruction[1] == "BRA" and target and target[0] in labels:
                if labels[target[0]] == len(opcodes):  # the code ends with a branch to itself, followed by padding
                    break
                loops.append(slice(labels[target[0]], len(opcodes) + 1))
            opcodes.append(instruction[1])
    if len(loops) > 1 or not opcodes:
        raise ValueError(f"expected at most one loop, but found {len(loops)} in {len(opcodes)} instructions")
    body = opcodes[loops[0]] if loops else []
    repeats = iterations - 1
    return Counts(len(opcodes) + repeats * len(body), opcodes.count("LDG") + repeats * body.count("LDG"))


def count_launch(launch: Launch) -> Counts:
    """Count what all threads execute, for a kernel with no loop, or a pairwise kernel with one loop over the depth."""
    iterations = 1.0
    if "groups" in launch.arguments:
        depth = launch.arguments["groups"] * GROUP.value / launch.grid[1]
        iterations = depth / launch.arguments.get("CHUNK", GROUP.value)
    per_thread = count_thread(run_tool(triton.knobs.nvidia.nvdisasm.path, "-c", launch), iterations)
    threads = math.prod(launch.grid) * launch.compiled.metadata.num_warps * 32
    return Counts(threads * per_thread.instructions, threads * per_thread.loads)


def meta_matrix(rows: int = BATCH, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(rows, WIDTH, dtype=dtype, device="meta")


def pairwise_operations() -> dict[str, Workload]:
    """Return the operations that visit every term."""
    x = meta_matrix()
    weight = meta_matrix(WIDTH)
    operations: dict[str, Workload] = {
        "interval bounds": partial(cuda.linf_bounds, x, x, weight),
        "SortNet, ten ranks": partial(cuda.sorted_forward, x, x, weight, x.new_empty(10)),
    }
    for suffix, mask in {"": None, ", masked": meta_matrix(dtype=torch.bool)}.items():
        operations[f"ℓ∞ forward{suffix}"] = partial(cuda.linf_forward, x, weight, mask)
        for p in (8, 100):
            backward = partial(cuda.lp_backward, x, x, weight, mask, p, Saved(Route.PEAK_SCALED, x, x))
            operations[f"ℓp forward, p = {p}{suffix}"] = partial(cuda.lp_forward, x, weight, mask, p)
            operations[f"ℓp backward, inputs, p = {p}{suffix}"] = partial(backward, NeedsGrad(x=True, weight=False))
            operations[f"ℓp backward, weights, p = {p}{suffix}"] = partial(backward, NeedsGrad(x=False, weight=True))
    return operations


def other_operations() -> dict[str, Workload]:
    x = meta_matrix()
    weight = meta_matrix(WIDTH)
    flags = meta_matrix(dtype=torch.bool)

    def elementwise() -> None:
        for dtype in (torch.bfloat16, torch.float32):
            factors, _ = cuda.lse_factors(x, 8.0, dtype)
            cuda.lse_contract(factors, factors, x.new_empty(()))

    def repair() -> None:
        for mask in (None, flags):
            cuda.lse_repair_forward(x, weight, mask, 8.0, flags, x)
            cuda.lse_repair_backward(x, x, weight, mask, 8.0, flags, (x, weight))

    return {
        "log-sum-exp, elementwise": elementwise,
        "log-sum-exp, repair": repair,
        "ℓp decay": partial(cuda.decay_direction, weight, 8.0),
    }


def inspect_operation(name: str, workload: Workload, target: int, count: Callable[[Launch], Counts] | None) -> Row:
    launches = compile_launches(workload, target)
    usage = [registers_and_spills(launch) for launch in launches]
    counts = [count(launch) for launch in launches] if count else []
    terms = BATCH * WIDTH * WIDTH
    return {
        "operation": name,
        "registers": max(registers for registers, _ in usage),
        "spilled bytes": max(spills for _, spills in usage),
        "instructions per term": sum(each.instructions for each in counts) / terms if counts else None,
        "loads per term": sum(each.loads for each in counts) / terms if counts else None,
    }


def inspect_kernels(target: int) -> list[Row]:
    """Return one row for each operation. The target is 80 for an A100, or 90 for an H100."""
    rows = [inspect_operation(name, each, target, count_launch) for name, each in pairwise_operations().items()]
    return rows + [inspect_operation(name, each, target, None) for name, each in other_operations().items()]


if __name__ == "__main__":
    for target in (80, 90):
        print_part(
            {"title": f"A {WIDTH} → {WIDTH} layer at batch {BATCH}, sm_{target}", "rows": inspect_kernels(target)}
        )
