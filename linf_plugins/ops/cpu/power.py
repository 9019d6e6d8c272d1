"""Powers of vectors whose lanes are in [−1, 1], and of tensors.

Small magnitudes are first clamped to a cutoff whose power is negligible but still a normal number. No denormals can
then arise, so the floating-point mode does not need to change.
"""

import math
from collections.abc import Callable

import numpy as np
from torch import Tensor

from .compiler import inline
from .vectors import MAGNITUDE, SIGN, Lanes, as_bits, as_floats, leading_zeros, maximum, to_floats

Power = tuple[int | float, float]
"""p and the cutoff. Kernels are compiled separately for an int p, which uses repeated squaring, and a float p."""


def power_(base: Tensor, exponent: float) -> Tensor:
    """Raise a tensor to a power in place. This takes half the time of `pow`, or of `log` and `exp`."""
    return base.log2_().mul_(exponent).exp2_()


def cutoff_for(p: float, inputs: int) -> float:
    """Return the fraction of an entry's largest term below which terms can be ignored.

    Together, such terms make up less than e^−17 of the distance. They make up less than p · e^−17 of its gradient,
    which is also the error that rounding a single difference causes.
    """
    return math.exp(-(17 + math.log(max(1, inputs / p))) / (p - 1)) if p > 1 else 0.0


def _fit_polynomial(function: Callable, degree: int, low: float, high: float) -> tuple[np.float32, ...]:
    fit = np.polynomial.Chebyshev.interpolate(function, degree, domain=[low, high])
    return tuple(fit.convert(kind=np.polynomial.Polynomial).coef.astype(np.float32))


# We fit log2(1 + f) / f and (2^f − 1) / f, so that both functions are exact at f = 0, where the largest terms are.
_LOG2 = _fit_polynomial(lambda f: np.log1p(f) / f / math.log(2), 7, math.sqrt(0.5) - 1, math.sqrt(2) - 1)
_EXP2 = _fit_polynomial(lambda f: np.expm1(f * math.log(2)) / f, 5, -0.5, 0.5)
_SQRT_HALF_BITS = 0x3F3504F3
_ROUNDER = 1.5 * 2**23
"""Adding this to a float32 rounds it to an integer, and leaves that integer in the low bits of the sum."""


@inline
def magnitude(t: Lanes) -> Lanes:
    """Return |t|."""
    return as_floats(as_bits(t) & MAGNITUDE)


@inline
def exp2(exponent: Lanes) -> Lanes:
    """Return 2^exponent, which must be a normal number."""
    rounded = exponent + _ROUNDER
    f = exponent - (rounded - _ROUNDER)
    c = _EXP2
    series = (((((f * c[5] + c[4]) * f + c[3]) * f + c[2]) * f + c[1]) * f + c[0]) * f + 1.0
    return as_floats(as_bits(series) + (as_bits(rounded) << 23))


@inline
def _even_power(t: Lanes, exponent: int, cutoff: float) -> Lanes:
    """Return max(|t|, cutoff)^n by repeated squaring, where n is the exponent rounded down to an even number."""
    if exponent < 2:
        return as_floats(as_bits(t) & 0) + 1.0
    square = as_floats(maximum(as_bits(t * t), np.float32(cutoff * cutoff).view(np.int32)))
    result = square
    for bit in range(62 - leading_zeros(exponent), 0, -1):
        result = result * result
        if exponent >> bit & 1:
            result = result * square
    return result


@inline
def _real_power(t: Lanes, exponent: float, cutoff: float) -> Lanes:
    """Return max(|t|, cutoff)^exponent for any exponent, as exp2(exponent · log2)."""
    bits = maximum(as_bits(t) & MAGNITUDE, np.float32(cutoff).view(np.int32))
    octave = (bits - _SQRT_HALF_BITS) >> 23
    f = as_floats(bits - (octave << 23)) - 1.0
    c = _LOG2
    series = ((((((f * c[7] + c[6]) * f + c[5]) * f + c[4]) * f + c[3]) * f + c[2]) * f + c[1]) * f + c[0]
    log2 = series * f + to_floats(octave)
    return exp2(maximum(log2 * exponent, -120.0))  # clamp again, because the cutoff is 0 near p = 1


@inline
def _times_sign(value: Lanes, t: Lanes) -> Lanes:
    """Return value · sign(t), which is 0 where t is 0."""
    return as_floats((as_bits(value) ^ (as_bits(t) & SIGN)) & ((as_bits(t) & MAGNITUDE) > 0))


@inline
def abs_power(t: Lanes, power: Power) -> Lanes:
    """Return |t|^p."""
    p, cutoff = power
    if isinstance(p, float):
        return _real_power(t, p, cutoff)
    result = _even_power(t, p, cutoff)
    return result * magnitude(t) if p & 1 else result


@inline
def power_slope(t: Lanes, power: Power) -> Lanes:
    """Return sign(t) · |t|^(p − 1), the derivative of |t|^p / p."""
    p, cutoff = power
    if isinstance(p, float):
        return _times_sign(_real_power(t, p - 1, cutoff), t)
    result = _even_power(t, p - 1, cutoff)
    return _times_sign(result, t) if p & 1 else result * t
