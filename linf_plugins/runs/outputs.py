"""Check a command's output files and folders before it starts, so that no result and no existing file is lost."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..utils.errors import UsageError
from ..utils.values import string

_RUN_FILES = re.compile(
    r"args\.yaml|command\.txt|summary\.csv|(config|results)\.json|model\.safetensors|README\.md|report\.html"
    r"|(last|model_best|checkpoint-\d+)\.pth\.tar|wandb-id\.txt",
    re.IGNORECASE,
)
_RESULT_SUFFIXES = (".csv", ".json", ".html", ".md", ".tex", ".onnx", ".pdf", ".svg")
"""Such a file in a data folder is not read as data, unless it matches `_LABEL_FILES`."""
_LABEL_FILES = re.compile(r"LOC_val_solution\.csv|real\.json|.*(objectnet|imagenet).*\.json", re.IGNORECASE)
_INCOMPLETE_MARKER = ".incomplete"


def _check_writable(folder: Path, name: str = "") -> None:
    """Create and remove a file like the temporary one of an atomic write. Checking permissions is not enough."""
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=f".{name}.", suffix=".testing"):
            pass
    except OSError as error:
        raise UsageError(f"cannot write {folder / name}: {error.strerror}; choose another path") from error


def output_file(value: object) -> Path:
    """Parse the path of an output file, and refuse one that cannot be written."""
    path = Path(string(value)).expanduser()
    if not path.parent.is_dir():
        raise UsageError(f"the folder {path.parent} does not exist")
    _check_writable(path.parent, path.name)
    if path.is_dir():
        raise UsageError("that is a folder")
    if path.exists() and not path.is_file():
        raise UsageError("that is not a regular file, and writing would replace it")
    if path.exists() and not os.access(path, os.W_OK):
        raise UsageError("that file is read-only")
    return path


def _is_run_file(path: Path) -> bool:
    is_saved_model = (path.parent / "config.json").is_file() and (path.parent / "model.safetensors").is_file()
    return bool(_RUN_FILES.fullmatch(path.name)) and (is_saved_model or (path.parent / "args.yaml").is_file())


def _is_input(path: Path, source: Path) -> bool:
    """Return True if `path` is the file `source`, or is data inside the folder `source`."""
    if not (path.exists() and source.exists()):
        return False
    is_result = path.suffix.lower() in _RESULT_SUFFIXES and not _LABEL_FILES.fullmatch(path.name)
    return path.samefile(source) or (path.is_relative_to(source) and not is_result)


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[object] = ()) -> None:
    """Refuse outputs that would overwrite a run's file, an input or each other, even through a symlink.

    `inputs` are files and data folders. Values that are not paths are ignored.
    """
    sources = [Path(source).expanduser().resolve() for source in inputs if isinstance(source, str | os.PathLike)]
    seen = set()
    for output in filter(None, outputs):
        target = output.resolve()
        if _is_run_file(output) or _is_run_file(target):
            raise UsageError(f"{output} is a file of a run or a saved model, which is never overwritten")
        if any(_is_input(target, source) for source in sources):
            raise UsageError(f"{output} is an input of this command, and would be overwritten")
        if target in seen:
            raise UsageError(f"{output} is given for two outputs, so one would be lost")
        seen.add(target)


def _leftover_files(folder: Path) -> list[Path]:
    """Return the files that a process wrote before it was killed inside `mark_incomplete`."""
    if not (folder / _INCOMPLETE_MARKER).exists():
        return []
    return [path for path in folder.iterdir() if _RUN_FILES.fullmatch(path.name)]


def check_new_folder(folder: Path, flag: str = "--output") -> None:
    """Refuse a folder for a new model if it is in use or cannot be written. The folder is not created."""
    if any("\ud800" <= character <= "\udfff" for character in str(folder)):
        raise UsageError(f"the name {str(folder)!a} is not UTF-8, so a model could not be loaded from it")
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise UsageError(f"{existing} exists, and is not a folder; choose another {flag}")
    if existing == folder:
        visible = {path for path in folder.iterdir() if not path.name.startswith(".")}
        if visible.difference(_leftover_files(folder)):
            raise UsageError(f"{folder} is not empty, and would be overwritten; choose another {flag}")
    _check_writable(existing)


@contextmanager
def lock_folder(folder: Path, activity: str) -> Iterator[None]:
    """Give this process sole use of a folder. The operating system releases the lock if the process is killed."""
    lock = FileLock(folder / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise UsageError(f"another process is {activity} in {folder}") from None
    except NotImplementedError:  # some clusters' file systems have no locks
        pass
    try:
        for leftover in (*folder.glob(".*.partial"), *_leftover_files(folder)):
            leftover.unlink()
        (folder / _INCOMPLETE_MARKER).unlink(missing_ok=True)
        yield
    finally:
        lock.release()


@contextmanager
def mark_incomplete(folder: Path) -> Iterator[None]:
    """Mark a locked folder while its files are written, so that it can be used again if the process is killed."""
    marker = folder / _INCOMPLETE_MARKER
    marker.touch()
    yield
    marker.unlink()


@contextmanager
def new_model_folder(folder: Path) -> Iterator[Path]:
    """Create and lock the folder of a new saved model. If the block does not finish, the folder stays free."""
    check_new_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with lock_folder(folder, "saving a model"):
        check_new_folder(folder)  # another process may have finished in the meantime
        with mark_incomplete(folder):
            yield folder
    (folder / ".lock").unlink(missing_ok=True)
