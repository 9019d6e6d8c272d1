"""Read ImageNet-ReaL and ObjectNet, two test sets in which an image may count for several ImageNet classes."""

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
"""The width of the red frame that ObjectNet adds to its images, so that nobody trains on them by accident."""


def _numbered_validation_images(folder: Path) -> dict[int, str]:
    matches = {file: _VALIDATION_IMAGE.match(Path(file).name) for file in folders.images_under(folder)}
    files = {int(match[1]) - 1: file for file, match in matches.items() if match}
    if not files:
        raise UsageError(f"{folder} has no image named like ILSVRC2012_val_00000001.JPEG, as ReaL's labels require")
    return files


def read_real(root: Path) -> tuple[Split, list[list[int]]]:
    """Return ImageNet's validation images, and the accepted classes of each. An image's label indexes that list.

    The list comes from `real.json` in `root`, or else from timm's copy. Images with no accepted class are left out.
    """
    local = root / "real.json"
    path = local if local.is_file() else resources.files("timm.data") / "_info" / "imagenet_real_labels.json"
    accepted = read_json(path, list)
    if not all(isinstance(entry, list) and all(n in range(CLASSES) for n in entry) for entry in accepted):
        raise UsageError(f"{path} must hold a list of ImageNet class numbers for each image")
    inner = next((folder for folder in folders.subfolders(root) if folder.name.lower() in ("val", "validation")), root)
    files = _numbered_validation_images(inner)
    for n, file in files.items():
        if not 0 <= n < len(accepted):
            raise UsageError(f"{path} has {len(accepted):,} entries, and none for {file}")
    labelled = [n for n in sorted(files) if accepted[n]]
    if not labelled:
        raise UsageError(f"ReaL has no label for any image in {root}")
    return Split(folders.FileImages([files[n] for n in labelled], np.array(labelled))), accepted


@dataclass(frozen=True)
class _ImagesWithoutBorder(folders.FileImages):
    def __getitem__(self, index: int) -> tuple[Picture, int]:
        picture, label = super().__getitem__(index)
        image = as_pillow(picture)
        return image.crop((_BORDER, _BORDER, image.width - _BORDER, image.height - _BORDER)), label


def _read_objectnet_classes(mappings: Path) -> dict[str, list[int]]:
    """Return the ImageNet classes of each ObjectNet folder that has any."""
    labels = read_json(mappings / "folder_to_objectnet_label.json", dict)
    imagenet_names = read_json(mappings / "objectnet_to_imagenet_1k.json", dict)
    lines = (mappings / "imagenet_to_label_2012_v2").read_text("utf-8-sig", "replace").splitlines()
    line_of_class = read_json(mappings / "pytorch_to_imagenet_2012_id.json", dict)
    try:
        indices = {lines[line].strip(): int(index) for index, line in line_of_class.items()}
        shared = {folder: imagenet_names[label] for folder, label in labels.items() if label in imagenet_names}
        return {folder: [indices[name.strip()] for name in shared[folder].split(";")] for folder in sorted(shared)}
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise UsageError(f"the files in {mappings} do not agree with each other, at {error}") from error


def read_objectnet(root: Path) -> tuple[Split, list[list[int]]]:
    """Return the images of the classes that ObjectNet shares with ImageNet, and the ImageNet classes of each."""
    if not (root / "images").is_dir() or not (root / "mappings").is_dir():
        raise UsageError(f"{root} must hold ObjectNet's folders images/ and mappings/")
    classes = _read_objectnet_classes(root / "mappings")
    class_folders = [root / "images" / name for name in classes]
    images = _ImagesWithoutBorder.from_classes(
        [list(folders.images_under(folder)) if folder.is_dir() else [] for folder in class_folders]
    )
    if not images:
        raise UsageError(f"{root / 'images'} has no image of a class that ImageNet shares")
    return Split(images), list(classes.values())
