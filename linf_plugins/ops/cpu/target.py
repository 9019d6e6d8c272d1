"""Tile sizes for this processor, and how the functions that kernels call are compiled."""

from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features

Matrix = Any
"""Annotates a C-contiguous 2-d NumPy array inside a kernel."""

_AVX512 = "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features())  # type: ignore[attr-defined]

ROWS = 4
"""Batch rows in a register tile."""
PANEL = 64 if _AVX512 else 16
"""Outputs in a register tile: ROWS × PANEL fills half the registers of AVX-512, AVX2 and NEON."""
STRIP = 64 if _AVX512 else 32
"""Entries that meet one input at a time, in four registers."""
LINE = 16
"""Floats in a cache line. A chunk of inputs is a whole number of lines."""
CHUNKS = 64
"""The most chunks in a row: SortNet's search has one bit for each."""

# `_nrt=False` keeps reference counting out of the inner loops; such functions cannot allocate.
_INTERNAL: dict[str, Any] = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}
INLINE: Any = {"forceinline": True, **_INTERNAL}
inline: Any = numba.njit(**INLINE)
routine: Any = numba.njit(**_INTERNAL)
