"""The run folder, saved models, and their formats."""

from .claim import check_free, claim, held, new_folder
from .outputs import check_outputs, output_file
from .run import Record, Run
from .versioned import FORMAT_VERSION, as_json, read_json, write_json

__all__ = [
    "FORMAT_VERSION",
    "Record",
    "Run",
    "as_json",
    "check_free",
    "check_outputs",
    "claim",
    "held",
    "new_folder",
    "output_file",
    "read_json",
    "write_json",
]
