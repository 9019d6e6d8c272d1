"""Batches in [0, 1].

A training batch depends only on the seed and its place in the run, so a run can resume anywhere.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose

from ..errors import UsageError
from .augment import Augmentation, eval_transform
from .split import ArrayImages, Split

Batch = tuple[Tensor, Tensor]
IN_MEMORY_BYTES = 2 << 30


class Shard(NamedTuple):
    """This process's place among all."""

    rank: int = 0
    world_size: int = 1


def seed_all(*key: int) -> None:
    """Seed Python, NumPy and torch from a tuple of numbers: timm's augmentations use all three."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


@dataclass(frozen=True)
class _Prepare:
    channels: int
    transform: Callable

    def __call__(self, image: Image.Image) -> Tensor:
        if self.channels not in (1, 3):
            raise UsageError(f"images can be read with 1 or 3 channels, but the model takes {self.channels}")
        return self.transform(image.convert("L" if self.channels == 1 else "RGB"))


@dataclass(frozen=True)
class _Decoder(Dataset):
    """A dataset whose keys are whole batches: a seed, or nothing, and positions among the items."""

    items: Any
    prepare: _Prepare

    def __getitem__(self, key: tuple[tuple[int, ...], np.ndarray]) -> Batch | ValueError:
        seed, positions = key
        if seed:
            seed_all(*seed)
        try:
            pairs = ((self.prepare(image), label) for image, label in map(self.items.__getitem__, positions.tolist()))
            images, labels = zip(*pairs, strict=True)
        except ValueError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback
        return torch.stack(images), torch.tensor(labels)


def _decoded(items: Any, prepare: _Prepare, keys: list, workers: int) -> Iterator[Batch]:
    workers = workers if len(keys) > 2 else 0
    loader: DataLoader = DataLoader(
        _Decoder(items, prepare), None, sampler=keys, num_workers=workers, generator=torch.Generator()
    )
    for batch in loader:
        if isinstance(batch, ValueError):
            raise batch
        yield batch


def _streamed(split: Split, prepare: _Prepare, batch_size: int, workers: int, drop_last: bool) -> Iterable[Batch]:
    """timm's readers share a stream out among processes and workers themselves."""
    split.items.transform = prepare
    split.items.set_loader_cfg(num_workers=workers)
    return DataLoader(split.items, batch_size, num_workers=workers, drop_last=drop_last)


def _sized(split: Split, config: dict[str, Any], batches: list[np.ndarray], workers: int) -> Iterator[Batch]:
    """uint8 batches, straight from an array where its images are the right shape already."""
    items, (channels, *sides) = split.items, config["input_size"]
    shape = (*sides, 3) if channels == 3 else tuple(sides)
    if isinstance(items, ArrayImages) and items.pixels.shape[1:] == shape and config["crop_pct"] == 1:
        for at in map(split.positions, batches):
            pixels = torch.from_numpy(items.pixels[at]).reshape(len(at), *sides, channels).permute(0, 3, 1, 2)
            yield pixels, torch.from_numpy(items.labels[at].astype(np.int64))
    else:
        yield from _decoded(
            items, _Prepare(channels, eval_transform(config)), [((), split.positions(at)) for at in batches], workers
        )


def _finished(batch: Batch, split: Split, device: torch.device | str) -> Batch:
    pixels, labels = batch
    if split.relabel is not None:
        labels = torch.from_numpy(split.relabel)[labels]
    return pixels.to(device).to(torch.float32, memory_format=torch.contiguous_format).div_(255), labels.to(device)


def _runs(count: int, size: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(size, count, size))


def eval_batches(
    split: Split,
    config: dict[str, Any],
    batch_size: int,
    *,
    limit: int | None = None,
    device: torch.device | str = "cpu",
    workers: int = 0,
    shard: Shard | None = None,
) -> Iterator[Batch]:
    """The first `limit` images in order. Across the shards, each comes once."""
    rank, world_size = shard or Shard()
    if split.streamed:
        left = limit
        prepare = _Prepare(config["input_size"][0], eval_transform(config))
        for pixels, labels in _streamed(split, prepare, batch_size, workers, drop_last=False):
            yield _finished((pixels[:left], labels[:left]), split, device)
            if left is not None and (left := left - len(labels)) <= 0:
                return
        return
    batches = _runs(min(len(split), limit or len(split)), batch_size)[rank::world_size]
    for batch in _sized(split, config, batches, workers):
        yield _finished(batch, split, device)


class TrainLoader:
    """Shuffled, augmented batches. A dataset under 2 GiB that is cropped by padding is decoded once and kept.

    The processes' batches are slices of the one that a single process would draw. A last, short batch is dropped.
    """

    def __init__(
        self,
        split: Split,
        config: dict[str, Any],
        augmentation: Augmentation,
        batch_size: int,
        *,
        seed: int = 0,
        device: torch.device | str = "cpu",
        workers: int = 0,
        shard: Shard | None = None,
    ) -> None:
        self.config, self.augmentation, self.batch_size = config, augmentation, batch_size
        self.seed, self.device, self.workers, self.shard = seed, device, workers, shard or Shard()
        self.resizing, self.on_image = augmentation.resizing(config), augmentation.on_image(config)
        small = (
            self.resizing
            and not split.streamed
            and len(split) * np.prod(self.resizing["input_size"]) <= IN_MEMORY_BYTES
        )
        self.split = split
        if self.resizing and small:
            self.split, self.resizing = self._in_memory(split, self.resizing), {**self.resizing, "crop_pct": 1.0}

    def _in_memory(self, split: Split, config: dict[str, Any]) -> Split:
        channels, *sides = config["input_size"]
        pixels, labels = np.empty((len(split), *sides, channels), np.uint8), np.empty(len(split), np.int64)
        batches = _runs(len(split), 1024)
        for at, (images, targets) in zip(batches, _sized(split, config, batches, self.workers), strict=True):
            pixels[at], labels[at] = images.permute(0, 2, 3, 1).numpy(), targets.numpy()
        items = ArrayImages(pixels if channels == 3 else pixels[..., 0], labels)
        return Split(items, split.num_classes, split.names, relabel=split.relabel)

    def __len__(self) -> int:
        return len(self.split) // (self.batch_size * (1 if self.split.streamed else self.shard.world_size))

    def _prepare(self) -> _Prepare:
        steps = eval_transform(self.resizing).transforms if self.resizing else []  # type: ignore[attr-defined]
        return _Prepare(self.config["input_size"][0], Compose([*steps[:-1], self.on_image or steps[-1]]))

    def _pixels(self, epoch: int, start: int) -> Iterable[Batch]:
        if self.split.streamed:
            self.split.items.set_epoch(epoch)
            return islice(
                _streamed(self.split, self._prepare(), self.batch_size, self.workers, drop_last=True), start, len(self)
            )
        order = np.random.default_rng((self.seed, epoch)).permutation(len(self.split))
        joint = order[: len(self) * self.shard.world_size * self.batch_size].reshape(len(self), -1, self.batch_size)
        batches = list(joint[start:, self.shard.rank])
        if self.resizing and not self.on_image:
            return _sized(self.split, self.resizing, batches, self.workers)
        keys = [
            ((self.seed, epoch, n, self.shard.rank, 0), self.split.positions(at)) for n, at in enumerate(batches, start)
        ]
        return _decoded(self.split.items, self._prepare(), keys, self.workers)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Batches from number `start` on. Each reseeds the global generators, for mixup and dropout too."""
        for n, batch in enumerate(self._pixels(epoch, start), start):
            seed_all(self.seed, epoch, n, self.shard.rank, 1)
            images, labels = _finished(batch, self.split, self.device)
            yield self.augmentation.on_batch(images, self.config), labels
