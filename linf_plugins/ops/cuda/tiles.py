"""What the pairwise kernels share: the layout of their operands, their tiles, and how they are launched.

Like a matrix product, a *pairwise kernel* fills a (rows, columns) result by reducing along a third axis, the *depth*.

Each operand is first copied into *panels* of PANEL rows or columns. Within a panel, a *group* of GROUP consecutive
values along the depth is contiguous, so one load fetches it, and every address in a kernel's loop is a constant offset
from one pointer. The copy is padded with zeros, so the loop has no edge cases. A zero in both operands adds nothing to
any distance.

Each program computes one *tile* of ROWS × COLUMNS entries. A tile has four axes: the rows of a thread, the columns of a
thread, the threads down, and the threads across. Triton spreads the threads over the last two axes, so each thread
keeps a small block of entries in registers, and uses every value that it loads for a whole row or column of that block.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from ..checks import Case

PANEL = tl.constexpr(64)
GROUP = tl.constexpr(4)
DEPTH_UNIT = tl.constexpr(16)
"""The depth is padded to a multiple of this."""
_THREADS = tl.constexpr(128)
_THREADS_DOWN = tl.constexpr(16)
_THREADS_ACROSS = tl.constexpr(8)

_TARGET_PROGRAMS = 512
"""About four programs for each multiprocessor of a large GPU."""
_MIN_PART_DEPTH = 192
"""A shorter part of the depth would spend most of its time writing its results."""
_MAX_REGISTERS = 255
"""The hardware's limit per thread. By default the assembler spills some registers to fit one more program."""

pairwise_kernel = triton.jit(do_not_specialize=["rows", "columns", "groups", "groups_per_part", "p"])
"""No size affects the machine code, so a layer of any shape runs exactly the code that the first-use check ran."""


def pairwise_case(x: Tensor, mask: Tensor | None = None) -> Case:
    """Return a first-use case with two partly filled panels in each direction, and a depth that is split."""
    return Case(x.device, (67, 70, 403), masked=mask is not None, special_values=True)


def aligned(tensor: Tensor) -> Tensor:
    """Return a contiguous tensor aligned to 16 bytes. For other addresses Triton compiles a new, unchecked kernel."""
    tensor = tensor.resolve_neg().contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _pad(matrix: Tensor, row_unit: int) -> Tensor:
    extra_rows = -matrix.shape[-2] % row_unit
    extra_depth = -matrix.shape[-1] % DEPTH_UNIT.value
    return F.pad(matrix, (0, extra_depth, 0, extra_rows)) if extra_rows or extra_depth else matrix


def pad_depth(matrix: Tensor) -> Tensor:
    """Pad each row to a multiple of DEPTH_UNIT, without changing the layout."""
    return aligned(_pad(matrix, 1))


def to_panels(matrix: Tensor) -> Tensor:
    """Copy (..., length, depth) to (..., panels, groups, PANEL, GROUP). A group of a boolean mask becomes one int32."""
    blocks = _pad(matrix, PANEL.value).unflatten(-1, (-1, GROUP.value)).unflatten(-3, (-1, PANEL.value))
    panels = aligned(blocks.transpose(-3, -2))
    return panels.view(torch.int32) if matrix.dtype == torch.bool else panels


class Tile(NamedTuple):
    """The entries that one program computes. Neither side may be longer than a panel."""

    rows: int
    columns: int


LARGE_TILE = Tile(64, 64)
"""4 × 8 entries per thread."""
MEDIUM_TILE = Tile(64, 32)
"""4 × 4 entries per thread, for kernels that would spill registers with a large tile."""
SMALL_TILE = Tile(32, 16)
"""2 × 2 entries per thread, for sorted lists, which need two registers for each rank of each entry."""


class Plan(NamedTuple):
    """The work of a pairwise kernel. The depth is split into parts, and each part fills a (rows, columns) result."""

    rows: int
    columns: int
    groups: int
    groups_per_part: int

    @property
    def parts(self) -> int:
        return triton.cdiv(self.groups, self.groups_per_part)


def count_parts(programs: int, depth: int) -> int:
    """Return how many parts the depth needs to fill the device. A convolution's weight gradient, say, needs many."""
    return max(1, min(_TARGET_PROGRAMS // programs, depth // _MIN_PART_DEPTH))


def make_plan(rows: int, columns: int, depth: int) -> Plan:
    units = triton.cdiv(depth, DEPTH_UNIT.value)
    parts = count_parts(triton.cdiv(rows, PANEL.value) * triton.cdiv(columns, PANEL.value), depth)
    groups_per_unit = DEPTH_UNIT.value // GROUP.value
    return Plan(rows, columns, units * groups_per_unit, triton.cdiv(units, parts) * groups_per_unit)


def launch(kernel: triton.JITFunction, grid: tuple[int, ...], first: Tensor, *args: object, **options: object) -> None:
    """Launch a kernel on the device of its first argument, which need not be the current device."""
    with torch.cuda.device_of(first):
        kernel[grid](first, *args, **options)


def launch_pairwise(
    kernel: triton.JITFunction, tile: Tile, plan: Plan, first: Tensor, *args: object, **constants: int
) -> None:
    """Launch a pairwise kernel with one program for each tile and part. The plan's fields are passed after `args`."""
    grid = (triton.cdiv(plan.rows, tile.rows) * triton.cdiv(plan.columns, tile.columns), plan.parts)
    if torch.version.hip:  # AMD's warps have 64 threads, and its assembler accepts no register limit
        options = {"num_warps": _THREADS.value // 64}
    else:
        options = {"num_warps": _THREADS.value // 32, "maxnreg": _MAX_REGISTERS}
    launch(kernel, grid, first, *args, *plan, ROWS=tile.rows, COLUMNS=tile.columns, **constants, **options)


@triton.jit
def find_tile(rows: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Return the two *sides* of this program's tile, its rows and its columns, each as (first index, offsets)."""
    down = tl.arange(0, _THREADS_DOWN)[None, None, :, None]
    across = tl.arange(0, _THREADS_ACROSS)[None, None, None, :]
    r = tl.arange(0, ROWS // _THREADS_DOWN)[:, None, None, None] * _THREADS_DOWN + down
    c = tl.arange(0, COLUMNS // _THREADS_ACROSS)[None, :, None, None] * _THREADS_ACROSS + across
    tiles_down = tl.cdiv(rows, ROWS)
    return (tl.program_id(0) % tiles_down * ROWS, r), (tl.program_id(0) // tiles_down * COLUMNS, c)


@triton.jit
def find_part(groups: tl.tensor, groups_per_part: tl.tensor) -> tl.tuple:
    """Return the start and stop of the groups that this program reduces."""
    start = tl.program_id(1) * groups_per_part
    return start, tl.minimum(start + groups_per_part, groups)


@triton.jit
def find_entries(r: tl.tuple, c: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """Return the tile's offsets in a (rows, columns) matrix, and a mask of those that are inside it."""
    row = r[0] + r[1]
    column = c[0] + c[1]
    # Triton gives threads to the axes in order of contiguity, and its versions break ties differently. This hint ranks
    # the threads down second. It cannot widen a load or store, because only the first in that order is vectorised.
    offsets = tl.max_contiguous(row.to(tl.int64) * columns + column, [1, 1, 2, _THREADS_ACROSS])
    return offsets, (row < rows) & (column < columns)


@triton.jit
def find_group(side: tl.tuple, groups: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Return the offset in the panels, counted in groups, of one group of the first row or column of a side."""
    first = side[0]
    return ((first // PANEL).to(tl.int64) * groups + group) * PANEL + first % PANEL


@triton.jit
def zero_tile(r: tl.tuple, c: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    return tl.zeros((r[1] + c[1]).shape, dtype)


@triton.jit
def store_tile(
    stack: tl.tensor, index: tl.tensor, tile: tl.tensor, r: tl.tuple, c: tl.tuple, rows: tl.tensor, columns: tl.tensor
) -> None:
    """Write a tile into `stack[index]`, which is a (rows, columns) matrix."""
    offsets, inside = find_entries(r, c, rows, columns)
    tl.store(stack + index.to(tl.int64) * rows * columns + offsets, tile, inside)


@triton.jit
def _as_two_floats(word: tl.tensor) -> tl.tuple:
    """Split a 64-bit word. This needs no instructions, because the word already occupies two registers."""
    return word.to(tl.int32).to(tl.float32, bitcast=True), (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_group(panels: tl.tensor, offset: tl.tensor, side: tl.tuple) -> tl.tuple:
    """Load the four values of a group, for each row or column of a side.

    Triton routes a load through shared memory, with two barriers, unless it has fewer elements than there are threads.
    So the floats are read as 64-bit words, and two words at once only if that stays below the limit.
    """
    words = (panels + offset * GROUP + side[1] * GROUP).to(tl.pointer_type(tl.int64))
    if 2 * side[1].numel < _THREADS:
        first, second = tl.split(tl.load(words[:, :, :, :, None] + tl.arange(0, 2)))
    else:
        first = tl.load(words)
        second = tl.load(words + 1)
    return _as_two_floats(first) + _as_two_floats(second)


@triton.jit
def load_mask_group(mask: tl.tensor, offset: tl.tensor, side: tl.tuple) -> tl.tuple:
    """Load the four flags of a group of a mask, for each row or column of a side."""
    word = tl.load(mask + offset + side[1])
    return (word & 0xFF) != 0, (word & 0xFF00) != 0, (word & 0xFF0000) != 0, (word >> 24) != 0


@triton.jit
def nan_max(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Return the maximum, propagating NaN. Triton's default drops NaN, which would give a broken net finite bounds."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def nan_min(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)
