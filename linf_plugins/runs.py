"""The run folder's format."""

import csv
import json
import pickle
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import timm
import torch
import yaml
from safetensors import SafetensorError
from timm.models import save_for_hf
from torch import nn

from .errors import UsageError
from .files import atomic, write_text

FORMAT_VERSION = 1


def as_json(content: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    write_text(path, as_json(content))


def _versioned(path: Path, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UsageError(f"{path} was not written by linf: it has no format_version")
    if content["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {content['format_version']}; upgrade linf-plugins to read it")
    return content


@contextmanager
def _reading(path: Path) -> Iterator[bytes]:
    try:
        yield path.read_bytes()
    except (json.JSONDecodeError, UnicodeDecodeError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is truncated or damaged: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    with _reading(path) as content:
        return _versioned(path, json.loads(content))


def architecture_of(name: str) -> str:
    """The timm entry point behind a name, a tagged name or `local-dir:FOLDER`."""
    if not name.startswith("local-dir:"):
        return name.partition(".")[0]
    path = Path(name.removeprefix("local-dir:"), "config.json")
    with _reading(path) as content:
        config = json.loads(content)
    if not isinstance(config, dict) or "architecture" not in config:
        raise UsageError(f"{path} is not a timm config: it names no architecture")
    return config["architecture"]


def create_model(name: str, **kwargs: Any) -> Any:
    """`timm.create_model`, with errors that name the model."""
    architecture = architecture_of(name)
    if ":" not in architecture and not timm.is_model(architecture):
        raise UsageError(f"{name} is neither a run folder nor a timm model")
    if (path := kwargs.get("checkpoint_path")) and not Path(path).is_file():
        raise UsageError(f"the checkpoint {path} does not exist")
    try:
        return timm.create_model(name, **kwargs)
    except (EOFError, SafetensorError) as error:
        file = path or f"{name.removeprefix('local-dir:')}/model.safetensors"
        raise UsageError(f"{file} is truncated or damaged: {error}") from error
    except (AssertionError, RuntimeError, TypeError, pickle.UnpicklingError) as error:
        raise UsageError(f"cannot create {name}{f' from {path}' if path else ''}: {error}") from error


def has_fixed_size(name: str, **kwargs: Any) -> bool:
    """Only such models take `img_size`."""
    if ":" not in name and (config := timm.get_pretrained_cfg(name.partition(".")[0])):
        return config.fixed_input_size
    return create_model(name, **kwargs).pretrained_cfg["fixed_input_size"]


@dataclass(frozen=True)
class Run:
    """`args.yaml` is written first and `results.json` last, so they mark a run as started and as finished."""

    folder: Path

    @property
    def started(self) -> bool:
        return (self.folder / "args.yaml").is_file()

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

    def write_args(self, args: dict[str, Any]) -> None:
        write_text(self.folder / "args.yaml", yaml.safe_dump(args, allow_unicode=True, default_flow_style=None))

    def write_command(self, command: str) -> None:
        write_text(self.folder / "command.txt", command + "\n")

    def command(self) -> str:
        path = self.folder / "command.txt"
        return path.read_text("utf-8").strip() if path.exists() else "linf train --config args.yaml"

    def args(self) -> dict[str, Any]:
        with _reading(self.folder / "args.yaml") as content:
            args = yaml.safe_load(content)
        if not isinstance(args, dict) or "workers" not in args:  # the keys are sorted, and this is the last
            raise UsageError(f"{self.folder / 'args.yaml'} is truncated, or was not written by linf")
        return args

    def write_summary(self, rows: Sequence[dict[str, float]]) -> None:
        with atomic(self.folder / "summary.csv") as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
            writer.writeheader()
            writer.writerows(rows)

    def summary(self) -> list[dict[str, float]]:
        with (self.folder / "summary.csv").open(newline="", encoding="utf-8-sig") as file:
            try:
                return [
                    {key: float(value) for key, value in row.items() if value != ""} for row in csv.DictReader(file)
                ]
            except (TypeError, ValueError) as error:
                raise UsageError(f"{file.name} is truncated or has been edited: {error}") from error

    def write_checkpoint(self, state: dict[str, Any]) -> None:
        with atomic(self.checkpoint_path) as partial:
            torch.save({"format_version": FORMAT_VERSION, **state}, partial)

    def checkpoint(self) -> dict[str, Any] | None:
        if not self.checkpoint_path.exists():
            return None
        try:
            state = torch.load(self.checkpoint_path, "cpu", weights_only=True)
        except (EOFError, OSError, RuntimeError, pickle.UnpicklingError) as error:
            raise UsageError(f"{self.checkpoint_path} is truncated, damaged, or holds more than tensors") from error
        return _versioned(self.checkpoint_path, state)

    def write_model(self, model: nn.Module, data_config: dict[str, Any], names: Sequence[str] | None) -> None:
        with tempfile.TemporaryDirectory(dir=self.folder, prefix=".") as staging:
            model_config = {"label_names": list(names)} if names else {}
            save_for_hf(model, staging, model_config, safe_serialization=True, data_config=data_config)
            for name in ("model.safetensors", "config.json"):
                with atomic(self.folder / name) as partial:
                    Path(staging, name).replace(partial)

    def write_results(self, results: dict[str, Any]) -> None:
        write_json(self.folder / "results.json", results)

    def results(self) -> dict[str, Any]:
        return read_json(self.folder / "results.json")
