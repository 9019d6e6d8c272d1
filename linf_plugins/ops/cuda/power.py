"""Powers of values that lie in [−1, 1]."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

TINY = tl.constexpr(2.0**-126)
"""The least normal float32."""
_IS_NVIDIA = tl.constexpr(not (triton.knobs.runtime.interpret or torch.version.hip))


@triton.jit
def _log2(value: tl.tensor) -> tl.tensor:
    """NVIDIA's fast logarithm is one instruction, within 2^−22 near 1. AMD and Triton's interpreter lack that call."""
    return libdevice.fast_log2f(value) if _IS_NVIDIA else tl.log2(value)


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
