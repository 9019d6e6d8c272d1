"""Powers of vectors whose lanes lie in [−1, 1].

Magnitudes are first raised to a cutoff whose power is negligible but normal. No denormal then arises, so the
processor's floating-point mode is left alone.
"""

import math
from collections.abc import Callable

import numpy as np

from .target import inline
from .vectors import MAGNITUDE, SIGN, Lanes, as_bits, as_floats, leading_zeros, maximum, to_floats

Power = tuple[int | float, float]
"""p and the cutoff. Kernels are compiled apart for an int p, which is taken by squaring, and a float p."""


def _fit(function: Callable, degree: int, low: float, high: float) -> tuple[np.float32, ...]:
    fit = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32))


# log2(1 + f) / f and (2^f − 1) / f, so that both are exact at f = 0, where the largest terms lie.
_LOG2 = _fit(lambda f: np.log1p(f) / f / math.log(2), 7, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_EXP2 = _fit(lambda f: np.expm1(f * math.log(2)) / f, 5, -0.5, 0.5)
_SQRT_HALF_BITS = 0x3F3504F3
_ROUNDER = 1.5 * 2**23  # adding it rounds to a whole number, which is left in the low bits


@inline
def _even_power(t: Lanes, exponent: int, cutoff: float) -> Lanes:
    """max(|t|, cutoff) to the exponent rounded down to an even number, by squaring and multiplying."""
    if exponent < 2:
        return as_floats(as_bits(t) & 0) + 1.0
    result = square = as_floats(maximum(as_bits(t * t), np.float32(cutoff * cutoff).view(np.int32)))
    for bit in range(62 - leading_zeros(exponent), 0, -1):
        result = result * result
        if exponent >> bit & 1:
            result = result * square
    return result


@inline
def exp2(exponent: Lanes) -> Lanes:
    """For exponents whose power is a normal number."""
    rounded = exponent + _ROUNDER
    f = exponent - (rounded - _ROUNDER)
    c = _EXP2
    series = (((((f * c[5] + c[4]) * f + c[3]) * f + c[2]) * f + c[1]) * f + c[0]) * f + 1.0
    return as_floats(as_bits(series) + (as_bits(rounded) << 23))


@inline
def _real_power(t: Lanes, exponent: float, cutoff: float) -> Lanes:
    """max(|t|, cutoff) to any exponent, as exp2(exponent · log2)."""
    bits = maximum(as_bits(t) & MAGNITUDE, np.float32(cutoff).view(np.int32))
    octave = (bits - _SQRT_HALF_BITS) >> 23
    f = as_floats(bits - (octave << 23)) - 1.0
    a = _LOG2
    series = ((((((f * a[7] + a[6]) * f + a[5]) * f + a[4]) * f + a[3]) * f + a[2]) * f + a[1]) * f + a[0]
    return exp2(maximum((series * f + to_floats(octave)) * exponent, -120.0))  # near p = 1 the cutoff is itself 0


@inline
def _with_sign(magnitude: Lanes, t: Lanes) -> Lanes:
    return as_floats((as_bits(magnitude) ^ (as_bits(t) & SIGN)) & ((as_bits(t) & MAGNITUDE) > 0))


@inline
def term(t: Lanes, power: Power) -> Lanes:
    """|t|^p."""
    p, cutoff = power
    if isinstance(p, float):
        return _real_power(t, p, cutoff)
    result = _even_power(t, p, cutoff)
    return result * as_floats(as_bits(t) & MAGNITUDE) if p & 1 else result


@inline
def slope(t: Lanes, power: Power) -> Lanes:
    """sign(t) · |t|^(p − 1)."""
    p, cutoff = power
    if isinstance(p, float):
        return _with_sign(_real_power(t, p - 1, cutoff), t)
    result = _even_power(t, p - 1, cutoff)
    return _with_sign(result, t) if p & 1 else result * t
