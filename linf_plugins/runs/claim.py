"""Taking a folder for one's own, when other processes may be reaching for it at the same moment."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from ..utils.errors import UsageError
from .run import Run


def new_folder(output: Path, name: str) -> Path:
    """Create a folder that did not exist. `name` is a `time.strftime` pattern, and gets a number if it is taken."""
    output.mkdir(parents=True, exist_ok=True)
    stem = time.strftime(name)
    for folder in (output / (f"{stem}-{n}" if n > 1 else stem) for n in count(1)):
        with suppress(FileExistsError):
            folder.mkdir()
            break
    return folder


def check_free(run: Run) -> None:
    """Raise if a new run would overwrite something, or could not be read back. It writes nothing."""
    folder = run.folder
    if any("\ud800" <= character <= "\udfff" for character in str(folder)):
        raise UsageError(f"the name {str(folder)!a} is not UTF-8, so a model could not be loaded from it")
    if run.finished:
        raise UsageError(f"{folder} holds a finished run, which is never overwritten; choose another --experiment")
    if run.started:
        raise UsageError(f"{folder} holds an unfinished run; add --resume, or choose another --experiment")
    if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UsageError(f"{folder} is not empty; choose another --experiment")


@contextmanager
def held(run: Run) -> Iterator[None]:
    """Inside, no other process can train in the folder. The system lets go if this one is killed."""
    path = run.folder / ".lock"
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"another process is training in {run.folder}") from None
    except NotImplementedError:  # some clusters' file systems have no locks
        pass
    try:
        for leftover in run.folder.glob(".*.partial"):  # of a process that was killed as it wrote
            leftover.unlink()
        yield
    finally:
        lock.release()
        if run.finished:  # nobody trains here again, so it no longer matters who has the file open
            path.unlink(missing_ok=True)


@contextmanager
def claim(output: Path, experiment: str | None, model: str) -> Iterator[Run]:
    """Hold the folder of a new run. Of several processes that ask for one name, one gets it and the others an error.

    The folder stays free until `args.yaml` is written.
    """
    run = Run(output / experiment if experiment else new_folder(output, f"%Y%m%d-%H%M%S-{model}"))
    check_free(run)
    run.folder.mkdir(parents=True, exist_ok=True)
    with held(run):
        check_free(run)
        yield run
