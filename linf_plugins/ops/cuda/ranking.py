"""The k largest terms of each entry, exactly, and their argmax. With k = 1 that is the ℓ∞ distance.

A term is |x − w|, or over a box max(0, high − w, w − low). Keeping a place beside each maximum would double the work
for each pair. So a sweep of all pairs records only which k chunks of inputs have the largest maxima, and a second
kernel opens those. A term's size is its bits as an integer, which keeps the order of terms and puts NaN first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import packing
from .launching import SMALL_TILES, Tuned, launch, plan_walk
from .packing import in_panels, in_runs
from .tiles import (
    GROUP,
    PANEL,
    RUN,
    find_group,
    find_part,
    find_tile,
    greater,
    load_flags,
    load_group,
    pair_kernel,
    store_tile,
    zeros,
)

MOST_TERMS = 10
"""As many as SortNet has. Much longer lists would not fit in the registers."""
_OPENED_TERMS = 512
"""What a program of `best_terms` opens for each rank: one load of four terms for each thread."""
_NO_PLACE = tl.constexpr(2**31 - 1)


@triton.jit
def _as_size(term: tl.tensor) -> tl.tensor:
    return tl.abs(term).to(tl.int32, bitcast=True)


@triton.jit
def _insert(sizes: tl.tuple, chunks: tl.tuple, size: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """Into a list that is sorted from the largest down. The smallest drops off its end."""
    new_sizes: tl.tuple = ()
    new_chunks: tl.tuple = ()
    for rank in tl.static_range(len(sizes)):
        wins = size > sizes[rank]
        new_sizes += (tl.maximum(size, sizes[rank]),)
        new_chunks += (tl.where(wins, chunk, chunks[rank]),)
        size, chunk = tl.minimum(size, sizes[rank]), tl.where(wins, chunks[rank], chunk)
    return new_sizes, new_chunks


@pair_kernel
def best_chunks(
    high: tl.tensor, low: tl.tensor, weight: tl.tensor, mask: tl.tensor, keys: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, groups: tl.tensor, span: tl.tensor,
    TERMS: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """The TERMS largest of max(term[i] for i in a chunk), and their chunks. Chunk −1 fills the list up with zeros.

    A key has the maximum in its high half and the chunk in its low half. Without `low`, `high` is x.
    """
    r, c = find_tile(rows, ROWS, COLUMNS, THREADS)
    start, end = find_part(groups, span)
    at_row, at_column = find_group(r, groups, start), find_group(c, groups, start)
    sizes: tl.tuple = ()
    chunks: tl.tuple = ()
    for _ in tl.static_range(TERMS):
        sizes += (zeros(r, c, tl.int32),)
        chunks += (zeros(r, c, tl.int32) - 1,)
    for chunk in range(start // (CHUNK // GROUP), end // (CHUNK // GROUP)):
        peak = zeros(r, c, tl.float32)
        for _group in tl.static_range(CHUNK // GROUP):
            highs, ws = load_group(high, at_row, r, THREADS), load_group(weight, at_column, c, THREADS)
            if low is not None:
                lows = load_group(low, at_row, r, THREADS)
            if mask is not None:
                kept = load_flags(mask, at_row, r)
            for i in tl.static_range(GROUP):
                term = tl.abs(highs[i] - ws[i]) if low is None else greater(highs[i] - ws[i], ws[i] - lows[i])
                peak = greater(peak, term) if mask is None else tl.where(kept[i], greater(peak, term), peak)
            at_row, at_column = at_row + PANEL, at_column + PANEL
        sizes, chunks = _insert(sizes, chunks, _as_size(peak), chunk)
    for rank in tl.static_range(TERMS):
        key = sizes[rank].to(tl.int64) << 32 | chunks[rank].to(tl.uint32).to(tl.int64)
        store_tile(keys, tl.program_id(1) * TERMS + rank, key, r, c, rows, columns)


@triton.jit
def _open_chunk(
    high: tl.tensor, low: tl.tensor, weight: tl.tensor, mask: tl.tensor, row_start: tl.tensor, column_start: tl.tensor,
    chunk: tl.tensor, CHUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The sizes and the argmax of the terms in each entry's chunk, as (entries, CHUNK)."""
    i, exists = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :], chunk[:, None] >= 0
    w = tl.load(weight + column_start[:, None] + i, exists, 0.0)
    above = tl.load(high + row_start[:, None] + i, exists, 0.0) - w
    below = -above if low is None else w - tl.load(low + row_start[:, None] + i, exists, 0.0)
    term = greater(greater(above, below), 0.0)
    if mask is not None:
        term = tl.where(tl.load(mask + row_start[:, None] + i, exists, 0), term, 0.0)
    return _as_size(term), tl.where(above > below, i + 1, -i - 1)


@triton.jit
def _take_largest(sizes: tl.tuple, argmax: tl.tuple) -> tl.tuple:
    """The largest size in the opened chunks, its place, and the sizes with that one struck out."""
    top = sizes[0]
    for n in tl.static_range(1, len(sizes)):
        top = tl.maximum(top, sizes[n])
    size = tl.max(top, 1)
    candidates = tl.full(top.shape, _NO_PLACE, tl.int32)
    for n in tl.static_range(len(sizes)):
        candidates = tl.where(sizes[n] == size[:, None], argmax[n], candidates)
    place = tl.min(candidates, 1)
    remaining: tl.tuple = ()
    for n in tl.static_range(len(sizes)):
        remaining += (tl.where(argmax[n] == place[:, None], -1, sizes[n]),)
    return size, place, remaining


@triton.jit(do_not_specialize=["rows", "columns", "runs"])
def best_terms(
    high: tl.tensor, low: tl.tensor, weight: tl.tensor, mask: tl.tensor, keys: tl.tensor,
    terms_out: tl.tensor, argmax_out: tl.tensor, rows: tl.tensor, columns: tl.tensor, runs: tl.tensor,
    TERMS: tl.constexpr, CHUNK: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    """The TERMS largest terms and their argmax, as (rows, TERMS, columns), from the chunks that `best_chunks` lists.

    Each rank opens one more chunk and takes the largest term that is left. That is at least the new chunk's maximum,
    which no term in a closed chunk exceeds.
    """
    across = tl.cdiv(columns, ENTRIES)
    row = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * ENTRIES + tl.arange(0, ENTRIES).to(tl.int64)
    inside = column < columns
    row_start, column_start = tl.zeros_like(column) + row * runs * RUN, column * runs * RUN
    sizes: tl.tuple = ()
    argmax: tl.tuple = ()
    for rank in tl.static_range(TERMS):
        chunk = tl.load(keys + (rank * rows.to(tl.int64) + row) * columns + column, inside, -1).to(tl.int32)
        opened_sizes, opened_argmax = _open_chunk(high, low, weight, mask, row_start, column_start, chunk, CHUNK)
        argmax += (opened_argmax,)
        size, place, sizes = _take_largest(sizes + (opened_sizes,), argmax)  # noqa: RUF005, as Triton cannot unpack
        term, at = size.to(tl.float32, bitcast=True), (row * TERMS + rank) * columns + column
        tl.store(terms_out + at, term, inside)
        tl.store(argmax_out + at, tl.where(term > 0, place, 0), inside)


_sweep_for_one = Tuned(best_chunks, ["columns", "groups"])
_sweep_for_several = Tuned(best_chunks, ["columns", "groups", "TERMS"], SMALL_TILES)


def _fill(high: Tensor, low: Tensor | None, weight: Tensor, mask: Tensor | None, terms: Tensor, argmax: Tensor) -> None:
    rows, count, columns = terms.shape
    operands, walk = (high, low, weight, mask), plan_walk(rows, columns, high.shape[1])
    keys = argmax.new_empty(walk.parts * count, rows, columns, dtype=torch.int64)
    # Each chunk costs an insertion, and each rank opens a chunk, so several ranks call for shorter chunks.
    sweep, chunk = (_sweep_for_one, 16) if low is None else (_sweep_for_several, 8)
    sweep(walk, *map(in_panels, operands), keys, TERMS=count, CHUNK=chunk)
    if walk.parts > 1:
        keys = keys.amax(0, keepdim=True) if count == 1 else keys.topk(count, dim=0).values.contiguous()
    entries, sizes = _OPENED_TERMS // chunk, (rows, columns, triton.cdiv(high.shape[1], packing.RUN))
    grid = (rows * triton.cdiv(columns, entries),)
    launch(
        best_terms,
        grid,
        *map(in_runs, operands),
        keys,
        terms,
        argmax,
        *sizes,
        TERMS=count,
        CHUNK=chunk,
        ENTRIES=entries,
    )


def largest(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    peaks, argmax = x.new_empty(len(x), len(weight)), x.new_empty(len(x), len(weight), dtype=torch.int32)
    _fill(x, None, weight, mask, peaks[:, None], argmax[:, None])
    return peaks, argmax


def ranked(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    terms = high.new_empty(len(high), len(coefficients), len(weight))
    argmax = torch.empty_like(terms, dtype=torch.int32)
    _fill(high, low, weight, None, terms, argmax)
    return terms.mul_(coefficients[:, None]).sum(1), argmax  # not a matrix product, which TF32 would reach
