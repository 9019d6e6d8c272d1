"""Read corrupted test sets, as ImageNet-C's folders or CIFAR-10-C's arrays, or corrupt images on the fly."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image

from ...utils.errors import UsageError
from ..decoding import MAX_NATIVE_SIDE, InputConfig, eval_transform
from ..images import Picture, as_pillow
from ..split import DataConfig, Split, Splits
from .arrays import from_arrays
from .folders import read_split

ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
"""The benchmark's fifteen corruptions, and AlexNet's mean error on each, which normalises mCE."""
SEVERITIES = (1, 2, 3, 4, 5)
_GROUPS = ("noise", "blur", "weather", "digital")
"""The folders into which ImageNet-C's archives unpack."""
_MIN_SIDE = 32
"""imagecorruptions refuses smaller images."""


def stored_corruptions(data_dir: str | None) -> dict[str, Path]:
    """Return the file or folder of each corruption in `data_dir`. The result is empty for ordinary data."""
    if not data_dir:
        return {}
    root = Path(data_dir).expanduser()
    found = {}
    for name in ALEXNET_ERRORS:
        for parent in (root, *(root / group for group in _GROUPS)):
            for path in (parent / f"{name}.npy", parent / name):
                if path.is_file() or any((path / str(severity)).is_dir() for severity in SEVERITIES):
                    found[name] = path
    return found


def _map_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (EOFError, ValueError) as error:
        raise UsageError(f"{path} is truncated, or is not a plain NumPy array: {error}") from error


def _read_severity(path: Path, severity: int, config: DataConfig) -> Split:
    if path.is_dir():
        if not (path / str(severity)).is_dir():
            raise UsageError(f"the data folder {path / str(severity)} does not exist")
        return read_split(path / str(severity), config)
    pixels = _map_array(path)
    labels = _map_array(path.with_name("labels.npy"))
    count = len(pixels) // len(SEVERITIES)
    if (
        pixels.dtype != np.uint8
        or pixels.ndim not in (3, 4)
        or len(pixels) % len(SEVERITIES)
        or labels.shape not in ((count,), (len(pixels),))
    ):
        raise UsageError(
            f"{path} must hold five severities of uint8 images, and labels.npy a label for each, "
            f"but they are {pixels.dtype} {pixels.shape} and {labels.shape}"
        )
    part = slice((severity - 1) * count, severity * count)
    split = from_arrays(pixels[part], labels if len(labels) == count else labels[part], config)
    return replace(split, shape=None)


def read_corrupted(root: Path, config: DataConfig) -> Splits | None:
    """Return a split for each corruption and severity, or None if `root` is not a corrupted copy."""
    paths = stored_corruptions(str(root))
    if not paths:
        return None
    readers = {
        f"{name}/{severity}": partial(_read_severity, path, severity, config)
        for name, path in paths.items()
        for severity in SEVERITIES
    }
    return Splits(str(root), readers, corruptions=tuple(paths))


def _import_corrupt() -> Callable[..., np.ndarray]:
    try:
        from imagecorruptions import corrupt
    except ImportError as error:
        raise UsageError(
            f"--corrupt needs the corruptions extra: pip install imagecorruptions-imaug ({error})"
        ) from error
    return corrupt


@dataclass(frozen=True)
class _CorruptedImages:
    """Items that are corrupted as they are read, and resized for the model."""

    items: Sequence[tuple[Picture, int]]
    config: InputConfig
    name: str
    severity: int

    def __len__(self) -> int:
        return len(self.items)

    @cached_property
    def _transform(self) -> Callable:
        return eval_transform(self.config)

    def _resize(self, image: Image.Image) -> Image.Image:
        return Image.fromarray(self._transform(image).permute(1, 2, 0).numpy())

    def _corrupt(self, image: Image.Image, index: int) -> Image.Image:
        width, height = image.size
        top = max(0, _MIN_SIDE - height + 1) // 2
        left = max(0, _MIN_SIDE - width + 1) // 2
        padded = np.pad(np.asarray(image), ((top, top), (left, left), (0, 0)), "edge")
        seed = index * len(SEVERITIES) + self.severity  # every model is evaluated on the same images
        np.random.seed(seed)
        own_generator = {"seed": seed} if self.name in ("impulse_noise", "glass_blur") else {}
        corrupted = _import_corrupt()(padded, self.severity, self.name, **own_generator)
        return Image.fromarray(corrupted[top : top + height, left : left + width])

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        item, label = self.items[index]
        image = as_pillow(item).convert("RGB")
        if max(image.size) <= MAX_NATIVE_SIDE:
            return self._resize(self._corrupt(image, index)), label
        return self._corrupt(self._resize(image), index), label


def corrupt_on_the_fly(
    split: Split, config: InputConfig, severities: Sequence[int]
) -> Iterator[tuple[str, int, Split]]:
    """Yield the corruption, the severity and a corrupted copy of the split, for every combination.

    Small images are corrupted at their own size, as in CIFAR-10-C. Photos are cropped first, as in ImageNet-C.
    """
    _import_corrupt()  # fail now, not after the clean evaluation
    if split.streamed or len(config["input_size"]) != 3:
        raise UsageError("--corrupt needs images that can be indexed, not rows, a loader or a streamed dataset")
    return (
        (name, severity, replace(split, items=_CorruptedImages(split.items, config, name, severity)))
        for name in ALEXNET_ERRORS
        for severity in severities
    )
