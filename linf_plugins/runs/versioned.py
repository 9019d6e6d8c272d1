"""JSON files, and the version of the format that they carry."""

import json
from pathlib import Path
from typing import Any

from ..utils import files
from ..utils.errors import UsageError

FORMAT_VERSION = 2


def as_json(content: dict[str, Any]) -> str:
    return json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2, allow_nan=False) + "\n"


def write_json(path: Path, content: dict[str, Any]) -> None:
    files.write_text(path, as_json(content))


def versioned(path: Path, content: Any) -> dict[str, Any]:
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UsageError(f"{path} was not written by linf: it has no format_version")
    if content["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{path} has format version {content['format_version']}; upgrade linf-plugins to read it")
    return content


def read_json(path: Path) -> dict[str, Any]:
    return versioned(path, files.read_json(path))
