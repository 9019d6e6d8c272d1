"""No kernel runs on real operands before it has matched the reference on that device.

Kernels are compiled on the user's machine, by a compiler and for a processor that we may never have met. So each
variant of a kernel first takes a trial, from `trials`. If it fails, or cannot be built, the reference runs instead.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, TypeVar, cast

import torch

from .trials import Case

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
Trial = Callable[[Any, Case], None]
"""Runs a kernel on a case, and raises if the result is wrong."""


@dataclass
class _Record:
    may_fall_back: bool = True
    passed: dict[tuple[Callable, Case], bool] = field(default_factory=dict)
    warned: set[torch.device] = field(default_factory=set)


_record = _Record()  # shared by all threads, since autograd has one for each GPU


@contextmanager
def no_fallback() -> Iterator[None]:
    """Inside, each kernel takes its trial again, and one that fails raises `FloatingPointError`."""
    global _record
    before, _record = _record, _Record(may_fall_back=False)
    try:
        yield
    finally:
        _record = before


def _is_out_of_memory(error: Exception) -> bool:
    """Torch's CPU allocator and the CUDA driver have no exception type for it."""
    messages = "out of memory", "can't allocate memory", "not enough memory"
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in messages)


def _reject(kernel: Callable, case: Case, error: Exception) -> None:
    name = f"{kernel.__module__.rpartition('ops.')[2]}.{kernel.__name__.lstrip('_')}"
    failure = f"the kernel {name} failed on {case} ({type(error).__name__}: {error})"
    if not _record.may_fall_back:
        raise FloatingPointError(failure) from error
    _record.passed[kernel, case] = False
    if case.device not in _record.warned:  # with no compiler, every kernel would say the same
        _record.warned.add(case.device)
        warnings.warn(f"{failure}. It, and any other that fails there, runs in plain PyTorch, far slower", stacklevel=1)


def _passes(kernel: Callable, trial: Trial, case: Case) -> bool:
    if (kernel, case) not in _record.passed:
        if case.device.type == "cuda" and not any(tried.device == case.device for _, tried in _record.passed):
            print("Compiling kernels for this GPU, or loading them from Triton's cache.", file=sys.stderr)
        try:
            trial(kernel, case)
        except Exception as error:
            if _is_out_of_memory(error):
                raise
            _reject(kernel, case, error)
        else:
            _record.passed[kernel, case] = True
    return _record.passed[kernel, case]


def checked(trial: Trial, case_for: Callable[..., Case], fallback: Callable[..., Any]) -> Callable[[Kernel], Kernel]:
    """Guard a function that launches kernels.

    Args:
        trial: The check that it must pass.
        case_for: From the function's arguments to a small case that runs the same compiled code. Each distinct case is
            tried once in a process.
        fallback: What takes the same arguments if it fails.
    """

    def guard(kernel: Kernel) -> Kernel:
        @wraps(kernel)
        def guarded(*args: Any) -> Any:
            case = case_for(*args)
            if not _passes(kernel, trial, case):
                return fallback(*args)
            try:
                return kernel(*args)
            except Exception as error:
                if _is_out_of_memory(error):  # the caller may try a smaller batch
                    raise
                result = fallback(*args)  # if this raises too, the operands are at fault
                _reject(kernel, case, error)
                return result

        return cast(Kernel, guarded)

    return guard
