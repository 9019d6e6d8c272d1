"""The files of a run."""

import csv
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import yaml

from ..utils.errors import UsageError, refusals_of
from ..utils.files import as_csv, atomic, read_yaml, write_text
from ..utils.options import field_name
from .migrations import migrated_args
from .versioned import FORMAT_VERSION, read_json, versioned, write_json
from .weights import read_checkpoint


@dataclass(frozen=True)
class Record:
    """What `args.yaml` holds besides the settings, so that a run goes on only with what it started with."""

    in_python: Sequence[str] = ()
    """Which of `model`, `train_data` and `val_data` were given as objects."""
    data_fingerprint: str | None = None


def read_settings(path: Path) -> tuple[dict[str, Any], Record | None]:
    """A file of settings, and its record if it is a run's `args.yaml`."""
    settings = migrated_args(read_yaml(path))
    if "format_version" not in settings:
        return settings, None
    del versioned(path, settings)["format_version"]
    with refusals_of(f"{path}: its record is damaged"):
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
