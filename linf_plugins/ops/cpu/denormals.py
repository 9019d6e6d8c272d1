"""Treating denormal numbers as zero. Intel processors take a hundred cycles for each; Arm takes none, and is left."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..first_use import checked
from ..trials import Case
from .target import Matrix
from .team import Team, fork, kernel, shares_torchs_threads, thread_count

_I32 = ir.IntType(32)
_FLUSH_TO_ZERO = 1 << 15 | 1 << 6  # results, and operands


def _exchange(builder: Any, name: str, mode: Any) -> Any:
    """Call stmxcsr or ldmxcsr on a slot that holds `mode`, and return what it holds afterwards."""
    if not builder.module.triple.startswith("x86"):
        return mode
    slot = cgutils.alloca_once_value(builder, mode)
    address = builder.bitcast(slot, cgutils.voidptr_t)  # LLVM 15 checks what a pointer points to
    kind = ir.FunctionType(ir.VoidType(), [address.type])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}"), [address])
    return builder.load(slot)


def _flush(_: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        mode = _exchange(builder, "stmxcsr", _I32(0))
        _exchange(builder, "ldmxcsr", builder.or_(mode, _I32(_FLUSH_TO_ZERO)))
        return mode

    return types.int32(), emit


def _restore(_: Any, mode: Any) -> Any:
    return types.int32(types.int32), lambda _context, builder, _signature, args: _exchange(builder, "ldmxcsr", args[0])


flush_denormals: Any = intrinsic(_flush)
"""For the thread that calls it. Returns the mode to give to `restore_mode`."""
restore_mode: Any = intrinsic(_restore)


@kernel
def _flush_all(team: Team, modes: Matrix) -> None:
    thread, _ = fork(team)
    modes[thread] = flush_denormals()


@kernel
def _restore_all(team: Team, modes: Matrix) -> None:
    thread, _ = fork(team)
    restore_mode(modes[thread])


def _try_flushing(flush: Callable[[], Matrix], case: Case) -> None:
    """Each thread must get its own mode back, or all later results would lose their denormals."""
    before = flush()
    _restore_all(len(before), before)
    after = flush()
    _restore_all(len(after), after)
    if ((before ^ after) & _FLUSH_TO_ZERO).any():
        raise FloatingPointError("it does not restore the floating-point mode")


@checked(_try_flushing, lambda: Case(torch.device("cpu"), (0, 0, 0)), lambda: None)
def _flush_threads() -> Matrix:
    """Numba's other pools are not torch's, and need not give a thread the same turn of a loop twice."""
    threads = thread_count()
    modes = np.empty(threads if threads == 1 or shares_torchs_threads() else 1, np.int32)
    _flush_all(len(modes), modes)
    return modes


@contextmanager
def flushed() -> Iterator[None]:
    """For torch's own operations, whose OpenMP threads Numba shares. `torch.set_flush_denormal` reaches only one."""
    modes = _flush_threads()
    try:
        yield
    finally:
        if modes is not None:
            _restore_all(len(modes), modes)
