"""Run kernels on several threads, divide work among those threads, and set their floating-point mode.

Numba's `prange` optimises a loop's body, and everything that it calls, four times, which triples the compile time. So
a kernel is compiled as a plain function, and one small `prange`, shared by all kernels, calls it on every thread.
This relies on Numba's calling convention, which is why pyproject.toml caps the version of Numba.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.cpu import CPUContext
from numba.core.typing import Signature

from ..checks import Case
from ..first_use import checked
from .compiler import ROWS, Lowering, Matrix, Values, compile_cached, define_intrinsic, inline

Team = tuple[int, int, int]
"""A kernel's first argument: the thread's index, the number of threads, and the address of the thread launcher."""

_CALLER = -1
"""The thread index with which Python calls a kernel, before the kernel forks."""
_FLUSH_TO_ZERO = 1 << 15 | 1 << 6
"""The bits of the x86 MXCSR register that flush denormal results and denormal operands."""
_I32 = ir.IntType(32)
_I64 = ir.IntType(64)
_VOID = ir.VoidType()
_LOCK = threading.RLock()
"""Numba's `workqueue`, its only threading layer on macOS, aborts the process if two threads run kernels at once."""


def thread_count() -> int:
    """Return the number of threads that kernels use: torch's number, up to Numba's limit."""
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


def _start_pool(threads: int) -> None:
    torch_threads = torch.get_num_threads()
    numba.set_num_threads(threads)
    if torch.get_num_threads() != torch_threads:  # starting Numba's pool resets the OpenMP runtime that they share
        torch.set_num_threads(torch_threads)


def _emit_call(builder: ir.IRBuilder, address: ir.Value, *integers: ir.Value) -> None:
    """Emit a call to the function at an address, which takes int64 arguments and returns nothing."""
    function_type = ir.FunctionType(_VOID, [_I64] * len(integers))
    builder.call(builder.inttoptr(address, function_type.as_pointer()), integers)


@define_intrinsic
def _run_task(_: object, task: types.Integer, frame: types.Integer, thread: types.Integer) -> Lowering:
    def emit(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> None:
        _emit_call(builder, *args)

    return types.void(types.int64, types.int64, types.int64), emit


def _run_on_each_thread(task: int, frame: int, threads: int) -> None:
    for thread in prange(threads):
        _run_task(task, frame, thread)


@cache
def _thread_launcher() -> CFunc:
    return compile_cached(numba.cfunc, _run_on_each_thread, "void(int64, int64, int64)", parallel=True)


def _emit_task(function: ir.Function, frame_type: ir.Type, thread_position: int) -> ir.Function:
    """Emit `task(frame, thread)`, which calls `function` with the arguments in the frame and a new thread index."""
    task = ir.Function(function.module, ir.FunctionType(_VOID, [_I64, _I64]), f"{function.name}.task")
    task.linkage = "internal"
    builder = ir.IRBuilder(task.append_basic_block())
    frame, thread = task.args
    arguments = cgutils.unpack_tuple(builder, builder.load(builder.inttoptr(frame, frame_type.as_pointer())))
    arguments[thread_position] = thread
    builder.call(function, arguments)
    builder.ret_void()
    return task


@define_intrinsic
def fork(_: object, team: types.BaseTuple) -> Lowering:
    """Run the rest of a kernel once on each thread. Every kernel starts with `thread, threads = fork(team)`."""

    def emit(context: CPUContext, builder: ir.IRBuilder, signature: Signature, args: Values) -> ir.Value:
        function = builder.function
        thread, threads, launcher = cgutils.unpack_tuple(builder, args[0])
        function.attributes.add("noinline")  # otherwise the task and the Python wrapper each get a copy to optimise
        with builder.if_then(builder.icmp_signed("==", thread, _I64(_CALLER))):
            frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, function.args))
            thread_position = len(function.args) - len(context.call_conv.get_arguments(function))
            task = _emit_task(function, frame.type.pointee, thread_position)
            _emit_call(builder, launcher, builder.ptrtoint(task, _I64), builder.ptrtoint(frame, _I64), threads)
            context.call_conv.return_native_none(builder)
        return context.make_tuple(builder, signature.return_type, (thread, threads))

    return types.UniTuple(types.int64, 2)(team), emit


def kernel(function: Callable) -> Callable[..., None]:
    """Compile a kernel. Python calls it with the number of threads in place of the `Team`. It cannot allocate."""
    compiled = compile_cached(numba.njit, function, nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)

    @wraps(compiled, updated=())
    def launch(threads: int, *args: object) -> None:
        if threads == 1:
            return compiled((0, 1, 0), *args)
        with _LOCK:
            _start_pool(threads)
            return compiled((_CALLER, threads, _thread_launcher().address), *args)

    return launch


@inline
def thread_range(size: int, thread: int, threads: int) -> range:
    """Return a thread's part of `range(size)`."""
    return range(size * thread // threads, size * (thread + 1) // threads)


@inline
def thread_span(size: int, unit: int, thread: int, threads: int) -> tuple[int, int]:
    """Return the start and stop of a thread's part of `range(size)`, as multiples of `unit`."""
    units = size // unit
    return units * thread // threads * unit, units * (thread + 1) // threads * unit


@inline
def thread_rectangle(rows: int, outputs: int, width: int, thread: int, threads: int) -> tuple[int, ...]:
    """Return the start and stop of a thread's rows, and of its outputs.

    The outputs are divided if there are enough of them, because each panel of `width` outputs is then packed only once.
    """
    panels = outputs // width
    if panels % threads == 0 or panels >= 4 * threads:
        return (0, rows, *thread_span(outputs, width, thread, threads))
    return (*thread_span(rows, ROWS, thread, threads), 0, outputs)


def _emit_mxcsr(builder: ir.IRBuilder, instruction: str, mode: ir.Value) -> ir.Value:
    """Emit stmxcsr or ldmxcsr on a stack slot that holds `mode`, and return the slot's new value.

    Intel processors take about a hundred cycles for each denormal number. Arm has no such penalty, so nothing is done.
    """
    if not builder.module.triple.startswith("x86"):
        return mode
    slot = cgutils.alloca_once_value(builder, mode)
    address = builder.bitcast(slot, cgutils.voidptr_t)  # LLVM 15 has typed pointers
    function_type = ir.FunctionType(_VOID, [address.type])
    function = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.x86.sse.{instruction}")
    builder.call(function, [address])
    return builder.load(slot)


@define_intrinsic
def flush_denormals(_: object) -> Lowering:
    """Make the calling thread treat denormal numbers as 0, and return its previous mode for `restore_mode`."""

    def emit(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, _args: Values) -> ir.Value:
        mode = _emit_mxcsr(builder, "stmxcsr", _I32(0))
        _emit_mxcsr(builder, "ldmxcsr", builder.or_(mode, _I32(_FLUSH_TO_ZERO)))
        return mode

    return types.int32(), emit


@define_intrinsic
def restore_mode(_: object, mode: types.Integer) -> Lowering:
    """Restore the floating-point mode of the calling thread."""

    def emit(_context: BaseContext, builder: ir.IRBuilder, _signature: Signature, args: Values) -> ir.Value:
        return _emit_mxcsr(builder, "ldmxcsr", args[0])

    return types.int32(types.int32), emit


@kernel
def _flush_all(team: Team, modes: Matrix) -> None:
    thread, _ = fork(team)
    modes[thread] = flush_denormals()


@kernel
def _restore_all(team: Team, modes: Matrix) -> None:
    thread, _ = fork(team)
    restore_mode(modes[thread])


def _check_flushing(flush: Callable[[], Matrix], case: Case) -> None:
    """Check that each thread gets its own mode back. Otherwise all later results would lose their denormals."""
    before = flush()
    _restore_all(len(before), before)
    after = flush()
    _restore_all(len(after), after)
    if ((before ^ after) & _FLUSH_TO_ZERO).any():
        raise FloatingPointError("the floating-point mode is not restored")


@checked(_check_flushing, lambda: Case(torch.device("cpu"), (0, 0, 0)), lambda: None)
def _flush_threads() -> Matrix:
    """Flush denormals on torch's threads, and return their previous modes."""
    threads = thread_count()
    if threads > 1:
        _start_pool(threads)
        # Only the OpenMP layer shares torch's threads, and gives a thread the same index on every call.
        if numba.threading_layer() != "omp":
            threads = 1
    modes = np.empty(threads, np.int32)
    _flush_all(threads, modes)
    return modes


@contextmanager
def denormals_flushed() -> Iterator[None]:
    """Flush denormals in torch's operations, on all its threads. `torch.set_flush_denormal` affects only one thread."""
    modes = _flush_threads()
    try:
        yield
    finally:
        if modes is not None:
            _restore_all(len(modes), modes)
