"""CIFAR's own folders. They hold pickles, so torchvision opens only those with the published checksums."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100

from ..errors import UsageError
from .split import ArrayImages, Split


def _read(kind: type[CIFAR10], folder: Path, train: bool) -> Split:
    in_this_folder = type(kind.__name__, (kind,), {"base_folder": ""})  # whatever it has been renamed to
    try:
        dataset = in_this_folder(folder, train)
    except RuntimeError as error:
        raise UsageError(
            f"{folder} lacks a file of {kind.__name__}, or one differs from the published file; download it again"
        ) from error
    images = ArrayImages(np.ascontiguousarray(dataset.data), np.array(dataset.targets))
    return Split(images, len(dataset.classes), dataset.classes, origin=str(folder))


def splits(root: Path) -> dict[str, Callable[[], Split]]:
    """Readers for the dataset in `root`, or in the folder that its archive unpacks into. Empty if there is none."""
    found = [
        (kind, folder)
        for kind in (CIFAR10, CIFAR100)
        for folder in (root, root / kind.base_folder)
        if all((folder / name).is_file() for name in (kind.meta["filename"], kind.test_list[0][0]))
        or (folder.name == kind.base_folder and folder.is_dir())
    ]
    if len(found) > 1:
        raise UsageError(f"{root} holds more than one dataset, {found[0][1]} and {found[1][1]}; give the folder of one")
    if not found:
        return {}
    train, test = (partial(_read, *found[0], is_train) for is_train in (True, False))
    return {"train": train, "val": test, "test": test}
