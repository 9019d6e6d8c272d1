"""Check each kernel against the reference before it first runs on real operands.

Kernels are compiled on the user's machine, possibly by a compiler or for a processor that we have never tested, and a
wrong kernel could produce a false certificate. So each variant of a kernel must first pass its check from `checks`.
If it fails, or cannot be built, the reference runs instead.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import TypeVar, cast

import torch

from .checks import Case, Check, check_backend
from .log_sum_exp import has_fast_bfloat16
from .operands import load_backend

Launcher = TypeVar("Launcher", bound=Callable)


@dataclass
class _Record:
    may_fall_back: bool = True
    passed: dict[tuple[Callable, Case], bool] = field(default_factory=dict)
    warned: set[torch.device] = field(default_factory=set)


_record = _Record()  # not thread-local, because autograd runs backward passes on its own threads


@contextmanager
def no_fallback() -> Iterator[None]:
    """Within this context every kernel is checked again, and a failure raises `FloatingPointError`."""
    global _record
    previous = _record
    _record = _Record(may_fall_back=False)
    try:
        yield
    finally:
        _record = previous


def check_kernels(device: torch.device) -> str:
    """Check every kind of kernel on a device, and return the name of the backend that was checked.

    Raises:
        FloatingPointError: If a kernel is wrong, or cannot be built.
    """
    backend = load_backend(device)
    with no_fallback():
        check_backend(backend, device, has_fast_bfloat16(device))
    return backend.NAME


def _is_out_of_memory(error: Exception) -> bool:
    # Torch's CPU allocator and the CUDA driver have no exception type for this.
    messages = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(text in str(error) for text in messages)


def _reject(kernel: Callable, case: Case, error: Exception) -> None:
    name = f"{kernel.__module__.rpartition('ops.')[2]}.{kernel.__name__.lstrip('_')}"
    failure = f"the kernel {name} failed on {case} ({type(error).__name__}: {error})"
    if not _record.may_fall_back:
        raise FloatingPointError(failure) from error
    _record.passed[kernel, case] = False
    if case.device not in _record.warned:  # a broken compiler would give the same warning for every kernel
        _record.warned.add(case.device)
        warnings.warn(
            f"{failure}. Kernels that fail on this device are replaced by plain PyTorch, which is far slower",
            stacklevel=1,
        )


def _passes(kernel: Callable, check: Check, case: Case) -> bool:
    if (kernel, case) not in _record.passed:
        if case.device.type == "cuda" and not any(seen.device == case.device for _, seen in _record.passed):
            print("Compiling kernels for this GPU, or loading them from Triton's cache.", file=sys.stderr)
        try:
            check(kernel, case)
        except Exception as error:
            if _is_out_of_memory(error):
                raise
            _reject(kernel, case, error)
        else:
            _record.passed[kernel, case] = True
    return _record.passed[kernel, case]


def checked(check: Check, case_for: Callable[..., Case], fallback: Callable) -> Callable[[Launcher], Launcher]:
    """Decorate a function that launches kernels, so that it is checked before its first use.

    Args:
        check: The check that the function must pass.
        case_for: Maps the function's arguments to a small case that runs the same compiled code. Each distinct case is
            checked once per process.
        fallback: Called with the same arguments if the function fails its check, or later raises.
    """

    def decorate(kernel: Launcher) -> Launcher:
        @wraps(kernel)
        def guarded(*args: object) -> object:
            case = case_for(*args)
            if not _passes(kernel, check, case):
                return fallback(*args)
            try:
                return kernel(*args)
            except Exception as error:
                if _is_out_of_memory(error):  # the caller may retry with a smaller batch
                    raise
                result = fallback(*args)  # if this raises too, the operands are at fault and not the kernel
                _reject(kernel, case, error)
                return result

        return cast(Launcher, guarded)

    return decorate
