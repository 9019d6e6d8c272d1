"""Open the datasets that `--dataset` names: those of the presets, and timm's."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import URLError

from filelock import FileLock
from timm.data import create_dataset
from torch.utils.data import IterableDataset
from torchvision import datasets

from ...utils.errors import UsageError, as_usage_error
from ...utils.files import cache_folder
from ..classes import locate_class_map, ordered_class_names, read_class_map
from ..split import DataConfig, Split, Splits, role_of
from .datasets import from_dataset

_DOWNLOADED = {
    "mnist": (datasets.MNIST, "MNIST"),
    "fashion-mnist": (datasets.FashionMNIST, "FashionMNIST"),
    "cifar10": (datasets.CIFAR10, datasets.CIFAR10.base_folder),
}
"""torchvision's class, and the folder that it makes."""
_LAYOUTS = {
    "imagenet": "train/WNID/*.JPEG and val/WNID/*.JPEG, or Kaggle's download as it unpacks",
    "imagenet-21k": "WNID/*.JPEG",
    "tiny-imagenet": "train/WNID/images/*.JPEG, val/images/*.JPEG and val/val_annotations.txt",
}
DATASETS = (*_DOWNLOADED, *_LAYOUTS)


def locate(name: str, data_dir: str | None) -> Path:
    """The dataset's folder: `data_dir` or torchvision's folder in it, or else in the cache, after a download."""
    root = Path(data_dir).expanduser() if data_dir else cache_folder("datasets")
    if name in _LAYOUTS:
        if not (data_dir or (root / name).is_dir()):
            raise UsageError(
                f"{name} cannot be downloaded. Give --data-dir, or make {root / name}: a folder with {_LAYOUTS[name]}"
            )
        return root if data_dir else root / name
    kind, folder = _DOWNLOADED[name]
    if data_dir and root.exists() and (root.is_file() or any(root.iterdir())):
        return root / folder if (root / folder).is_dir() else root
    root.mkdir(parents=True, exist_ok=True)
    refusal = f"{name} is not in {root}, and could not be downloaded; give --data-dir with a copy. The cause"
    with FileLock(root / f".{name}.lock"), as_usage_error(refusal, URLError, EOFError):
        kind(root, download=True)
    return root / folder


def _open(config: DataConfig, name: str, **stream: Any) -> Split:
    is_torchvisions = str(config.dataset).lower().startswith("torch/")  # timm gives those no class map
    class_map = None if is_torchvisions or not config.class_map else locate_class_map(config.class_map, config.data_dir)
    try:
        with as_usage_error(f"--dataset {config.dataset} cannot be opened", ImportError, KeyError, URLError):
            items = create_dataset(
                str(config.dataset),
                config.data_dir,
                name,
                search_split=False,
                class_map=class_map and read_class_map(class_map),  # type: ignore[arg-type]
                download=config.dataset_download,
                input_img_mode=None,  # type: ignore[arg-type]
                **stream,
            )
    except UsageError as error:
        raise UsageError(str(error).replace("You can use download=True", "Pass --dataset-download")) from error
    split = Split(items) if isinstance(items, IterableDataset) else from_dataset(items, config)
    if numbers := getattr(getattr(items, "reader", None), "class_to_idx", None):
        names = {number: str(name) for name, number in numbers.items()}
        split = replace(split, names=ordered_class_names(names))
    is_test = getattr(items, "train", None) is False  # timm's "validation" of these is their test set
    role = "test" if is_test else role_of(name)
    return replace(split, role=role, origin=f"{config.dataset}, {name}", is_mapped=bool(class_map), is_fixed=True)


def _held_out(config: DataConfig) -> Split:
    try:
        return _open(config, "validation")
    except UsageError:
        return _open(config, "test")


def read_timm(config: DataConfig, train_split: str | None = None, **stream: Any) -> Splits:
    if not config.data_dir and str(config.dataset).lower().startswith(("torch/", "wds/")):
        raise UsageError(f"--dataset {config.dataset} needs a --data-dir to keep its files in")

    def read_any(name: str) -> Split:
        is_trained_on = stream and name == (train_split or "train")
        return _open(config, name, **({"is_training": True, **stream} if is_trained_on else {}))

    readers = {"train": partial(read_any, "train"), "val": partial(_held_out, config)}
    return Splits(str(config.dataset), readers, read_any=read_any)
