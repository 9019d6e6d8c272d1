"""float32's rounding error, and rounding in a chosen direction."""

import torch
from torch import Tensor

UNIT = 2.0**-24
"""One float32 rounding changes a value by at most this share of it..."""
TINY = 2.0**-125
"""...plus this, which covers denormals even where they are flushed to zero."""
SAFE_SIZE = 2.0**100
"""Nothing is proved where a value could be larger. Below it, even a sum of 2^27 values cannot overflow."""


def round_up(value: Tensor) -> Tensor:
    """The least float32 that is not below `value`."""
    nearest = value.float()
    return nearest.where(nearest >= value, nearest.nextafter(nearest.new_tensor(torch.inf)))


def round_down(value: Tensor) -> Tensor:
    return -round_up(-value)


def weighted_mean_roundings(terms: int) -> int:
    """The most float32 roundings that one term of a weighted sum meets: its weight's, its product's and the sums'.

    With no negative terms, that many `UNIT`s of the result bound its error, in any order, fused or not.
    """
    return terms + 1


def sum_error(terms: int) -> float:
    """Twice the relative error of a float64 dot product in any order: once for the layer, once for its bound."""
    return 4 * (terms + 4) * 2.0**-53


def largest_in_row(value: Tensor) -> Tensor:
    """The largest absolute value that each input of the batch has, in float64."""
    return value.flatten(1).abs().amax(1).double()
