"""Read small files with errors that name them, and write files atomically."""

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
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, cast

import yaml

from .errors import UsageError

MAX_YAML_BYTES = 4 << 20
"""Large enough for a run that stores a mean and a standard deviation for each of many features."""
_MAX_YAML_DEPTH = 50
_YamlLoader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # PyYAML may be built without the much faster libyaml.


def cache_folder(name: str) -> Path:
    """Return a folder inside the user's cache folder. It may not exist yet, and may not be writable."""
    home = os.path.expanduser("~")  # noqa: PTH111, as Path.home() raises for a user with no home
    return Path(os.environ.get("XDG_CACHE_HOME") or Path("/", home, ".cache"), "linf_plugins", name)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and move it to `path` on success. An `OSError` names `path`."""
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
            # This also removes the temporary files of a process that was killed while writing.
            for leftover in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
                leftover.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Write a binary file atomically."""
    with atomic(path) as partial:
        partial.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically. Undecodable bytes, as in some file names, are written as escapes."""
    write_bytes(path, text.encode("utf-8", "backslashreplace"))


def _escape_formula(cell: object) -> object:
    """Prefix an apostrophe to text that a spreadsheet would otherwise evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"[\t\r]|\s*[-=+@]", cell) else cell


def as_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """Format rows as CSV, with a column for every key that occurs in any row."""
    columns = list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_escape_formula, columns))
    writer.writerows([_escape_formula(row.get(key)) for key in columns] for row in rows)
    return text.getvalue()


def check_size(path: Path, mebibytes: int) -> None:
    """Raise `UsageError` if a file is larger than the given size."""
    if path.stat().st_size > mebibytes << 20:
        raise UsageError(f"{path} is larger than the {mebibytes} MiB that such a file may have")


def read_text(path: Path, mebibytes: int) -> str:
    """Return the contents of a UTF-8 file that is at most the given size."""
    check_size(path, mebibytes)
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not in UTF-8; save it with that encoding ({error})") from error


def read_json(path: Path | Traversable, kind: type = dict) -> Any:
    """Return the contents of a JSON file, whose top-level value must have the type `kind`."""
    try:
        content = json.loads(path.read_bytes())
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is truncated, or is not JSON: {error}") from error
    if not isinstance(content, kind):
        raise UsageError(f"{path} must hold a JSON {'list' if kind is list else 'object'}")
    return content


def _check_yaml_structure(text: bytes) -> None:
    """Reject aliases, which can expand to gigabytes, and deep nesting, which overflows libyaml's stack."""
    depth = 0
    for event in yaml.parse(text, _YamlLoader):
        if isinstance(event, yaml.AliasEvent):
            raise yaml.YAMLError("aliases are not supported")
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_YAML_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {_MAX_YAML_DEPTH} levels deep")


def read_yaml(path: Path) -> dict[Any, Any]:
    """Return the settings in a YAML file, such as a preset or a run's `args.yaml`."""
    check_size(path, MAX_YAML_BYTES >> 20)
    text = path.read_bytes()
    try:
        _check_yaml_structure(text)
        content = yaml.load(text, _YamlLoader)
    except (yaml.YAMLError, ValueError) as error:  # A date such as 2026-13-01 raises ValueError.
        raise UsageError(f"{path} is truncated, or is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold lines such as 'epochs: 8'")
    entries = cast(yaml.MappingNode, yaml.compose(text, _YamlLoader)).value
    for key, count in Counter(str(key.value) for key, _ in entries).items():
        if count > 1:  # PyYAML would silently keep the last value.
            raise UsageError(f"{path}: {key} is set twice")
    return content
