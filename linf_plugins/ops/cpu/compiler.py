"""How kernels are compiled: the tile sizes for this processor, Numba's decorators, and the cache on disk."""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import llvmlite
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, event, typing
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature
from numba.extending import intrinsic, overload

from ...utils.files import cache_folder

Matrix = np.ndarray
"""A C-contiguous array that is passed to a kernel."""
Jitted = Callable[..., Any]
"""A function that Numba compiles. Numba infers its types, so mypy does not check calls to it."""
Lowering = tuple[Signature, Callable]
"""What the definition of a Numba intrinsic returns: its signature, and a function that emits its LLVM code."""
Values = Sequence[ir.Value]
"""The LLVM values of an intrinsic's arguments."""

_HAS_AVX512 = "+avx512f" in (numba.config.CPU_FEATURES or get_host_cpu_features())  # type: ignore[attr-defined]

ROWS = 4
"""The number of batch rows in a register tile."""
PANEL = 64 if _HAS_AVX512 else 16
"""The number of outputs in a register tile. ROWS × PANEL floats fill half the registers of AVX-512, AVX2 and NEON."""
STRIP = 64 if _HAS_AVX512 else 32
"""The number of entries that are updated together for one input. They fill four registers."""
LINE = 16
"""The number of floats in a cache line."""

# `_nrt=False` keeps reference counting out of the inner loops. Such functions cannot allocate.
_INTERNAL_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_INLINE_OPTIONS = {"forceinline": True, **_INTERNAL_OPTIONS}
_njit: Jitted = numba.njit

inline: Callable[[Callable], Jitted] = _njit(**_INLINE_OPTIONS)
"""Decorate a helper that only kernels call, and that is always inlined."""
routine: Callable[[Callable], Jitted] = _njit(**_INTERNAL_OPTIONS)
"""Decorate a helper that only kernels call, and leave inlining to LLVM."""
inline_overload: Jitted = partial(cast(Jitted, overload), jit_options=_INLINE_OPTIONS, strict=False)
"""`@inline_overload(stub)` decorates a function that returns the stub's implementation for its argument types."""
define_intrinsic: Callable[[Callable], Jitted] = intrinsic(prefer_literal=True)
"""Decorate a function that takes the Numba types of its arguments and returns a `Lowering`."""


def specialize(function: Jitted, values: range) -> Jitted:
    """Return an intrinsic `g` such that `g(n, rest)` calls `function(n, *rest)`, with n as a compile-time constant.

    The function must be `inline`. It is copied once for each of `values`, so that LLVM unrolls whatever depends on n,
    and once more for any other n.
    """

    def dispatch(typer: typing.Context, value: types.Integer, rest: types.Tuple) -> Lowering:
        function_type = types.Dispatcher(cast(Dispatcher, function))
        signature = function_type.get_call_type(typer, (value, *rest), {})

        def emit(context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
            call = context.get_function(function_type, signature)
            other_args = cgutils.unpack_tuple(builder, args[1])
            done = builder.append_basic_block()
            default = builder.append_basic_block()
            switch = builder.switch(args[0], default)
            for n in values:
                constant = context.get_constant(value, n)
                case = builder.append_basic_block()
                switch.add_case(constant, case)
                builder.position_at_end(case)
                call(builder, [constant, *other_args])
                builder.branch(done)
            builder.position_at_end(default)
            call(builder, [args[0], *other_args])
            builder.branch(done)
            builder.position_at_end(done)

        return types.void(value, rest), emit

    return intrinsic(dispatch)


def source_key(ops_folder: Path) -> str:
    """Hash everything that is compiled into the kernels. Numba itself watches only the file that defines a kernel."""
    digest = hashlib.sha256(f"{sys.version} {numba.__version__} {llvmlite.__version__}".encode())
    for path in [ops_folder / "backend.py", *sorted(ops_folder.glob("cpu/*.py"))]:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def kernel_folder() -> Path | None:
    """Return the folder for compiled kernels, or None if it is not writable.

    Given an unwritable folder, Numba would write next to the source files instead, or raise.
    """
    numba_folder = os.environ.get("NUMBA_CACHE_DIR")
    root = Path(numba_folder, "linf_plugins") if numba_folder else cache_folder("kernels")
    folder = root / source_key(Path(__file__).parents[1])
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def compile_cached(decorator: Jitted, function: Callable, *args: object, **options: object) -> Any:
    """Apply one of Numba's decorators to a function, and cache its machine code in `kernel_folder()`."""
    config = vars(numba.config)
    previous = config["CACHE_DIR"]
    folder = kernel_folder()
    config["CACHE_DIR"] = str(folder)  # Numba reads this while it decorates
    try:
        return decorator(*args, cache=folder is not None, **options)(function)
    finally:
        config["CACHE_DIR"] = previous


class _CompilationNotice(event.Listener):
    """Explain the delay when the first kernel is compiled."""

    printed = False

    def on_start(self, compilation: event.Event) -> None:
        if not self.printed and compilation.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.printed = True
            print("Compiling kernels for this processor. They are cached for later runs.", file=sys.stderr)

    def on_end(self, compilation: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
