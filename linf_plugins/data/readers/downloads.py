"""The datasets that presets name. torchvision downloads those that it can."""

from pathlib import Path
from urllib.error import URLError

from filelock import FileLock
from torchvision import datasets

from ...utils.errors import UsageError, as_usage_error
from ...utils.files import cache_folder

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
