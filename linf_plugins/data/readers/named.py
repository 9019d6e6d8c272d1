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

_DOWNLOADABLE = {
    "mnist": (datasets.MNIST, "MNIST"),
    "fashion-mnist": (datasets.FashionMNIST, "FashionMNIST"),
    "cifar10": (datasets.CIFAR10, datasets.CIFAR10.base_folder),
}
"""The torchvision class that downloads each dataset, and the folder that it creates."""
_LAYOUTS = {
    "imagenet": "train/WNID/*.JPEG and val/WNID/*.JPEG, or Kaggle's unpacked download",
    "imagenet-21k": "WNID/*.JPEG",
    "tiny-imagenet": "train/WNID/images/*.JPEG, val/images/*.JPEG and val/val_annotations.txt",
}
"""The expected layout of each dataset that cannot be downloaded."""
DATASETS = (*_DOWNLOADABLE, *_LAYOUTS)


def locate(name: str, data_dir: str | None) -> Path:
    """Return the dataset's folder in `data_dir` or in the cache, downloading it if necessary."""
    root = Path(data_dir).expanduser() if data_dir else cache_folder("datasets")
    if name in _LAYOUTS:
        if not (data_dir or (root / name).is_dir()):
            raise UsageError(
                f"{name} cannot be downloaded. Give --data-dir, or create {root / name}: a folder with {_LAYOUTS[name]}"
            )
        return root if data_dir else root / name
    dataset_class, folder = _DOWNLOADABLE[name]
    if data_dir and root.exists() and (root.is_file() or any(root.iterdir())):
        return root / folder if (root / folder).is_dir() else root
    root.mkdir(parents=True, exist_ok=True)
    problem = f"{name} is not in {root}, and could not be downloaded; give --data-dir with a copy. The cause"
    with FileLock(root / f".{name}.lock"), as_usage_error(problem, URLError, EOFError):
        dataset_class(root, download=True)
    return root / folder


def _read_timm_split(config: DataConfig, name: str, **stream: Any) -> Split:
    class_map = None
    if config.class_map and not str(config.dataset).lower().startswith("torch/"):  # timm ignores it for torchvision
        class_map = read_class_map(locate_class_map(config.class_map, config.data_dir))
    try:
        with as_usage_error(f"--dataset {config.dataset} cannot be opened", ImportError, KeyError, URLError):
            items = create_dataset(
                str(config.dataset),
                config.data_dir,
                name,
                search_split=False,
                class_map=class_map,  # type: ignore[arg-type]
                download=config.dataset_download,
                input_img_mode=None,  # type: ignore[arg-type]
                **stream,
            )
    except UsageError as error:
        raise UsageError(str(error).replace("You can use download=True", "Pass --dataset-download")) from error
    split = Split(items) if isinstance(items, IterableDataset) else from_dataset(items, config)
    indices = getattr(getattr(items, "reader", None), "class_to_idx", None)
    if indices:
        split = replace(split, names=ordered_class_names({index: str(name) for name, index in indices.items()}))
    is_test = getattr(items, "train", None) is False  # timm returns torchvision's test set for "validation"
    role = "test" if is_test else role_of(name)
    return replace(split, role=role, origin=f"{config.dataset}, {name}", is_mapped=bool(class_map), is_fixed=True)


def _read_timm_validation(config: DataConfig) -> Split:
    try:
        return _read_timm_split(config, "validation")
    except UsageError:
        return _read_timm_split(config, "test")


def read_timm(config: DataConfig, train_split: str | None = None, **stream: Any) -> Splits:
    """Open a dataset through `timm.data.create_dataset`. `stream` holds its arguments for the training split."""
    if not config.data_dir and str(config.dataset).lower().startswith(("torch/", "wds/")):
        raise UsageError(f"--dataset {config.dataset} needs a --data-dir for its files")

    def read_any(name: str) -> Split:
        if stream and name == (train_split or "train"):
            return _read_timm_split(config, name, is_training=True, **stream)
        return _read_timm_split(config, name)

    readers = {"train": partial(read_any, "train"), "val": partial(_read_timm_validation, config)}
    return Splits(str(config.dataset), readers, read_any=read_any)
