"""The least and the greatest ℓ∞ distance over a box, exactly."""

import triton.language as tl
from torch import Tensor

from .launching import Tuned, plan_walk
from .packing import in_panels
from .tiles import (
    GROUP,
    PANEL,
    find_group,
    find_part,
    find_tile,
    greater,
    lesser,
    load_group,
    pair_kernel,
    store_tile,
    zeros,
)


@pair_kernel
def box_distances(
    lower: tl.tensor, upper: tl.tensor, weight: tl.tensor, nearest: tl.tensor, farthest: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, groups: tl.tensor, span: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, THREADS: tl.constexpr,
) -> None:  # fmt: skip
    """nearest = −min(0, upper − w, w − lower) and farthest = max(0, upper − w, w − lower), over the inputs."""
    r, c = find_tile(rows, ROWS, COLUMNS, THREADS)
    start, end = find_part(groups, span)
    at_row, at_column = find_group(r, groups, start), find_group(c, groups, start)
    least, most = zeros(r, c, tl.float32), zeros(r, c, tl.float32)
    for _ in range(start, end):
        lows, highs = load_group(lower, at_row, r, THREADS), load_group(upper, at_row, r, THREADS)
        ws = load_group(weight, at_column, c, THREADS)
        for i in tl.static_range(GROUP):
            above, below = highs[i] - ws[i], ws[i] - lows[i]
            least, most = lesser(least, lesser(above, below)), greater(most, greater(above, below))
        at_row, at_column = at_row + PANEL, at_column + PANEL
    store_tile(nearest, tl.program_id(1), tl.abs(least), r, c, rows, columns)
    store_tile(farthest, tl.program_id(1), most, r, c, rows, columns)


_sweep = Tuned(box_distances, ["columns", "groups"])


def bounds(lower: Tensor, upper: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    walk = plan_walk(len(lower), *weight.shape)
    nearest, farthest = (lower.new_empty(walk.parts, walk.rows, walk.columns) for _ in range(2))
    _sweep(walk, in_panels(lower), in_panels(upper), in_panels(weight), nearest, farthest)
    return nearest.amax(0), farthest.amax(0)
