"""Sharing a matrix out among threads, and transposing blocks of it."""

from .target import ROWS, Matrix, inline, routine
from .vectors import load, store, transpose


@inline
def share(size: int, unit: int, part: int, parts: int) -> tuple[int, int]:
    """The start and stop of one of `parts` near-equal spans of `size`, in whole units."""
    units = size // unit
    return units * part // parts * unit, units * (part + 1) // parts * unit


@inline
def own(size: int, thread: int, threads: int) -> range:
    """A thread's part of `range(size)`."""
    return range(size * thread // threads, size * (thread + 1) // threads)


@inline
def rectangle(rows: int, outputs: int, width: int, thread: int, threads: int) -> tuple[int, ...]:
    """A thread's rows and outputs. Sharing out the outputs packs each panel once, where there are enough."""
    panels = outputs // width
    if panels % threads == 0 or panels >= 4 * threads:
        return (0, rows, *share(outputs, width, thread, threads))
    return (*share(rows, ROWS, thread, threads), 0, outputs)


@routine
def copy_transposed(source: Matrix, row: int, rows: int, target: Matrix, target_row: int, target_column: int) -> None:
    """Write the transpose of some whole rows of `source` at a place in `target`. Sizes are multiples of 8."""
    for offset in range(0, rows, 8):
        r = row + offset
        for c in range(0, source.shape[1], 8):
            upper = (
                load(source, r, c, 8),
                load(source, r + 1, c, 8),
                load(source, r + 2, c, 8),
                load(source, r + 3, c, 8),
            )
            lower = (
                load(source, r + 4, c, 8),
                load(source, r + 5, c, 8),
                load(source, r + 6, c, 8),
                load(source, r + 7, c, 8),
            )
            columns = transpose(upper + lower)
            for n in range(8):
                store(target, target_row + c + n, target_column + offset, columns[n])


@inline
def pack(matrix: Matrix, row: int, panel: Matrix) -> None:
    """Lay rows of `matrix` along the lanes of `panel`, so that no step has to reduce across lanes."""
    copy_transposed(matrix, row, panel.shape[1], panel, 0, 0)
