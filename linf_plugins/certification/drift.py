"""How far a Lipschitz network's computed values can move when its input does, rounding included."""

from typing import NamedTuple

import torch
from torch import Tensor

from .rounding import SAFE_SIZE, TINY, UNIT, largest_in_row


class Drift(NamedTuple):
    """A layer's output. If the network's input moves by r, none of it moves by more than slope · r + offset.

    Args:
        value: The output at the input itself, as the layer computes it.
        slope: The product of the Lipschitz constants so far.
        offset: What rounding adds, for each input of the batch.
        reach: The r up to which nothing so far can overflow, for each input. Beyond it the bound does not hold.

    Example:
        >>> def halved(layer, drift):
        ...     return drift.rounded(layer(drift.value), gain=0.5)
    """

    value: Tensor
    slope: float
    offset: Tensor
    reach: Tensor

    @classmethod
    def at(cls, inputs: Tensor) -> "Drift":
        zeros = inputs.new_zeros(len(inputs), dtype=torch.float64)
        return cls(inputs, 1.0, zeros, zeros + torch.inf).exact(inputs)

    def exact(self, value: Tensor) -> "Drift":
        """After an operation that is 1-Lipschitz in ℓ∞ and does not round, such as a maximum."""
        return self._holding(value, largest_in_row(value))

    def _holding(self, value: Tensor, size: Tensor) -> "Drift":
        room = (SAFE_SIZE - size - self.offset) / self.slope
        return self._replace(value=value, reach=self.reach.minimum(room))

    def rounded(self, value: Tensor, gain: float = 1.0, times: int = 1) -> "Drift":
        """After an operation that is `gain`-Lipschitz in ℓ∞, and whose result is rounded so many times.

        Let the operand move by d, so that the true result moves by at most gain · d. With u = times · UNIT, the
        computed result is off by at most u · size here, and by u · (size + gain · d) at the moved input, each plus
        times · TINY. So it moves by at most

            gain · d · (1 + u) + 2 · (u · size + times · TINY).

        That `size` is the true result's. We know the computed one, which may be smaller by a factor of 1 − u, and
        (1 + u)^times exceeds its first-order term. A factor of 1 + 4u on everything covers both while u is below 1/4.
        """
        share, size = times * UNIT, largest_in_row(value)
        error = 2 * (share * size + times * TINY)
        growth = 1 + 4 * share
        moved = self._replace(slope=self.slope * gain * growth, offset=(self.offset * gain + error) * growth)
        return moved._holding(value, size)
