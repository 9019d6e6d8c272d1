"""Compiling Triton launches for a GPU that is not there, and reading the result with the tools that Triton ships."""

import math
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from linf_plugins.ops.cuda.packing import GROUP

_LABEL = re.compile(r"(\.L_\w+):")
_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z0-9_]+)(.*)")


class Launch(NamedTuple):
    """A kernel, compiled for the arguments that it would have been launched with."""

    compiled: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]


class Work(NamedTuple):
    """What all the threads of a launch execute."""

    instructions: float
    loads: float


class _AbsentDevice:
    """As much of a driver as Triton needs for compiling."""

    def __init__(self, capability: int | str) -> None:
        self.capability = capability

    def get_current_device(self) -> str:
        return f"absent sm_{self.capability}"  # Triton keeps its compiled kernels apart by this name

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        is_amds = isinstance(self.capability, str)  # such as gfx942
        return GPUTarget("hip", self.capability, 64) if is_amds else GPUTarget("cuda", self.capability, 32)


def compile_launches(work: Callable[[], Any], capability: int | str) -> list[Launch]:
    """Call `work`, whose tensors may be on the meta device. Each kernel that it launches is compiled, and not run."""
    launches, run = [], triton.JITFunction.run

    def compile_only(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        compiled = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        launches.append(Launch(compiled, grid(arguments) if callable(grid) else grid, arguments))

    with (
        mock.patch.object(triton.runtime.driver, "_active", _AbsentDevice(capability)),
        mock.patch.object(triton.JITFunction, "run", compile_only),
    ):
        work()
    return launches


def _read_with(tool: Any, flag: str, launch: Launch) -> str:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(launch.compiled.asm["cubin"])
        return subprocess.run([tool.path, flag, file], capture_output=True, text=True, check=True).stdout


def registers_and_spills(launch: Launch) -> tuple[int, int]:
    """For each thread. The spills are the bytes of its stack."""
    usage = dict(re.findall(r"(REG|STACK):(\d+)", _read_with(triton.knobs.nvidia.cuobjdump, "-res-usage", launch)))
    return int(usage["REG"]), int(usage["STACK"])


def count_thread(assembly: str, turns: float) -> Work:
    """What one thread executes: the loop, if there is one, `turns` times, and everything else once.

    Instructions that a predicate or a forward branch would skip are counted too.
    """
    names: list[str] = []
    labels: dict[str, int] = {}
    loops = []
    for line in assembly.splitlines():
        if label := _LABEL.match(line):
            labels[label[1]] = len(names)
        elif instruction := _INSTRUCTION.match(line):
            target = re.search(r"\.L_\w+", instruction[2])
            if instruction[1] == "BRA" and target and target[0] in labels:
                if labels[target[0]] == len(names):  # the code ends with a branch to itself, and padding
                    break
                loops.append(slice(labels[target[0]], len(names) + 1))
            names.append(instruction[1])
    if len(loops) > 1 or not names:
        raise ValueError(
            f"expected a kernel with at most one loop, but found {len(loops)} in {len(names)} instructions"
        )
    repeated = names[loops[0]] if loops else []
    return Work(len(names) + (turns - 1) * len(repeated), names.count("LDG") + (turns - 1) * repeated.count("LDG"))


def count_launch(launch: Launch) -> Work:
    """For a pair kernel, whose loop takes a chunk or a group of the depth in a turn, or for one with no loop."""
    arguments, turns = launch.arguments, 1.0
    if "groups" in arguments:
        turns = arguments["groups"] * GROUP / arguments.get("CHUNK", GROUP) / launch.grid[1]
    each = count_thread(_read_with(triton.knobs.nvidia.nvdisasm, "-c", launch), turns)
    threads = math.prod(launch.grid) * launch.compiled.metadata.num_warps * 32
    return Work(threads * each.instructions, threads * each.loads)
