"""Config classes: frozen dataclasses whose fields are command-line flags, Python keywords and YAML keys at once."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, Self

from .errors import UsageError
from .values import Parser, did_you_mean, parse_value, radius

Values = dict[str, Any]
"""Settings by field name. The type of each value is that of its field."""

COMPONENT_FLAGS = ("model", "method", "adversary", "loss", "relaxation")
"""Each of these selects a component that has further settings of its own, so they describe a run best."""


def flag(default: object, parse: Parser, help: str, *aliases: str, needs: str | None = None) -> Any:
    """Define a setting, as a field of an `Options` class.

    Args:
        default: The default value. If it is None, the setting is optional.
        parse: Validates and converts a value; see `values.py`.
        help: The text of `--help`.
        *aliases: Other spellings of the flag, such as "-b".
        needs: The condition under which the setting has an effect. "amp" requires that setting to be on,
            "mixup|cutmix" requires either, and "loss=hinge|scaled" requires one of those values.
    """
    return field(default=default, metadata={"parse": parse, "help": help, "aliases": aliases, "needs": needs})


def as_flag(name: str) -> str:
    """Return the command-line spelling of a field's name."""
    return f"--{name.replace('_', '-')}"


def field_name(key: object) -> str:
    """Return the field's name for a key, which may be written with dashes or underscores."""
    return str(key).strip().lstrip("-").replace("-", "_")


def _parse_field(entry: Field, value: object, name: str) -> object:
    if value is None and entry.default is None:
        return None
    return parse_value(name, value, entry.metadata["parse"])


def parse_settings(known: Mapping[str, Field], values: Mapping[str, object], origin: str) -> Values:
    """Validate and convert settings. Error messages name `origin`, the file or function that received them."""
    parsed: Values = {}
    for key, value in values.items():
        name = field_name(key)
        if name not in known:
            raise UsageError(f"{origin}: unknown key {key!r}{did_you_mean(name, known)}")
        if name in parsed:
            raise UsageError(f"{origin}: {name} is set twice")
        parsed[name] = _parse_field(known[name], value, f"{origin}: {key}")
    return parsed


def check_needs(known: Mapping[str, Field], typed: Collection[str], values: Mapping[str, object]) -> None:
    """Raise if a setting that the user wrote has no effect. Repeating a default is always allowed."""
    for name in typed:
        needs = known[name].metadata["needs"]
        if not needs or values[name] == known[name].default:
            continue
        required, _, choices = needs.partition("=")
        if choices and values.get(required) not in choices.split("|"):
            raise UsageError(
                f"{as_flag(name)} applies only with {as_flag(required)} {choices}, "
                f"but {as_flag(required)} is {values.get(required)}"
            )
        alternatives = required.split("|")
        if not any(values.get(each) for each in alternatives):
            raise UsageError(f"{as_flag(name)} has no effect without {' or '.join(map(as_flag, alternatives))}")


@dataclass(frozen=True)
class Options:
    """The base of all config classes. The constructor converts the values, and raises UsageError for an invalid one."""

    def __post_init__(self) -> None:
        for entry in fields(self):
            object.__setattr__(self, entry.name, _parse_field(entry, getattr(self, entry.name), entry.name))

    @classmethod
    def flags(cls) -> dict[str, Field]:
        """Return the fields by name."""
        return {entry.name: entry for entry in fields(cls)}

    @classmethod
    def from_keywords(cls, values: Mapping[str, object], origin: str) -> Self:
        """Create a config from a user's keywords. Unknown keywords, and those that have no effect, are refused."""
        typed = parse_settings(cls.flags(), values, origin)
        options = cls(**typed)
        check_needs(cls.flags(), typed, vars(options))
        return options

    @classmethod
    def from_mapping(cls, values: Mapping[str, object]) -> Self:
        """Create a config from the values that are fields of this class, and ignore the others."""
        return cls(**{name: values[name] for name in cls.flags() if name in values})


def check_radius(name: str, value: float | None, domain: Sequence[float] | None) -> None:
    """Raise if the domain is [0, 1] and the radius exceeds 1, which suggests that it is in 0–255 units."""
    if value is not None and domain is not None and list(domain) == [0, 1]:
        parse_value(name, value, radius)
