"""The bit-exact kernels that certificates depend on: the ℓ∞ distance, its interval bounds, and SortNet's neuron.

The distance and SortNet both need the k largest terms of each entry and their argmax, with k = 1 for the distance. A
term is |x − w|, or max(0, high − w, w − low) over a box. Tracking an index with each maximum would double the work per
term. So a pairwise kernel records only the k chunks of inputs with the largest maxima, and a second kernel searches
those chunks. Terms are compared by their bits, which have the same order and make NaN the largest.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..checks import Case, check_linf_bounds, check_linf_forward, check_sorted_forward
from ..first_use import checked
from .tiles import (
    DEPTH_UNIT,
    GROUP,
    LARGE_TILE,
    PANEL,
    SMALL_TILE,
    Plan,
    find_group,
    find_part,
    find_tile,
    launch,
    launch_pairwise,
    load_group,
    load_mask_group,
    make_plan,
    nan_max,
    nan_min,
    pad_depth,
    pairwise_case,
    pairwise_kernel,
    store_tile,
    to_panels,
    zero_tile,
)

_MAX_RANKS = 10
"""SortNet sums this many terms. Much longer lists would not fit in the registers."""
_LINF_CHUNK = 16
_SORTNET_CHUNK = 8
"""Each chunk costs one insertion, but each rank searches one chunk, so SortNet's chunks are shorter."""
_TERMS_PER_PROGRAM = 512
"""A program of `find_best_terms` loads this many terms for each rank: four per thread."""
_NO_ARGMAX = tl.constexpr(2**31 - 1)


@triton.jit
def _as_bits(term: tl.tensor) -> tl.tensor:
    return tl.abs(term).to(tl.int32, bitcast=True)


@triton.jit
def _insert(maxima: tl.tuple, chunks: tl.tuple, maximum: tl.tensor, chunk: tl.tensor) -> tl.tuple:
    """Insert a chunk into a list that is sorted by decreasing maximum, and drop the last element."""
    new_maxima: tl.tuple = ()
    new_chunks: tl.tuple = ()
    for rank in tl.static_range(len(maxima)):
        wins = maximum > maxima[rank]
        new_maxima += (tl.maximum(maximum, maxima[rank]),)
        new_chunks += (tl.where(wins, chunk, chunks[rank]),)
        maximum = tl.minimum(maximum, maxima[rank])
        chunk = tl.where(wins, chunks[rank], chunk)
    return new_maxima, new_chunks


@pairwise_kernel
def find_best_chunks(
    high: tl.tensor, low: tl.tensor, weight: tl.tensor, mask: tl.tensor, keys: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, groups: tl.tensor, groups_per_part: tl.tensor,
    RANKS: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write a key for each of the RANKS chunks with the largest maxima. If `low` is None, `high` is x.

    A key is an int64 with the bits of the maximum in its high half, and the chunk's index in its low half. If too few
    chunks have a positive maximum, the remaining keys have a maximum of 0 and an index of −1.
    """
    r, c = find_tile(rows, ROWS, COLUMNS)
    start, end = find_part(groups, groups_per_part)
    row_offset = find_group(r, groups, start)
    column_offset = find_group(c, groups, start)
    maxima: tl.tuple = ()
    chunks: tl.tuple = ()
    for _ in tl.static_range(RANKS):
        maxima += (zero_tile(r, c, tl.int32),)
        chunks += (zero_tile(r, c, tl.int32) - 1,)
    for chunk in range(start // (CHUNK // GROUP), end // (CHUNK // GROUP)):
        peak = zero_tile(r, c, tl.float32)
        for _group in tl.static_range(CHUNK // GROUP):
            highs = load_group(high, row_offset, r)
            ws = load_group(weight, column_offset, c)
            if low is not None:
                lows = load_group(low, row_offset, r)
            if mask is not None:
                kept = load_mask_group(mask, row_offset, r)
            for i in tl.static_range(GROUP):
                term = tl.abs(highs[i] - ws[i]) if low is None else nan_max(highs[i] - ws[i], ws[i] - lows[i])
                peak = nan_max(peak, term) if mask is None else tl.where(kept[i], nan_max(peak, term), peak)
            row_offset += PANEL
            column_offset += PANEL
        maxima, chunks = _insert(maxima, chunks, _as_bits(peak), chunk)
    for rank in tl.static_range(RANKS):
        key = maxima[rank].to(tl.int64) << 32 | chunks[rank].to(tl.uint32).to(tl.int64)
        store_tile(keys, tl.program_id(1) * RANKS + rank, key, r, c, rows, columns)


@triton.jit
def key_maximum(key: tl.tensor) -> tl.tensor:
    """Return the maximum that a key of `find_best_chunks` holds."""
    return (key >> 32).to(tl.int32).to(tl.float32, bitcast=True)


def best_chunk_keys(
    plan: Plan, high: Tensor, low: Tensor | None, weight: Tensor, mask: Tensor | None, ranks: int
) -> Tensor:
    """Return the (ranks, rows, columns) keys of `find_best_chunks`, for operands in panels."""
    keys = high.new_empty(plan.parts * ranks, plan.rows, plan.columns, dtype=torch.int64)
    tile = LARGE_TILE if low is None else SMALL_TILE
    launch_pairwise(find_best_chunks, tile, plan, high, low, weight, mask, keys, RANKS=ranks, CHUNK=_chunk_size(low))
    if plan.parts == 1:
        return keys
    return keys.amax(0, keepdim=True) if ranks == 1 else keys.topk(ranks, dim=0).values.contiguous()


def _chunk_size(low: Tensor | None) -> int:
    return _LINF_CHUNK if low is None else _SORTNET_CHUNK


@triton.jit
def _load_chunk(
    high: tl.tensor, low: tl.tensor, weight: tl.tensor, mask: tl.tensor, row_start: tl.tensor, column_start: tl.tensor,
    chunk: tl.tensor, CHUNK: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return the bits and the signed indices of the terms in one chunk of each entry, as (entries, CHUNK) tensors."""
    i = chunk[:, None] * CHUNK + tl.arange(0, CHUNK)[None, :]
    exists = chunk[:, None] >= 0
    w = tl.load(weight + column_start[:, None] + i, exists, 0.0)
    above = tl.load(high + row_start[:, None] + i, exists, 0.0) - w
    below = -above if low is None else w - tl.load(low + row_start[:, None] + i, exists, 0.0)
    term = nan_max(nan_max(above, below), 0.0)
    if mask is not None:
        term = tl.where(tl.load(mask + row_start[:, None] + i, exists, 0), term, 0.0)
    return _as_bits(term), tl.where(above > below, i + 1, -i - 1)


@triton.jit
def _pop_largest(terms: tl.tuple, indices: tl.tuple) -> tl.tuple:
    """Return the bits of the largest term in the loaded chunks, its argmax, and the chunks without that term."""
    top = terms[0]
    for n in tl.static_range(1, len(terms)):
        top = tl.maximum(top, terms[n])
    largest = tl.max(top, 1)
    candidates = tl.full(top.shape, _NO_ARGMAX, tl.int32)
    for n in tl.static_range(len(terms)):
        candidates = tl.where(terms[n] == largest[:, None], indices[n], candidates)
    argmax = tl.min(candidates, 1)
    remaining: tl.tuple = ()
    for n in tl.static_range(len(terms)):
        remaining += (tl.where(indices[n] == argmax[:, None], -1, terms[n]),)
    return largest, argmax, remaining


@triton.jit(do_not_specialize=["rows", "columns", "depth_units"])
def find_best_terms(
    high: tl.tensor, low: tl.tensor, weight: tl.tensor, mask: tl.tensor, keys: tl.tensor,
    terms_out: tl.tensor, argmax_out: tl.tensor, rows: tl.tensor, columns: tl.tensor, depth_units: tl.tensor,
    RANKS: tl.constexpr, CHUNK: tl.constexpr, ENTRIES: tl.constexpr,
) -> None:  # fmt: skip
    """Write the RANKS largest terms and their argmax, as (rows, RANKS, columns), given the keys of the best chunks.

    Each rank loads one more chunk and takes the largest remaining term. That term is at least the new chunk's maximum,
    which no term in a later chunk exceeds.
    """
    programs_per_row = tl.cdiv(columns, ENTRIES)
    row = (tl.program_id(0) // programs_per_row).to(tl.int64)
    column = tl.program_id(0) % programs_per_row * ENTRIES + tl.arange(0, ENTRIES).to(tl.int64)
    inside = column < columns
    row_start = tl.zeros_like(column) + row * depth_units * DEPTH_UNIT
    column_start = column * depth_units * DEPTH_UNIT
    terms: tl.tuple = ()
    indices: tl.tuple = ()
    for rank in tl.static_range(RANKS):
        chunk = tl.load(keys + (rank * rows.to(tl.int64) + row) * columns + column, inside, -1).to(tl.int32)
        new_terms, new_indices = _load_chunk(high, low, weight, mask, row_start, column_start, chunk, CHUNK)
        terms += (new_terms,)
        indices += (new_indices,)
        largest, argmax, terms = _pop_largest(terms, indices)
        term = largest.to(tl.float32, bitcast=True)
        offsets = (row * RANKS + rank) * columns + column
        tl.store(terms_out + offsets, term, inside)
        tl.store(argmax_out + offsets, tl.where(term > 0, argmax, 0), inside)


def _fill_largest_terms(
    high: Tensor, low: Tensor | None, weight: Tensor, mask: Tensor | None, terms: Tensor, argmax: Tensor
) -> None:
    rows, ranks, columns = terms.shape
    inputs = high.shape[1]
    low_panels = None if low is None else to_panels(low)
    mask_panels = None if mask is None else to_panels(mask)
    plan = make_plan(rows, columns, inputs)
    keys = best_chunk_keys(plan, to_panels(high), low_panels, to_panels(weight), mask_panels, ranks)

    others = [None if operand is None else pad_depth(operand) for operand in (low, weight, mask)]
    chunk_size = _chunk_size(low)
    entries = _TERMS_PER_PROGRAM // chunk_size
    grid = (rows * triton.cdiv(columns, entries),)
    sizes = (rows, columns, triton.cdiv(inputs, DEPTH_UNIT.value))
    constants = {"RANKS": ranks, "CHUNK": chunk_size, "ENTRIES": entries}
    launch(find_best_terms, grid, pad_depth(high), *others, keys, terms, argmax, *sizes, **constants)


@checked(check_linf_forward, lambda x, weight, mask: pairwise_case(x, mask), reference.linf_forward)
def linf_forward(x: Tensor, weight: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    distance = x.new_empty(len(x), len(weight))
    argmax = torch.empty_like(distance, dtype=torch.int32)
    _fill_largest_terms(x, None, weight, mask, distance[:, None], argmax[:, None])
    return distance, argmax


def _sorted_case(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> Case:
    return pairwise_case(high)._replace(ranks=len(coefficients))


@checked(check_sorted_forward, _sorted_case, reference.sorted_forward)
def _sorted_forward(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    terms = high.new_empty(len(high), len(coefficients), len(weight))
    argmax = torch.empty_like(terms, dtype=torch.int32)
    _fill_largest_terms(high, low, weight, None, terms, argmax)
    return terms.mul_(coefficients[:, None]).sum(1), argmax  # a matrix product would be affected by TF32


def sorted_forward(high: Tensor, low: Tensor, weight: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
    forward = _sorted_forward if len(coefficients) <= _MAX_RANKS else reference.sorted_forward
    return forward(high, low, weight, coefficients)


@pairwise_kernel
def bound_distances(
    lower: tl.tensor, upper: tl.tensor, weight: tl.tensor, nearest: tl.tensor, farthest: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, groups: tl.tensor, groups_per_part: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Write nearest = −min(0, upper − w, w − lower) and farthest = max(0, upper − w, w − lower), over all inputs."""
    r, c = find_tile(rows, ROWS, COLUMNS)
    start, end = find_part(groups, groups_per_part)
    row_offset = find_group(r, groups, start)
    column_offset = find_group(c, groups, start)
    minimum = zero_tile(r, c, tl.float32)
    maximum = zero_tile(r, c, tl.float32)
    for _ in range(start, end):
        lows = load_group(lower, row_offset, r)
        highs = load_group(upper, row_offset, r)
        ws = load_group(weight, column_offset, c)
        for i in tl.static_range(GROUP):
            above = highs[i] - ws[i]
            below = ws[i] - lows[i]
            minimum = nan_min(minimum, nan_min(above, below))
            maximum = nan_max(maximum, nan_max(above, below))
        row_offset += PANEL
        column_offset += PANEL
    store_tile(nearest, tl.program_id(1), tl.abs(minimum), r, c, rows, columns)
    store_tile(farthest, tl.program_id(1), maximum, r, c, rows, columns)


@checked(check_linf_bounds, lambda lower, *_: pairwise_case(lower), reference.linf_bounds)
def linf_bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    plan = make_plan(len(lower), *weight.shape)
    nearest = lower.new_empty(plan.parts, plan.rows, plan.columns)
    farthest = torch.empty_like(nearest)
    operands = (to_panels(lower), to_panels(upper), to_panels(weight))
    launch_pairwise(bound_distances, LARGE_TILE, plan, *operands, nearest, farthest)
    return nearest.amax(0), farthest.amax(0)
