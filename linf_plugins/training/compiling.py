"""Telling the time that Numba spends compiling from the time that training takes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def compile_timer(record: Callable[[float], None]) -> Iterator[None]:
    """On leaving, `record` is given the seconds that were spent compiling or loading kernels, if there were any."""
    event = sys.modules.get("numba.core.event")
    if event is None:  # no kernel is in use
        yield
        return
    with event.install_timer("numba:compiler_lock", record):
        yield
