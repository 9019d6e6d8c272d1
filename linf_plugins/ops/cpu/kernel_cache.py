"""Compiled kernels on disk, in the user's cache folder.

Numba's own cache writes beside the source, watches only a kernel's own file, and raises if it cannot write or read.
"""

import hashlib
import os
import pickle
import sys
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core import compiler, event, serialize
from numba.core.caching import NullCache

from ...cache import cache_folder
from ...files import write_bytes
from ...stalls import STALLS

_DIGEST_SIZE = hashlib.sha256().digest_size


class _WhileCompiling(event.Listener):
    def on_start(self, _: event.Event) -> None:
        STALLS.begin()

    def on_end(self, _: event.Event) -> None:
        STALLS.end()


event.register("numba:compiler_lock", _WhileCompiling())


def source_key(operators: Path) -> str:
    """A hash of all that goes into the kernels: every source under `operators`, and the compiler's version."""
    digest = hashlib.sha256(f"{sys.version} {numba.__version__} {llvmlite.__version__}".encode())
    for path in sorted([*operators.glob("*.py"), *operators.glob("cpu/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


@cache
def _folder() -> Path | None:
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    root = Path(chosen, "linf_plugins") if chosen else cache_folder("kernels")
    return root and root / source_key(Path(__file__).parent.parent)


class KernelCache(NullCache):
    """One file for each kernel, signature and processor, so that processes which compile at once cannot mix them up.

    A file starts with a hash of the rest: damaged machine code could run, and give wrong numbers.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def _path(self, signature: Any, codegen: Any) -> Path | None:
        key = hashlib.sha256(f"{signature} {codegen.magic_tuple()}".encode()).hexdigest()[:16]
        folder = _folder()
        return folder and folder / f"{self.name}-{key}"

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        if (loaded := self._load(sig, target_context)) is None:
            STALLS.announce("Compiling kernels for this processor. They are cached, so only a first run waits.")
        return loaded

    def _load(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        if not (path := self._path(sig, target_context.codegen())):
            return None
        try:
            content = path.read_bytes()
        except OSError:
            return None
        digest, compiled = content[:_DIGEST_SIZE], content[_DIGEST_SIZE:]
        if digest != hashlib.sha256(compiled).digest():
            warnings.warn(f"{path} in the kernel cache is damaged, so that kernel is compiled again", stacklevel=1)
            return None
        return compiler.CompileResult._rebuild(target_context, *pickle.loads(compiled))

    def save_overload(self, sig: Any, cres: Any) -> None:
        path = self._path(sig, cres.codegen)
        if not path or cres.library.has_dynamic_globals:  # addresses in this process mean nothing in the next
            return
        compiled = serialize.dumps(cres._reduce())
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_bytes(path, hashlib.sha256(compiled).digest() + compiled)
