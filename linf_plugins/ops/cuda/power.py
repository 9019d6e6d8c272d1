"""Powers of values that lie in [−1, 1]."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

TINY = tl.constexpr(2.0**-126)
"""The least normal float32."""
_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _log2(value: tl.tensor) -> tl.tensor:
    """The hardware's logarithm is one instruction, within 2^−22 near 1. Triton's interpreter has only the exact one."""
    return tl.log2(value) if _INTERPRETED else libdevice.fast_log2f(value)


@triton.jit
def real_power(size: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """size^exponent, where they are not both 0."""
    return tl.exp2(exponent * _log2(size))


@triton.jit
def signed_real_power(t: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """sign(t) · |t|^exponent, for an exponent of 0 or more. The factor t brings the sign, and makes it 0 at 0."""
    return t * real_power(tl.maximum(tl.abs(t), TINY), exponent - 1)


@triton.jit
def signed_whole_power(t: tl.tensor, EXPONENT: tl.constexpr) -> tl.tensor:
    """sign(t) · |t|^EXPONENT, by squaring, for an exponent of 1 or more. A product takes `abs` at no cost."""
    if EXPONENT == 1:
        result = t
    elif EXPONENT % 2 == 1:
        result = signed_whole_power(t, EXPONENT - 1) * tl.abs(t)
    else:
        root = signed_whole_power(t, EXPONENT // 2)
        result = root * tl.abs(root)
    return result
