"""From a split's items to batches of one size: uint8 pixels, or the user's own floats."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..errors import UsageError
from .augment import eval_transform
from .images import as_picture
from .split import ArrayImages, Split, TensorInputs
from .transfer import Batch


def seed_all(*key: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch from a tuple of numbers: timm's augmentations use all three."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)  # the run's GPU need not be the current one
    elif device is not None and device.type != "cpu":
        torch.manual_seed(seed)  # it reaches every kind of device, but is slow


@dataclass(frozen=True)
class Prepare:
    """From one item to one input."""

    input_size: tuple[int, ...]
    transform: Callable | None
    only_resizes: bool = False
    """If so, a tensor that has the right shape is taken as it is."""

    @classmethod
    def for_evaluation(cls, config: dict[str, Any]) -> "Prepare":
        size = tuple(config["input_size"])
        return cls(size, eval_transform(config) if len(size) == 3 else None, config["crop_pct"] == 1)

    def __call__(self, image: Image.Image | Tensor) -> Tensor:
        is_tensor = isinstance(image, Tensor)
        if isinstance(image, Tensor) and self.only_resizes and image.shape == self.input_size:
            return image
        if self.transform is None:
            found = f"have the shape {tuple(image.shape)}" if isinstance(image, Tensor) else "are images"
            raise UsageError(f"the model takes inputs of shape {self.input_size}, but the data's {found}")
        channels = self.input_size[0]
        if channels not in (1, 3):
            raise UsageError(f"images can be read with 1 or 3 channels, but the model takes {channels}")
        pixels = self.transform(as_picture(image).convert("L" if channels == 1 else "RGB"))
        return pixels / 255 if is_tensor else pixels


@dataclass(frozen=True)
class _Decoder(Dataset):
    """A dataset whose keys are whole batches: a seed, or nothing, and positions among the items."""

    items: Any
    prepare: Prepare

    def __getitem__(self, key: tuple[tuple[int, ...], np.ndarray]) -> Batch | UsageError:
        seed, positions = key
        if seed:
            seed_all(*seed)
        try:
            pairs = [self.items[position] for position in positions.tolist()]
            return torch.stack([self.prepare(image) for image, _ in pairs]), torch.tensor([label for _, label in pairs])
        except UsageError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback


def decoded(items: Any, prepare: Prepare, keys: list, workers: int) -> Iterator[Batch]:
    workers = workers if len(keys) > 2 else 0
    loader: DataLoader = DataLoader(
        _Decoder(items, prepare), None, sampler=keys, num_workers=workers, generator=torch.Generator()
    )
    for batch in loader:
        if isinstance(batch, UsageError):
            raise batch
        yield batch


def streamed(split: Split, prepare: Prepare, batch_size: int, workers: int, drop_last: bool) -> Iterable[Batch]:
    """timm's readers share a stream out among processes and workers themselves."""
    split.items.transform = prepare
    split.items.set_loader_cfg(num_workers=workers)
    return DataLoader(split.items, batch_size, num_workers=workers, drop_last=drop_last)


def is_ready(split: Split, config: dict[str, Any]) -> bool:
    """Whether the items are an array whose inputs have the right shape already."""
    items, size = split.items, tuple(config["input_size"])
    if config["crop_pct"] != 1:
        return False
    if isinstance(items, TensorInputs):
        return items.inputs.shape[1:] == size
    if not isinstance(items, ArrayImages):
        return False
    height, width, *colours = items.pixels.shape[1:]
    return (*(colours or [1]), height, width) == size


def sliced(items: ArrayImages | TensorInputs, positions: np.ndarray) -> Batch:
    labels = torch.from_numpy(items.labels[positions].astype(np.int64))
    if isinstance(items, TensorInputs):
        return items.inputs[torch.from_numpy(positions)], labels
    pixels = torch.from_numpy(items.pixels[positions])
    return pixels.reshape(*pixels.shape[:3], -1).permute(0, 3, 1, 2), labels


def sized(split: Split, config: dict[str, Any], batches: list[np.ndarray], workers: int) -> Iterator[Batch]:
    """Batches that are resized and cropped as for evaluation."""
    if is_ready(split, config):
        return (sliced(split.items, split.positions(indices)) for indices in batches)
    return decoded(split.items, Prepare.for_evaluation(config), [((), split.positions(at)) for at in batches], workers)
