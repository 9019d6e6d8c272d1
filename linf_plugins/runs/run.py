"""Read and write the files of a run folder, and reserve a folder for one process."""

import csv
import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from types import ModuleType

import torch
import yaml

from ..models.description import Json
from ..utils.errors import UsageError, as_usage_error
from ..utils.files import MAX_YAML_BYTES, as_csv, atomic, read_yaml, write_text
from ..utils.options import as_flag, field_name
from .formats import FORMAT_VERSION, check_version, migrate_args, read_json, write_json
from .outputs import check_new_folder, lock_folder
from .weights import read_checkpoint


@dataclass(frozen=True)
class Record:
    """The facts in `args.yaml` that are not settings. They ensure that a run resumes with what it started with."""

    in_python: Sequence[str] = ()
    """Which of `model`, `train_data` and `val_data` were passed as Python objects."""
    data_fingerprint: str | None = None
    plugins: Sequence[str] = ()
    """The plugin modules that the run needs. They are named in errors, and never imported."""
    requested: dict[str, object] = field(default_factory=dict)
    """The original values of settings that had to be adjusted to the data. `--resume` accepts them again."""
    plugin_digests: dict[str, str] = field(default_factory=dict)
    """The `source_digest` of each plugin that was imported. Runs of earlier releases have none."""
    processes: int | None = None
    """The number of training processes, which multiplies the batch size. Runs of earlier releases have none."""
    objects_digest: str | None = None
    """A hash of the module's layers and the dataset's transform, if objects were passed. It tells experiments apart."""


_digests: dict[str, tuple[object, str]] = {}
"""The spec and the digest of each module. Reloading a module gives it a new spec."""


def source_digest(module: ModuleType) -> str:
    """Return a hash of a module's source file, or of all those in a package.

    It is computed once for each import, because editing a file does not change the code that is running.
    """
    name = module.__name__
    if name not in _digests or _digests[name][0] is not module.__spec__:
        files = [file for folder in getattr(module, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
        digest = hashlib.sha256()
        for file in files or [Path(getattr(module, "__file__", None) or "")]:
            if file.is_file():
                digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
        _digests[name] = (module.__spec__, digest.hexdigest()[:12])
    return _digests[name][1]


def read_settings(path: Path) -> tuple[Json, Record | None]:
    """Return the settings in a YAML file, and the record if the file is a run's `args.yaml`."""
    settings = migrate_args(read_yaml(path))
    if "format_version" not in settings:
        return settings, None
    check_version(path, settings)
    del settings["format_version"]
    with as_usage_error(f"{path}: its record is damaged"):
        return settings, Record(**settings.pop("record", {}))


@dataclass(frozen=True)
class Run:
    """A run folder. `args.yaml` is written first and `results.json` last, so they mark it as started and finished."""

    folder: Path

    @property
    def started(self) -> bool:
        """Whether this package has started a run in the folder."""
        return (self.folder / "args.yaml").is_file() and not self.is_timm_run

    @property
    def is_timm_run(self) -> bool:
        """Whether timm's train.py wrote the folder. Its `args.yaml` has no `adversary`, which comes early in ours."""
        path = self.folder / "args.yaml"
        if not path.is_file() or (self.folder / "command.txt").exists() or self.finished:
            return False
        keys = read_yaml(path).keys()
        return "model" in keys and "adversary" not in keys

    @property
    def finished(self) -> bool:
        """Whether training and the final evaluation are complete."""
        return (self.folder / "results.json").is_file()

    @property
    def imported(self) -> bool:
        """Whether `linf import` created the run."""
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

    def write_args(self, settings: Json, record: Record) -> None:
        """Write `args.yaml`, or raise if it would be too large to read back."""
        args = json.loads(json.dumps({**settings, "format_version": FORMAT_VERSION, "record": asdict(record)}))
        text = yaml.safe_dump(args, allow_unicode=True, default_flow_style=None)
        if len(text.encode(errors="replace")) > MAX_YAML_BYTES:
            longest = max(settings, key=lambda key: len(str(settings[key])))
            raise UsageError(f"{as_flag(longest)} is too long: args.yaml may have at most {MAX_YAML_BYTES:,} bytes")
        write_text(self.folder / "args.yaml", text)

    def write_command(self, command: str) -> None:
        write_text(self.folder / "command.txt", command + "\n")

    def command(self) -> str:
        """Return the command that started the run."""
        path = self.folder / "command.txt"
        return path.read_text("utf-8").strip() if path.exists() else "linf train --config args.yaml"

    def args(self) -> Json:
        """Return the run's settings."""
        args = read_settings(self.folder / "args.yaml")[0]
        if self.is_timm_run:
            return {
                "data_dir": args.get("data"),
                **{key: value for key, value in args.items() if value not in (None, "")},
            }
        if "workers" not in map(field_name, args):  # the keys are sorted, and this is the last that every run has
            raise UsageError(f"{self.folder / 'args.yaml'} is truncated, or was not written by linf")
        return args

    def record(self) -> Record:
        return read_settings(self.folder / "args.yaml")[1] or Record()

    def write_summary(self, rows: Sequence[dict[str, float]]) -> None:
        write_text(self.folder / "summary.csv", as_csv(rows))

    def summary(self) -> list[dict[str, float]]:
        """Return the rows of `summary.csv`, one for each epoch."""
        with (self.folder / "summary.csv").open(newline="", encoding="utf-8-sig") as file:
            try:
                return [
                    {key: float(value) for key, value in row.items() if value != ""} for row in csv.DictReader(file)
                ]
            except (TypeError, ValueError) as error:
                raise UsageError(f"{file.name} is truncated or has been edited: {error}") from error

    def write_checkpoint(self, state: Json, path: Path | None = None) -> None:
        with atomic(path or self.checkpoint_path) as partial, partial.open("wb") as file:
            try:
                torch.save({"format_version": FORMAT_VERSION, **state}, file)
            except RuntimeError as error:  # torch wraps a failed write in this
                raise (error.__context__ if isinstance(error.__context__, OSError) else OSError(error)) from error

    def checkpoint(self) -> Json | None:
        """Return the content of `last.pth.tar`, or None if there is none yet."""
        path = self.checkpoint_path
        return check_version(path, read_checkpoint(path)) if path.exists() else None

    def write_results(self, results: Json) -> None:
        write_json(self.folder / "results.json", results)

    def results(self) -> Json:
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


def check_unused(run: Run) -> None:
    """Raise if a new run would overwrite something, or could not be written or read back. Nothing is created."""
    if run.finished:
        raise UsageError(f"{run.folder} holds a finished run, which is never overwritten; choose another --experiment")
    if run.started:
        raise UsageError(f"{run.folder} holds an unfinished run; add --resume, or choose another --experiment")
    check_new_folder(run.folder, "--experiment")


@contextmanager
def lock_run(run: Run) -> Iterator[None]:
    """Prevent other processes from training in the run's folder."""
    try:
        with lock_folder(run.folder, "training"):
            yield
    finally:
        if run.finished:  # a finished run is never trained again, so its lock file can be removed
            (run.folder / ".lock").unlink(missing_ok=True)


@contextmanager
def claim(output: Path, experiment: str | None, model: str) -> Iterator[Run]:
    """Create and lock the folder of a new run. If several processes ask for one name, all but one get an error.

    The folder stays free until `args.yaml` is written.
    """
    run = Run(output / experiment if experiment else new_folder(output, f"%Y%m%d-%H%M%S-{model}"))
    check_unused(run)
    run.folder.mkdir(parents=True, exist_ok=True)
    with lock_run(run):
        check_unused(run)
        yield run
