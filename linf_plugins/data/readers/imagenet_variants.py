"""Test sets for ImageNet models whose labels are not one class folder for each class: ReaL and ObjectNet."""

import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from ...utils.errors import UsageError
from ...utils.files import read_json
from ..images import Picture, as_pillow
from ..split import Split
from . import folders

CLASSES = 1000
_VALIDATION_IMAGE = re.compile(r"ILSVRC2012_val_(\d{8})\b", re.IGNORECASE)
_BORDER = 2
"""ObjectNet's images have a red frame, so that nobody trains on them by accident."""


def read_real(root: Path) -> tuple[Split, list[list[int]]]:
    """ImageNet's validation images, in any folders. An image's label is its place in the list of accepted classes.

    The lists are those of `real.json` in `root`, or else timm's copy. Images with an empty list are left out.
    """
    own = root / "real.json"
    path = own if own.is_file() else resources.files("timm.data") / "_info" / "imagenet_real_labels.json"
    accepted = read_json(path, list)
    if not all(isinstance(entry, list) and all(n in range(CLASSES) for n in entry) for entry in accepted):
        raise UsageError(f"{path} must hold a list of ImageNet class numbers for each image")
    inner = next((folder for folder in folders.subfolders(root) if folder.name.lower() in ("val", "validation")), root)
    matches = ((file, _VALIDATION_IMAGE.match(Path(file).name)) for file in folders.images_under(inner))
    numbered = {int(match[1]) - 1: file for file, match in matches if match}
    if not numbered:
        raise UsageError(f"{inner} has no image named like ILSVRC2012_val_00000001.JPEG, which ReaL's labels go by")
    if unlisted := [file for n, file in numbered.items() if not 0 <= n < len(accepted)]:
        raise UsageError(f"{path} has {len(accepted):,} entries, and none for {unlisted[0]}")
    labelled = [n for n in sorted(numbered) if accepted[n]]
    if not labelled:
        raise UsageError(f"ReaL has no label for any image in {root}")
    return Split(folders.FileImages([numbered[n] for n in labelled], np.array(labelled))), accepted


@dataclass(frozen=True)
class _WithoutBorder(folders.FileImages):
    def __getitem__(self, index: int) -> tuple[Picture, int]:
        picture, label = super().__getitem__(index)
        image = as_pillow(picture)
        return image.crop((_BORDER, _BORDER, image.width - _BORDER, image.height - _BORDER)), label


def _objectnet_classes(mappings: Path) -> dict[str, list[int]]:
    """For each folder that has any, its ImageNet classes."""
    labels = read_json(mappings / "folder_to_objectnet_label.json", dict)
    pairs = read_json(mappings / "objectnet_to_imagenet_1k.json", dict)
    lines = (mappings / "imagenet_to_label_2012_v2").read_text("utf-8-sig", "replace").splitlines()
    line_of_class = read_json(mappings / "pytorch_to_imagenet_2012_id.json", dict)
    try:
        numbers = {lines[line].strip(): int(number) for number, line in line_of_class.items()}
        names = {folder: pairs[label].split(";") for folder, label in labels.items() if label in pairs}
        return {folder: [numbers[name.strip()] for name in names[folder]] for folder in sorted(names)}
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"the files in {mappings} do not agree with each other, at {error}") from error


def read_objectnet(root: Path) -> tuple[Split, list[list[int]]]:
    """The images of the classes that ImageNet shares, and for each of those classes its ImageNet classes."""
    if not (root / "images").is_dir() or not (root / "mappings").is_dir():
        raise UsageError(f"{root} must hold ObjectNet's folders images/ and mappings/")
    classes = _objectnet_classes(root / "mappings")
    found = [root / "images" / name for name in classes]
    files = _WithoutBorder.from_classes(
        [list(folders.images_under(folder)) if folder.is_dir() else [] for folder in found]
    )
    if not files:
        raise UsageError(f"{root / 'images'} has no image of a class that ImageNet shares")
    return Split(files), list(classes.values())
