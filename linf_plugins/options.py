"""Dataclasses whose fields are at once flags, keywords and keys of a YAML file, and are checked in every role."""

from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from pathlib import Path
from typing import Any

import yaml

from .errors import UsageError
from .values import Parser, parsed, radius, suggestion, value_range

MAX_BYTES = 64 << 10


def flag(default: Any, parse: Parser, help: str, *aliases: str) -> Any:
    return field(default=default, metadata={"parse": parse, "help": help, "aliases": aliases})


def spelled(name: str) -> str:
    """A field's name as a flag."""
    return f"--{name.replace('_', '-')}"


def _checked(entry: Field, value: Any, name: str) -> Any:
    return None if value is None and entry.default is None else parsed(name, value, entry.metadata["parse"])


def field_name(key: Any) -> str:
    """Keys may have dashes or underscores."""
    return str(key).strip().lstrip("-").replace("-", "_")


@dataclass(frozen=True)
class Options:
    """Creating one converts its values, and raises UsageError for a bad one."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            object.__setattr__(self, entry.name, _checked(entry, getattr(self, entry.name), entry.name))

    @classmethod
    def parse(cls, values: Mapping[Any, Any], origin: str) -> dict[str, Any]:
        """Check and convert some of the fields. Errors name `origin`, the file or the call that gave them."""
        known, result = {entry.name: entry for entry in fields(cls)}, {}
        for key, value in values.items():
            name = field_name(key)
            if name not in known:
                raise UsageError(f"{origin}: unknown key {key!r}{suggestion(name, known)}")
            if name in result:
                raise UsageError(f"{origin}: {name} is set twice")
            result[name] = _checked(known[name], value, f"{origin}: {key}")
        return result


def domain_flag() -> Any:
    return flag((0.0, 1.0), value_range, "the least and greatest value of an input, or none; images lie in 0 to 1")


def check_radius(name: str, value: float | None, domain: Any) -> None:
    """In [0, 1], a radius above 1 was meant in other units. Elsewhere it may be anything."""
    if value is not None and domain is not None and list(domain) == [0, 1]:
        parsed(name, value, radius)


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{twice[0]} is set twice")
        return super().construct_mapping(node, deep)

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # a few lines of aliases can stand for gigabytes
            raise yaml.YAMLError("aliases are not supported")
        return super().compose_node(parent, index)


def read_yaml(path: Path) -> dict[Any, Any]:
    """A file of settings: a preset, or a run's `args.yaml`."""
    if path.stat().st_size > MAX_BYTES:
        raise UsageError(f"{path} is larger than the 64 KiB that a file of settings may have")
    try:
        content = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:  # a date such as 2026-13-01 is a ValueError
        raise UsageError(f"{path} is truncated, or is not valid YAML: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} must hold lines such as 'epochs: 8'")
    return content
