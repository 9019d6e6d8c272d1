"""Launching kernels: which tile a pair kernel gets, and into how many parts its depth is split."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from .packing import GROUP, PANEL, RUN

_PROGRAMS = 512
"""About four for each multiprocessor of a large GPU."""
_MIN_DEPTH = 192
"""A shorter part would spend its time on writing its results."""
_REGISTERS = 255
"""All that a thread can have. Given no number, the assembler spills a few to fit one more program on the device."""


class Tile(NamedTuple):
    """The entries of one program. Neither side is longer than a panel."""

    rows: int
    columns: int
    threads: int

    def config(self) -> triton.Config:
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "THREADS": self.threads}
        if torch.version.hip:  # a wave has 64 threads, and only NVIDIA's assembler takes a number of registers
            return triton.Config(sizes, num_warps=self.threads // 64)
        return triton.Config(sizes, num_warps=self.threads // 32, maxnreg=_REGISTERS)


TILES = Tile(64, 64, 128), Tile(64, 64, 256)
"""4 × 8 and 4 × 4 entries for each thread."""
MEDIUM_TILES = Tile(64, 32, 128), Tile(64, 64, 256)
"""4 × 4, for a kernel that would spill with 4 × 8."""
SMALL_TILES = Tile(32, 16, 128), Tile(32, 32, 256)
"""2 × 2, for sorted lists, which take two registers for each rank of each entry."""

_forced_tile: ContextVar[int | None] = ContextVar("forced_tile", default=None)


@contextmanager
def forced_tile(index: int) -> Iterator[None]:
    """Inside, each pair kernel takes this one of its tiles, and the autotuner is left out."""
    token = _forced_tile.set(index)
    try:
        yield
    finally:
        _forced_tile.reset(token)


def launch(kernel: Any, grid: Any, *args: Any, **kwargs: Any) -> None:
    """On the device of the first argument, which need not be the current one."""
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, **kwargs)


class Walk(NamedTuple):
    """A pair kernel's work: it fills `parts` results of (rows, columns), each from `span` of the `groups`."""

    rows: int
    columns: int
    groups: int
    span: int

    @property
    def parts(self) -> int:
        return triton.cdiv(self.groups, self.span)


def count_parts(programs: int, depth: int) -> int:
    """Split the depth where the result is too small to fill the device, as a convolution's weight gradient is."""
    return max(1, min(_PROGRAMS // programs, depth // _MIN_DEPTH))


def plan_walk(rows: int, columns: int, depth: int) -> Walk:
    runs = triton.cdiv(depth, RUN)
    parts = count_parts(triton.cdiv(rows, PANEL) * triton.cdiv(columns, PANEL), depth)
    return Walk(rows, columns, runs * RUN // GROUP, triton.cdiv(runs, parts) * RUN // GROUP)


def sum_parts(parts: Tensor) -> Tensor:
    return parts[0] if len(parts) == 1 else parts.sum(0)


class Tuned:
    """A pair kernel, with its tile chosen by timing. Triton keeps the choices on disk, beside the compiled kernels.

    `key` names the arguments that a choice depends on. The batch must not be among them: attacks change it at every
    call, and each change would be timed again. So work that is too small to stand for the rest is never timed. Nor
    are the kernels for one p, of which there are many to compile: they take the first tile.
    """

    def __init__(self, kernel: Any, key: list[str], tiles: tuple[Tile, Tile] = TILES) -> None:
        self.kernel, self.tiles = kernel, tiles
        self.tuner = triton.autotune([tile.config() for tile in tiles], key, cache_results=True)(kernel)

    def __call__(self, walk: Walk, *args: Any, **kwargs: Any) -> None:
        def grid(meta: dict[str, Any]) -> tuple[int, int]:
            return triton.cdiv(walk.rows, meta["ROWS"]) * triton.cdiv(walk.columns, meta["COLUMNS"]), walk.parts

        index = _forced_tile.get()
        if kwargs.get("P") or (index is None and min(walk.rows, walk.columns, walk.groups * GROUP) < PANEL):
            index = 0
        if index is None:
            launch(self.tuner, grid, *args, **walk._asdict(), **kwargs)
        else:
            launch(self.kernel, grid, *args, **walk._asdict(), **kwargs, **self.tiles[index].config().all_kwargs())
