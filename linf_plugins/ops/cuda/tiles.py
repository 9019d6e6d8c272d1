"""What the pair kernels share: where a program's tile lies, and how it reads panels and writes results.

A tile of ROWS × COLUMNS entries has four axes: (rows of a thread, columns of a thread, threads down, threads across).
Triton spreads the threads over the last axes, so each thread keeps a small block of entries in its registers, and uses
every value that it loads for a whole row or column of that block.
"""

import triton
import triton.language as tl

from . import packing

PANEL, GROUP, RUN = tl.constexpr(packing.PANEL), tl.constexpr(packing.GROUP), tl.constexpr(packing.RUN)
_DOWN = tl.constexpr(16)

pair_kernel = triton.jit(do_not_specialize=["rows", "columns", "groups", "span", "exponent"])
"""No size changes the machine code, so a layer of any shape runs the very code that the first-use check ran."""


@triton.jit
def find_tile(rows: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, THREADS: tl.constexpr) -> tl.tuple:
    """The tile's rows and its columns, each as (the first one, every entry's offset from that)."""
    ACROSS: tl.constexpr = THREADS // _DOWN
    r = tl.arange(0, ROWS // _DOWN)[:, None, None, None] * _DOWN + tl.arange(0, _DOWN)[None, None, :, None]
    c = tl.arange(0, COLUMNS // ACROSS)[None, :, None, None] * ACROSS + tl.arange(0, ACROSS)[None, None, None, :]
    tiles_down = tl.cdiv(rows, ROWS)
    return (tl.program_id(0) % tiles_down * ROWS, r), (tl.program_id(0) // tiles_down * COLUMNS, c)


@triton.jit
def find_part(groups: tl.tensor, span: tl.tensor) -> tl.tuple:
    """The first and the end of the groups that this program walks."""
    start = tl.program_id(1) * span
    return start, tl.minimum(start + span, groups)


@triton.jit
def find_entries(r: tl.tuple, c: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    """The tile's offsets in a (rows, columns) matrix, and which of them exist."""
    row, column = r[0] + r[1], c[0] + c[1]
    return row.to(tl.int64) * columns + column, (row < rows) & (column < columns)


@triton.jit
def store_tile(
    results: tl.tensor,
    matrix: tl.tensor,
    tile: tl.tensor,
    r: tl.tuple,
    c: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    """Write into one of a stack of (rows, columns) matrices."""
    at, inside = find_entries(r, c, rows, columns)
    tl.store(results + matrix.to(tl.int64) * rows * columns + at, tile, inside)


@triton.jit
def zeros(r: tl.tuple, c: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    return tl.zeros((r[1] + c[1]).shape, dtype)


@triton.jit
def find_group(side: tl.tuple, groups: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Where a group of the tile's first row or column lies in its panels, counted in groups."""
    first = side[0]
    return ((first // PANEL).to(tl.int64) * groups + group) * PANEL + first % PANEL


@triton.jit
def _two_floats(word: tl.tensor) -> tl.tuple:
    """This costs no instruction: a 64-bit word is two registers."""
    return word.to(tl.int32).to(tl.float32, bitcast=True), (word >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def load_group(panels: tl.tensor, at: tl.tensor, side: tl.tuple, THREADS: tl.constexpr) -> tl.tuple:
    """Four values for each of the tile's rows, or for each of its columns.

    Triton passes a load through shared memory, with two barriers, unless it has fewer elements than there are threads.
    So the floats are read as 64-bit words, and two words at a time where that keeps under the limit.
    """
    words = (panels + at * GROUP + side[1] * GROUP).to(tl.pointer_type(tl.int64))
    if 2 * side[1].numel < THREADS:
        first, second = tl.split(tl.load(words[:, :, :, :, None] + tl.arange(0, 2)))
    else:
        first, second = tl.load(words), tl.load(words + 1)
    return _two_floats(first) + _two_floats(second)


@triton.jit
def load_flags(mask: tl.tensor, at: tl.tensor, side: tl.tuple) -> tl.tuple:
    """The same four of a mask."""
    word = tl.load(mask + at + side[1])
    return (word & 0xFF) != 0, (word & 0xFF00) != 0, (word & 0xFF0000) != 0, (word >> 24) != 0


@triton.jit
def greater(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Triton's plain maximum drops a NaN, which would turn a broken network into a finite bound."""
    return tl.maximum(a, b, tl.PropagateNan.ALL)


@triton.jit
def lesser(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, tl.PropagateNan.ALL)
