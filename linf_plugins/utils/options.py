"""Dataclasses whose fields are at once flags, keywords and keys of a YAML file, and are checked in every role."""

from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self

from .errors import UsageError
from .values import Parser, did_you_mean, parse_value, radius


def flag(default: Any, parse: Parser, help: str, *aliases: str, needs: str | None = None) -> Any:
    """A setting. One that is for an optional part of a run `needs` it: "amp", "mixup|cutmix" or "loss=hinge|scaled"."""
    return field(default=default, metadata={"parse": parse, "help": help, "aliases": aliases, "needs": needs})


def as_flag(name: str) -> str:
    """A field's name as a flag."""
    return f"--{name.replace('_', '-')}"


def field_name(key: Any) -> str:
    """Keys may have dashes or underscores."""
    return str(key).strip().lstrip("-").replace("-", "_")


def _checked(entry: Field, value: Any, name: str) -> Any:
    return None if value is None and entry.default is None else parse_value(name, value, entry.metadata["parse"])


def parse_settings(known: Mapping[str, Field], values: Mapping[Any, Any], origin: str) -> dict[str, Any]:
    """Check and convert some settings. Errors name `origin`, the file or the call that gave them."""
    result = {}
    for key, value in values.items():
        name = field_name(key)
        if name not in known:
            raise UsageError(f"{origin}: unknown key {key!r}{did_you_mean(name, known)}")
        if name in result:
            raise UsageError(f"{origin}: {name} is set twice")
        result[name] = _checked(known[name], value, f"{origin}: {key}")
    return result


def check_needs(known: Mapping[str, Field], typed: Collection[str], values: Mapping[str, Any]) -> None:
    """Refuse a typed setting that is for a part which the run does not have, unless it only repeats the default."""
    for name in typed:
        if not (needs := known[name].metadata["needs"]) or values[name] == known[name].default:
            continue
        owner, _, choices = needs.partition("=")
        if choices and values.get(owner) not in choices.split("|"):
            raise UsageError(f"{as_flag(name)} is for {as_flag(owner)} {choices}, and here that is {values.get(owner)}")
        if not any(values.get(each) for each in owner.split("|")):
            raise UsageError(f"{as_flag(name)} is for {' or '.join(map(as_flag, owner.split('|')))}, which is not on")


@dataclass(frozen=True)
class Options:
    """Creating one converts its values, and raises UsageError for a bad one."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            object.__setattr__(self, entry.name, _checked(entry, getattr(self, entry.name), entry.name))

    @classmethod
    def flags(cls) -> dict[str, Field]:
        return {entry.name: entry for entry in fields(cls)}

    @classmethod
    def from_keywords(cls, values: Mapping[Any, Any], origin: str) -> Self:
        """From what a user typed, all of which must have a use."""
        typed = parse_settings(cls.flags(), values, origin)
        options = cls(**typed)
        check_needs(cls.flags(), typed, vars(options))
        return options

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """From those of the values that are this class's."""
        return cls(**{name: values[name] for name in cls.flags() if name in values})


def check_radius(name: str, value: float | None, domain: Any) -> None:
    """In [0, 1], a radius above 1 was meant in other units. Elsewhere it may be anything."""
    if value is not None and domain is not None and list(domain) == [0, 1]:
        parse_value(name, value, radius)
