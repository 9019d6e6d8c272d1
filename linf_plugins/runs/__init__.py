"""The run folder's format, and its one reader."""

from ..files import atomic, write_text
from .claim import claim, held, new_folder
from .creation import architecture_of, create_model, has_fixed_size
from .record import Record
from .run import Run
from .versioned import FORMAT_VERSION, as_json, read_json, write_json

__all__ = [
    "FORMAT_VERSION",
    "Record",
    "Run",
    "architecture_of",
    "as_json",
    "atomic",
    "claim",
    "create_model",
    "has_fixed_size",
    "held",
    "new_folder",
    "read_json",
    "write_json",
    "write_text",
]
