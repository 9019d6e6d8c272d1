"""Kernels, and the threads that run them.

Numba's own `prange` optimises a loop's body, and all that it calls, four times over, which triples a first run's
wait. So a kernel is compiled as a plain function, and one small `prange`, shared by all, calls it on every thread.
"""

import threading
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import numba
import torch
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from .kernel_cache import cached

Team = tuple[int, int, int]
"""A kernel's first argument: this thread's number, the number of threads, and the address of what starts them."""

_CALLER = -1
"""The number of the thread that Python calls a kernel on, before it forks."""
_I64, _VOID = ir.IntType(64), ir.VoidType()
_TURN = threading.RLock()
"""Numba's `workqueue`, its only threading layer on macOS, aborts the process if two threads are in kernels at once."""


def thread_count() -> int:
    return min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]


def _start_pool(threads: int) -> None:
    of_torch = torch.get_num_threads()
    numba.set_num_threads(threads)
    if torch.get_num_threads() != of_torch:  # starting Numba's pool resets the OpenMP runtime that they share
        torch.set_num_threads(of_torch)


def shares_torchs_threads() -> bool:
    _start_pool(thread_count())
    return numba.threading_layer() == "omp"


def _call_at(builder: Any, address: Any, *integers: Any) -> None:
    builder.call(builder.inttoptr(address, ir.FunctionType(_VOID, [_I64] * len(integers)).as_pointer()), integers)


def _run_task(_: Any, task: Any, frame: Any, thread: Any) -> Any:
    return types.void(*[types.int64] * 3), lambda _context, builder, _signature, args: _call_at(builder, *args)


run_task: Any = intrinsic(_run_task)


def _on_each_thread(task: int, frame: int, threads: int) -> None:
    for thread in prange(threads):
        run_task(task, frame, thread)


@cache
def _starter() -> Any:
    return cached(numba.cfunc, _on_each_thread, "void(int64, int64, int64)", parallel=True)


def _task_of(function: Any, frame_type: Any, team_at: int) -> Any:
    """task(frame, thread) calls the machine function with the arguments in the frame, but as that thread."""
    task = ir.Function(function.module, ir.FunctionType(_VOID, [_I64, _I64]), f"{function.name}.task")
    task.linkage = "internal"
    builder, (frame, thread) = ir.IRBuilder(task.append_basic_block()), task.args
    arguments = cgutils.unpack_tuple(builder, builder.load(builder.inttoptr(frame, frame_type.as_pointer())))
    arguments[team_at] = thread
    builder.call(function, arguments)
    builder.ret_void()
    return task


def _fork(_: Any, team: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function, (thread, threads, starter) = builder.function, cgutils.unpack_tuple(builder, args[0])
        function.attributes.add("noinline")  # or the task and Python's entry would each get a copy to optimise
        with builder.if_then(builder.icmp_signed("==", thread, _I64(_CALLER))):
            frame = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, function.args))
            team_at = len(function.args) - len(context.call_conv.get_arguments(function))
            task = _task_of(function, frame.type.pointee, team_at)
            _call_at(builder, starter, builder.ptrtoint(task, _I64), builder.ptrtoint(frame, _I64), threads)
            context.call_conv.return_native_none(builder)
        return context.make_tuple(builder, signature.return_type, (thread, threads))

    return types.UniTuple(types.int64, 2)(team), emit


fork: Any = intrinsic(_fork)
"""A kernel's first statement, `thread, threads = fork(team)`. What follows it runs once on each thread."""


def kernel(function: Any) -> Callable[..., None]:
    """A function that Python calls, with the number of threads in place of the `Team`. It cannot allocate."""
    compiled = cached(numba.njit, function, nogil=True, error_model="numpy", _nrt=False, no_cfunc_wrapper=True)

    @wraps(compiled, updated=())
    def on_threads(threads: int, *args: Any) -> None:
        if threads == 1:
            return compiled((0, 1, 0), *args)
        with _TURN:
            _start_pool(threads)
            return compiled((_CALLER, threads, _starter().address), *args)

    return on_threads
