"""Run folders, saved models, and their file formats."""

from .formats import FORMAT_VERSION, as_json, read_json, write_json
from .outputs import check_new_folder, check_outputs, new_model_folder, output_file
from .run import Record, Run, check_unused, claim, lock_run, new_folder

__all__ = [
    "FORMAT_VERSION",
    "Record",
    "Run",
    "as_json",
    "check_new_folder",
    "check_outputs",
    "check_unused",
    "claim",
    "lock_run",
    "new_folder",
    "new_model_folder",
    "output_file",
    "read_json",
    "write_json",
]
