"""CIFAR's own folders. They hold pickles, so torchvision opens only those with the published checksums."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from torchvision.datasets import CIFAR10, CIFAR100

from ...utils.errors import UsageError
from ..config import DataConfig
from ..split import Arrays, Split, Splits


def _read(kind: type[CIFAR10], folder: Path, train: bool) -> Split:
    in_this_folder = type(kind.__name__, (kind,), {"base_folder": ""})  # whatever it has been renamed to
    try:
        dataset = in_this_folder(folder, train)
    except RuntimeError as error:
        raise UsageError(
            f"{folder} lacks a file of {kind.__name__}, or one differs from the published file; download it again"
        ) from error
    images = Arrays(torch.from_numpy(dataset.data).movedim(3, 1), np.array(dataset.targets))
    return Split(images, dataset.classes, role="train" if train else "test", origin=str(folder))


def read(root: Path, config: DataConfig) -> Splits | None:
    """The dataset in `root`, or in the folder that its archive unpacks into."""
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
        return None
    train, test = (partial(_read, *found[0], is_train) for is_train in (True, False))
    return Splits(str(root), {"train": train, "val": test, "test": test})
