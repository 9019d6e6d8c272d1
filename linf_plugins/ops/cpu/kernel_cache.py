"""The folder in which Numba keeps compiled kernels."""

import hashlib
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import event

from ...utils.files import cache_folder


def source_key(operators: Path) -> str:
    """A hash of all that goes into the kernels. Numba itself watches only a kernel's own file."""
    digest = hashlib.sha256(f"{sys.version} {numba.__version__} {llvmlite.__version__}".encode())
    for path in sorted([*operators.glob("*.py"), *operators.glob("cpu/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def kernel_folder() -> Path | None:
    """None if it cannot be written. Numba would then write beside the source, or raise."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    folder = (Path(chosen, "linf_plugins") if chosen else cache_folder("kernels")) / source_key(
        Path(__file__).parents[1]
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None


def cached(decorator: Any, function: Any, *args: Any, **options: Any) -> Any:
    """The function under one of Numba's decorators, with its machine code kept in our folder."""
    config: Any = numba.config
    folder, users_folder = kernel_folder(), config.CACHE_DIR
    config.CACHE_DIR = str(folder)  # Numba reads it as it decorates
    try:
        return decorator(*args, cache=folder is not None, **options)(function)
    finally:
        config.CACHE_DIR = users_folder


class _Announcement(event.Listener):
    is_made = False

    def on_start(self, compiling: event.Event) -> None:
        if not self.is_made and compiling.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.is_made = True
            print("Compiling kernels for this processor. They are cached, so only a first run waits.", file=sys.stderr)

    def on_end(self, compiling: event.Event) -> None:
        pass


event.register("numba:compile", _Announcement())
