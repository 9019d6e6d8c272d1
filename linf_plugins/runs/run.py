"""The files of a run."""

import csv
import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import nn

from ..errors import UsageError
from ..files import atomic, write_text
from ..options import field_name, read_yaml
from .model_card import write_model_card
from .record import Record
from .saved_model import write_model
from .versioned import FORMAT_VERSION, read_json, versioned, write_json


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
    def model_name(self) -> str:
        return f"local-dir:{self.folder}"

    @property
    def checkpoint_path(self) -> Path:
        return self.folder / "last.pth.tar"

    @property
    def best_path(self) -> Path:
        return self.folder / "model_best.pth.tar"

    def epoch_path(self, epoch: int) -> Path:
        return self.folder / f"checkpoint-{epoch}.pth.tar"

    def write_args(self, args: dict[str, Any]) -> None:
        write_text(self.folder / "args.yaml", yaml.safe_dump(args, allow_unicode=True, default_flow_style=None))

    def write_command(self, command: str) -> None:
        write_text(self.folder / "command.txt", command + "\n")

    def command(self) -> str:
        path = self.folder / "command.txt"
        return path.read_text("utf-8").strip() if path.exists() else "linf train --config args.yaml"

    def args(self) -> dict[str, Any]:
        """As they stand in the file, for training to parse. Other rooms use `record`."""
        args = read_yaml(self.folder / "args.yaml")
        if "workers" not in map(field_name, args):  # the keys are sorted, and this is the last
            raise UsageError(f"{self.folder / 'args.yaml'} is truncated, or was not written by linf")
        return args

    def record(self) -> Record:
        return Record.of(self.args(), str(self.folder / "args.yaml"))

    def write_summary(self, rows: Sequence[dict[str, float]]) -> None:
        writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
        write_text(self.folder / "summary.csv", text.getvalue())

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
        if not self.checkpoint_path.exists():
            return None
        try:
            state = torch.load(self.checkpoint_path, "cpu", weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise UsageError(f"{self.checkpoint_path} is truncated, damaged, or holds more than tensors") from error
        return versioned(self.checkpoint_path, state)

    def write_model(
        self, model: nn.Module, data_config: dict[str, Any], names: Sequence[str] | None, record: Record | None = None
    ) -> None:
        write_model(self.folder, model, data_config, names, record or self.record())

    def write_results(self, results: dict[str, Any]) -> None:
        """With the model card, which repeats them."""
        write_model_card(self.folder, results)
        write_json(self.folder / "results.json", results)

    def results(self) -> dict[str, Any]:
        return read_json(self.folder / "results.json")
