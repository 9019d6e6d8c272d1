"""Flushing denormal results to zero in one thread. x86 takes a hundred cycles for each; Arm takes none, and is left."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_I32 = ir.IntType(32)
_FLUSH_TO_ZERO = 1 << 15


def _exchange(builder: Any, name: str, mode: Any) -> Any:
    """Call stmxcsr or ldmxcsr on a slot that holds `mode`, and return what it holds afterwards."""
    if not builder.module.triple.startswith("x86"):
        return mode
    slot = cgutils.alloca_once_value(builder, mode)
    kind = ir.FunctionType(ir.VoidType(), [slot.type])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{name}"), [slot])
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
"""Returns the mode to give to `restore_mode`."""
restore_mode: Any = intrinsic(_restore)
