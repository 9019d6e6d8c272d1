"""The environment of this process: its processor, memory allocator, terminal and plugins.

Import this module before torch, whose OpenMP runtime reads its environment variables only once.
"""

import ctypes
import gc
import importlib
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, TaskProgressColumn, TextColumn, TimeRemainingColumn

from .errors import UsageError

# By default, idle GNU OpenMP threads spin for milliseconds, which slows other processes and our own data workers.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")

# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def cpu_info() -> str:
    """Return the contents of /proc/cpuinfo on Linux, and Python's one-line description of the processor elsewhere."""
    listing = Path("/proc/cpuinfo")
    return listing.read_text() if listing.exists() else platform.processor()


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector, which would otherwise scan torch and timm repeatedly while they are imported."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def keep_freed_memory() -> None:
    """Make glibc keep large freed blocks, since faulting them in again costs a tenth of a training step on a CPU.

    This affects the whole process and cannot be undone, so only the `linf` program calls it.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)


_is_silenced = ContextVar("is_silenced", default=False)


@contextmanager
def silence_progress() -> Iterator[None]:
    """Make every `status_console` that is created inside quiet."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def status_console(quiet: bool = False) -> Console:
    """Return a console that prints plain text to standard error."""
    quiet = quiet or _is_silenced.get()
    return Console(stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True)


def progress_bar(console: Console, time_left: ProgressColumn | None = None) -> Progress:
    """Return a progress bar that is drawn only on a terminal, and disappears when it is finished."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        time_left or TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        refresh_per_second=2,
        disable=not console.is_terminal,
    )


def duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours."""
    if seconds < 100:
        return f"{seconds:.0f} s"
    if seconds < 6000:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"


@contextmanager
def search_working_directory() -> Iterator[None]:
    """Make imports look in the working directory first, as `python -m` does."""
    directory = os.fspath(Path.cwd())
    sys.path.insert(0, directory)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(directory)


def import_user_module(name: str) -> ModuleType:
    """Import a module that the user named, looking in the working directory first.

    A missing module raises `UsageError`. Any other exception from the module's own code keeps its traceback.
    """
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise UsageError(f"{name!r} is not a module name; for the file my_plugin.py, write my_plugin")
    try:
        with search_working_directory():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UsageError(f"cannot import {name}: {error}; install it, or put it in the working directory") from error


def import_plugins(names: Iterable[str]) -> None:
    """Import plugin modules, so that they register their models, layers, methods and attacks."""
    for name in names:
        import_user_module(name)


def require_plugins(names: Iterable[str], source: str) -> None:
    """Raise `UsageError` unless the plugins recorded in `source` have been imported.

    The names come from a file, so they are never imported here: opening a run must not execute code of its choosing.
    """
    missing = [name for name in names if name not in sys.modules]
    if missing:
        flags = " ".join(f"--plugin {name}" for name in missing)
        raise UsageError(
            f"{source} was created with a plugin that is not imported; if you trust it, add {flags} "
            "(in Python, import it first)"
        )
