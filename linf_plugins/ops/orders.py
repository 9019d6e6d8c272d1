"""The values of p at which the kernels are fastest.

A GPU kernel takes a whole power by squaring, unrolled and compiled for that one p. The gradient needs the power
p − 1, which is cheap if it has few binary digits before its trailing zeros, and the distance needs one product more.
"""

import math

import torch

_DIGITS = 4
"""With four binary digits, neighbouring orders above 8 are never further apart than 8 and 9 are."""
_COARSE_FROM = 65
"""From here on p matters little, and a digit less halves the kernels to compile."""
_MAX_UNROLLED = 1025
"""Above this, squaring takes longer than a logarithm and an exponential do."""


def _with_few_digits(p: float) -> int:
    spacing = 2 ** max(0, int(p - 1).bit_length() - _DIGITS + (p > _COARSE_FROM))
    return 1 + spacing * round((p - 1) / spacing)


def is_unrolled(p: float) -> bool:
    """Whether the GPU has a kernel for this p alone. One general kernel takes all the others."""
    return 2 <= p <= _MAX_UNROLLED and p == _with_few_digits(p)


def fast_order(p: float, device: torch.device | str) -> float:
    """The nearest p at which `lp_distance` is fast on a device. A schedule should round its p with this.

    Args:
        p: Any number from 1 to infinity.
        device: Where the distances are computed.

    Returns:
        The nearest whole number. On a CUDA device, from 17 to 1025, the nearest of 17, 19, … 33, 37, … 65, 81, … 1025,
        which is at most 12% away.

    Example:
        >>> fast_order(99.7, "cpu"), fast_order(99.7, "cuda")
        (100.0, 97.0)
    """
    if p == math.inf:
        return p
    if torch.device(device).type == "cuda" and 17 < p <= _MAX_UNROLLED:
        return float(_with_few_digits(p))
    return float(round(p))
