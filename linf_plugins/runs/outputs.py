"""The one guard between a file that a command is asked to write, and the files that must not be lost."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..utils.errors import UsageError
from ..utils.values import is_path, string

_OF_A_RUN = re.compile(
    r"args\.yaml|command\.txt|summary\.csv|(config|results)\.json|model\.safetensors|README\.md|report\.html"
    r"|(last|model_best|checkpoint-\d+)\.pth\.tar|wandb-id\.txt",
    re.IGNORECASE,
)
_OF_RESULTS = (".csv", ".json", ".html", ".md", ".tex", ".onnx", ".pdf", ".svg")
"""No reader takes such a file for data just because it lies in the data's folder, but for those of `_LABELS`."""
_LABELS = re.compile(r"LOC_val_solution\.csv|real\.json|.*(objectnet|imagenet).*\.json", re.IGNORECASE)


def output_file(value: Any) -> Path:
    """Checked before the work starts, so that a typo loses no results."""
    path = Path(string(value)).expanduser()
    if path.is_dir():
        raise UsageError("that is a folder")
    if not path.parent.is_dir():
        raise UsageError(f"the folder {path.parent} does not exist")
    return path


def _is_a_runs_own(path: Path) -> bool:
    is_saved_model = (path.parent / "config.json").is_file() and (path.parent / "model.safetensors").is_file()
    return bool(_OF_A_RUN.fullmatch(path.name)) and (is_saved_model or (path.parent / "args.yaml").is_file())


def _is_data_in(path: Path, folder: Path) -> bool:
    is_result = path.suffix.lower() in _OF_RESULTS and not _LABELS.fullmatch(path.name)
    return path.exists() and path.is_relative_to(folder) and not is_result


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Any] = ()) -> None:
    """Refuse to write over a run's own file, an input or another output, through links too.

    `inputs` are files and data folders. Whatever is no path is passed over.
    """
    sources = [Path(source).expanduser().resolve() for source in inputs if is_path(source)]
    seen = set()
    for output in filter(None, outputs):
        real = output.resolve()
        if _is_a_runs_own(output) or _is_a_runs_own(real):
            raise UsageError(f"{output} is a file of a run or a saved model, which is never overwritten")
        for source in sources:
            is_same = real.exists() and source.exists() and real.samefile(source)
            if is_same or _is_data_in(real, source):
                raise UsageError(f"{output} is an input of this command, and would be overwritten")
        if real in seen:
            raise UsageError(f"{output} is given for two outputs, so one would be lost")
        seen.add(real)
