"""The first pass at finite p: each entry's largest |x − w|, and its support.

The support is one bit for each chunk of inputs, set where the chunk holds a term of at least `cutoff`
times the largest. Later passes visit only those chunks.
"""

import numpy as np
from numba import prange

from .masking import Rows, item_minus
from .target import CHUNKS, PANEL, ROWS, Matrix, inline, kernel, routine
from .tiling import pack, rectangle
from .vectors import MAGNITUDE, Lanes, as_bits, as_floats, join, load, maximum, splat, split, store, widen

_TILE = ROWS * PANEL


@inline
def _store_tile(matrix: Rows, b: int, o: int, tile: Lanes) -> None:
    first, second, third, fourth = split(tile, ROWS)
    store(matrix, b, o, first)
    store(matrix, b + 1, o, second)
    store(matrix, b + 2, o, third)
    store(matrix, b + 3, o, fourth)


@inline
def _tile_maximum(x: Rows, b: int, panel: Matrix, start: int, stop: int) -> Lanes:
    best = splat(0, _TILE)
    for i in range(start, stop):
        w = load(panel, i, 0, PANEL)
        upper = item_minus(x, b, i, w), item_minus(x, b + 1, i, w)
        lower = item_minus(x, b + 2, i, w), item_minus(x, b + 3, i, w)
        best = maximum(best, as_bits(join(upper + lower)) & MAGNITUDE)
    return best


@inline
def _word(peaks: Matrix, start: int, stop: int, floor: Lanes) -> Lanes:
    word = splat(0, _TILE)
    for c in range(stop - 1, start - 1, -1):
        word = word + word - (load(peaks, c, 0, _TILE) > floor)
    return word


@inline
def chunks_above(peaks: Matrix, chunks: int, floor: Lanes) -> Lanes:
    """For each entry of a tile, a bit for each chunk whose maximum exceeds the floor."""
    return widen(_word(peaks, 0, min(chunks, 32), floor), _word(peaks, 32, chunks, floor))


@routine
def _supported_panel(
    x: Rows, top: int, bottom: int, panel: Matrix, o: int, largest: Matrix,
    support: Matrix, chunk: int, cutoff: float, peaks: Matrix,
) -> None:  # fmt: skip
    chunks = len(panel) // chunk
    for b in range(top, bottom, ROWS):
        for c in range(chunks):
            store(peaks, c, 0, _tile_maximum(x, b, panel, c * chunk, (c + 1) * chunk))
        best = splat(0, _TILE)
        for c in range(chunks):
            best = maximum(best, load(peaks, c, 0, _TILE))
        _store_tile(largest, b, o, best)
        floor = (as_bits(as_floats(best) * cutoff) & MAGNITUDE) - 1
        _store_tile(support, b, o, chunks_above(peaks, chunks, floor))


@kernel
def find_support(
    x: Rows, weight: Matrix, largest: Matrix, support: Matrix, chunk: int, cutoff: float, scratch: Matrix
) -> None:
    """Fill `largest` and `support`. `scratch` has `scratch_size` floats for each thread."""
    inputs, threads = weight.shape[1], len(scratch)
    for thread in prange(threads):
        panel = scratch[thread, : inputs * PANEL].reshape(inputs, PANEL)
        peaks = scratch[thread, inputs * PANEL :].view(np.int32).reshape(CHUNKS, _TILE)
        top, bottom, left, right = rectangle(len(largest), len(weight), PANEL, np.int64(thread), threads)
        for o in range(left, right, PANEL):
            pack(weight, o, panel)
            _supported_panel(x, top, bottom, panel, o, largest, support, chunk, cutoff, peaks)


def scratch_size(inputs: int) -> int:
    return inputs * PANEL + CHUNKS * _TILE
