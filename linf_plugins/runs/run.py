"""The files of a run folder, and the lock that gives one process the folder."""

import csv
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
import yaml
from filelock import FileLock, Timeout

from ..utils.errors import UsageError, as_usage_error
from ..utils.files import as_csv, atomic, read_yaml, write_text
from ..utils.options import field_name
from .formats import FORMAT_VERSION, migrated_args, read_json, versioned, write_json
from .weights import read_checkpoint


@dataclass(frozen=True)
class Record:
    """What `args.yaml` holds besides the settings, so that a run goes on only with what it started with."""

    in_python: Sequence[str] = ()
    """Which of `model`, `train_data` and `val_data` were given as objects."""
    data_fingerprint: str | None = None
    plugins: Sequence[str] = ()
    requested: dict[str, object] = field(default_factory=dict)
    """The original values of settings that had to be adjusted to the data. `--resume` accepts them again."""


def read_settings(path: Path) -> tuple[dict[str, Any], Record | None]:
    """A file of settings, and its record if it is a run's `args.yaml`."""
    settings = migrated_args(read_yaml(path))
    if "format_version" not in settings:
        return settings, None
    del versioned(path, settings)["format_version"]
    settings.setdefault("holdout_by", "position")  # earlier releases knew no other way
    with as_usage_error(f"{path}: its record is damaged"):
        return settings, Record(**settings.pop("record", {}))


@dataclass(frozen=True)
class Run:
    """`args.yaml` is written first and `results.json` last, so they mark a run as started and as finished."""

    folder: Path

    @property
    def started(self) -> bool:
        return (self.folder / "args.yaml").is_file() and not self.is_timms

    @property
    def is_timms(self) -> bool:
        """timm's train.py writes an `args.yaml` too. Ours starts with keys that timm does not have."""
        path = self.folder / "args.yaml"
        if not path.is_file() or (self.folder / "command.txt").exists() or self.finished:
            return False
        keys = read_yaml(path).keys()
        return "model" in keys and "adversary" not in keys

    @property
    def finished(self) -> bool:
        return (self.folder / "results.json").is_file()

    @property
    def imported(self) -> bool:
        return self.finished and "imported_from" in self.results()

    @property
    def model_path(self) -> Path:
        return self.folder / "model.safetensors"

    @property
    def checkpoint_path(self) -> Path:
        return self.folder / "last.pth.tar"

    @property
    def best_path(self) -> Path:
        return self.folder / "model_best.pth.tar"

    def epoch_path(self, epoch: int) -> Path:
        return self.folder / f"checkpoint-{epoch}.pth.tar"

    def write_args(self, settings: dict[str, Any], record: Record) -> None:
        args = json.loads(json.dumps({**settings, "format_version": FORMAT_VERSION, "record": asdict(record)}))
        write_text(self.folder / "args.yaml", yaml.safe_dump(args, allow_unicode=True, default_flow_style=None))

    def write_command(self, command: str) -> None:
        write_text(self.folder / "command.txt", command + "\n")

    def command(self) -> str:
        path = self.folder / "command.txt"
        return path.read_text("utf-8").strip() if path.exists() else "linf train --config args.yaml"

    def args(self) -> dict[str, Any]:
        """The run's settings."""
        args = read_settings(self.folder / "args.yaml")[0]
        if self.is_timms:
            return {
                "data_dir": args.get("data"),
                **{key: value for key, value in args.items() if value not in (None, "")},
            }
        if "workers" not in map(field_name, args):  # the keys are sorted, and this is the last
            raise UsageError(f"{self.folder / 'args.yaml'} is truncated, or was not written by linf")
        return args

    def record(self) -> Record:
        return read_settings(self.folder / "args.yaml")[1] or Record()

    def write_summary(self, rows: Sequence[dict[str, float]]) -> None:
        write_text(self.folder / "summary.csv", as_csv(rows))

    def summary(self) -> list[dict[str, float]]:
        with (self.folder / "summary.csv").open(newline="", encoding="utf-8-sig") as file:
            try:
                return [
                    {key: float(value) for key, value in row.items() if value != ""} for row in csv.DictReader(file)
                ]
            except (TypeError, ValueError) as error:
                raise UsageError(f"{file.name} is truncated or has been edited: {error}") from error

    def write_checkpoint(self, state: dict[str, Any], path: Path | None = None) -> None:
        with atomic(path or self.checkpoint_path) as partial, partial.open("wb") as file:
            try:
                torch.save({"format_version": FORMAT_VERSION, **state}, file)
            except RuntimeError as error:  # what torch makes of a failed write
                raise (error.__context__ if isinstance(error.__context__, OSError) else OSError(error)) from error

    def checkpoint(self) -> dict[str, Any] | None:
        path = self.checkpoint_path
        return versioned(path, read_checkpoint(path)) if path.exists() else None

    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.folder / "results.json", results)

    def results(self) -> dict[str, Any]:
        return read_json(self.folder / "results.json")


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
def lock_run(run: Run) -> Iterator[None]:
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
    with lock_run(run):
        check_free(run)
        yield run
