"""ImageNet's flat `val/`, and the label file that Kaggle ships beside it."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from ...utils.errors import UsageError
from ...utils.files import read_text

SOLUTION = "LOC_val_solution.csv"
SPLITS = Path("ILSVRC", "Data", "CLS-LOC")
"""Where Kaggle's download has `train/` and `val/`."""
_MEBIBYTES = 16


def solution_for(folder: Path) -> Path | None:
    """It lies in the folder, beside it, or at the top of Kaggle's download."""
    if folder.name.lower().startswith(("test", "train")):
        return None
    folder = folder.absolute()
    places = [folder, *folder.parents[: len(SPLITS.parts) + 1]]
    return next((place / SOLUTION for place in places if (place / SOLUTION).is_file()), None)


def _labels(solution: Path) -> dict[str, str]:
    """A row's prediction is a WordNet id and a box, for each object."""
    labels: dict[str, str] = {}
    lines = read_text(solution, _MEBIBYTES).lower().splitlines()
    header = re.fullmatch(r'"?imageid"?([,;\t]) ?"?predictionstring"?\1*', lines[0].strip() if lines else "")
    if not header:
        raise UsageError(f"{solution} has no header with the columns ImageId and PredictionString in its first line")
    for line, cells in enumerate(csv.reader(lines[1:], delimiter=header[1]), 2):
        if not "".join(cells).strip():
            continue
        image, words = cells[0].strip(), " ".join(cells[1:]).split()
        classes = {word for word in words if re.fullmatch(r"n\d{8}", word)}
        if not image or len(classes) != 1:
            raise UsageError(f"{solution}, line {line}: expected an image's name, and one class such as n01440764")
        (label,) = classes
        if labels.setdefault(Path(image).stem.lower(), label) != label:
            raise UsageError(f"{solution}, line {line}: {image} has a second class")
    return labels


def sorted_into_classes(images: Iterable[str], solution: Path) -> dict[str, list[str]]:
    """Every image needs a row. A row needs no image, so a part of the set can be read."""
    labels = _labels(solution)
    classes: dict[str, list[str]] = {}
    for image in images:
        if not (label := labels.get(Path(image).stem.lower())):
            raise UsageError(f"{solution} is truncated, or is for other images: it has no row for {image}")
        classes.setdefault(label, []).append(image)
    return dict(sorted(classes.items()))
