"""Reading small files with errors that name them, and writing files all at once or not at all."""

import csv
import glob
import io
import json
import os
import re
import secrets
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from .errors import UsageError

MAX_YAML_BYTES = 64 << 10


def cache_folder(name: str) -> Path:
    """A folder under the user's cache folder. It need not exist yet, and may not be writable."""
    home = os.path.expanduser("~")  # noqa: PTH111, as Path.home() raises for a user with no home
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("/", home, ".cache"), "linf_plugins", name)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Write to the path that this yields. `path` then changes all at once, or not at all. An OSError names it."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):  # a killed process's too
                leftover.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Bytes of a file name that are not UTF-8 are written as escapes."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run some text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r]|\s*[-=+@]", cell) else cell


def as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """A column for every key of any row."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    writer = csv.writer(text := io.StringIO())
    writer.writerow(map(_as_text, columns))
    writer.writerows([_as_text(row.get(key)) for key in columns] for row in rows)
    return text.getvalue()


def check_size(path: Path, mebibytes: int) -> None:
    if path.stat().st_size > mebibytes << 20:
        raise UsageError(f"{path} is larger than the {mebibytes} MiB that such a file may have")


def read_text(path: Path, mebibytes: int) -> str:
    check_size(path, mebibytes)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not in UTF-8; save it so ({error})") from error


def read_json(path: Any, kind: type = dict) -> Any:
    try:
        content = json.loads(path.read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is truncated, or is not JSON: {error}") from error
    if not isinstance(content, kind):
        raise UsageError(f"{path} must hold a JSON {'list' if kind is list else 'object'}")
    return content


def read_yaml(path: Path) -> dict[Any, Any]:
    """A file of settings: a preset, or a run's `args.yaml`."""
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UsageError(f"{path} is larger than the 64 KiB that a file of settings may have")
    text = path.read_bytes()
    try:
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):  # a few can stand for gigabytes
            raise yaml.YAMLError("aliases are not supported")
        content = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # a date such as 2026-13-01 is a ValueError
        raise UsageError(f"{path} is truncated, or is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold lines such as 'epochs: 8'")
    for key, count in Counter(str(key.value) for key, _ in getattr(yaml.compose(text), "value", ())).items():
        if count > 1:  # PyYAML would keep the last
            raise UsageError(f"{path}: {key} is set twice")
    return content
