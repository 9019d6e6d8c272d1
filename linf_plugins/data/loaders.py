"""Batches of floats on the device. Images lie in [0, 1].

A training batch depends only on the seed and its place in the run, so a run can resume anywhere.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import Compose

from ..utils.errors import UsageError
from .augment import AugmentationConfig, augment_batch, image_transform, resize_config
from .decoding import (
    Prepare,
    as_floats,
    decoded,
    eval_transform,
    is_ready,
    joined,
    prefetch,
    seed_all,
    sized,
    sliced,
    streamed,
    to_device,
)
from .readers.datasets import Batches
from .split import Arrays, Batch, Split, check_labels

IN_MEMORY_BYTES = 2 << 30


class Shard(NamedTuple):
    """This process's place among all."""

    rank: int = 0
    world_size: int = 1


def _relabelled(batches: Iterable[Batch], split: Split, classes: int | None = None) -> Iterator[Batch]:
    """Some datasets tell their labels only as they are read, so this is where they are checked."""
    for pixels, labels in batches:
        if split.relabel is not None:
            check_labels(labels, len(split.relabel), split)
            labels = torch.from_numpy(split.relabel)[labels]
        if classes:
            check_labels(labels, classes, split)
        yield pixels, labels


def _runs(count: int, size: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(size, count, size))


def _first(limit: int | None, batches: Iterable[Batch]) -> Iterator[Batch]:
    for pixels, labels in batches:
        yield pixels[:limit], labels[:limit]
        if limit is not None and (limit := limit - len(labels)) <= 0:
            return


def eval_batches(
    split: Split,
    config: dict[str, Any],
    batch_size: int,
    *,
    limit: int | None = None,
    classes: int | None = None,
    device: torch.device | str = "cpu",
    workers: int = 0,
    shard: Shard | None = None,
) -> Iterator[Batch]:
    """The first `limit` images in order. Across the shards, each comes once."""
    rank, world_size = shard or Shard()
    if isinstance(split.items, Batches):
        batches: Iterator[Batch] = islice(_first(limit, split.items), rank, None, world_size)
    elif split.streamed:
        batches = _first(limit, streamed(split, Prepare.for_evaluation(config), batch_size, workers, drop_last=False))
    else:
        indices = _runs(min(len(split), limit or len(split)), batch_size)[rank::world_size]
        batches = sized(split, config, indices, workers)
    for pixels, labels in prefetch(_relabelled(batches, split, classes), device):
        yield as_floats(pixels), labels


class TrainLoader:
    """Shuffled, augmented batches.

    A dataset under 2 GiB that is cropped by padding is decoded once and kept, on the device unless a step needs PIL.
    The processes' batches are slices of the one that a single process would draw. A last, short batch is dropped.
    """

    def __init__(
        self,
        split: Split,
        config: dict[str, Any],
        augmentation: AugmentationConfig,
        batch_size: int,
        *,
        classes: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        workers: int = 0,
        shard: Shard | None = None,
    ) -> None:
        repeats = augmentation.aug_repeats or 1
        if repeats != 1 and split.streamed:
            raise UsageError("--aug-repeats needs a dataset that can be indexed, and not a streamed one")
        if isinstance(split.items, Batches):
            raise UsageError(
                "training draws its own batches, so it cannot take a stream, or a loader with a sampler or collate_fn "
                "of its own; pass a Dataset, such as loader.dataset, or use CertifiedTask or PyramidTask in your loop"
            )
        self.repeats, self.classes = repeats, classes
        self.config, self.augmentation, self.batch_size = config, augmentation, batch_size
        self.seed, self.device, self.workers, self.shard = seed, torch.device(device), workers, shard or Shard()
        self.resizing, self.on_image = resize_config(augmentation, config), image_transform(augmentation, config)
        self.split, self.resident = split, None
        if not self.resizing or split.streamed:
            return
        first = next(split.examples(1))[0]
        bytes_each = first.element_size() if isinstance(first, Tensor) else 1
        if len(split) * np.prod(self.resizing["input_size"]) * bytes_each > IN_MEMORY_BYTES:
            return
        if split.is_fixed and not is_ready(split, self.resizing):
            self.split, self.resizing = self._in_memory(split, self.resizing), {**self.resizing, "crop_pct": 1.0}
        if self.device.type != "cpu" and not self.on_image and is_ready(self.split, self.resizing):
            everything = sliced(self.split.items, self.split.positions(np.arange(len(split))))
            ((pixels, labels),) = _relabelled([everything], split, classes)
            self.resident = pixels.contiguous().to(device), labels.to(device)

    def _in_memory(self, split: Split, config: dict[str, Any]) -> Split:
        images, labels = zip(*sized(split, config, _runs(len(split), 1024), self.workers), strict=True)
        return replace(split, items=Arrays(joined(list(images)), torch.cat(labels).numpy()), chosen=None)

    def __len__(self) -> int:
        return len(self.split) // (self.batch_size * (1 if self.split.streamed else self.shard.world_size))

    def _prepare(self) -> Prepare:
        if self.resizing and not self.on_image:
            return Prepare.for_evaluation(self.resizing)
        resize = eval_transform(self.resizing).transforms[:-1] if self.resizing else []  # type: ignore[attr-defined]
        return Prepare(
            tuple(self.config["input_size"]), Compose([*resize, self.on_image]), needs_pillow=bool(self.augmentation.aa)
        )

    def _order(self, epoch: int, start: int) -> np.ndarray:
        """(batches, batch_size) indices, for this process."""
        order = np.random.default_rng((self.seed, epoch)).permutation(len(self.split))
        order = order[(np.arange(len(order)) // self.repeats).astype(int)]
        joint = order[: len(self) * self.shard.world_size * self.batch_size].reshape(len(self), -1, self.batch_size)
        return joint[start:, self.shard.rank]

    def _from_host(self, epoch: int, start: int) -> Iterable[Batch]:
        if self.split.streamed:
            self.split.items.set_epoch(epoch)
            batches = streamed(self.split, self._prepare(), self.batch_size, self.workers, drop_last=True)
            return islice(batches, start, len(self))
        order = [self.split.positions(indices) for indices in self._order(epoch, start)]
        if self.resizing and not self.on_image and is_ready(self.split, self.resizing):
            return (sliced(self.split.items, positions) for positions in order)
        keys = [((self.seed, epoch, n, self.shard.rank, 0), positions) for n, positions in enumerate(order, start)]
        return decoded(self.split.items, self._prepare(), keys, self.workers)

    def _on_device(self, epoch: int, start: int) -> Iterable[Batch]:
        if self.resident is None:
            return prefetch(_relabelled(self._from_host(epoch, start), self.split, self.classes), self.device)
        pixels, labels = self.resident
        return ((pixels[at], labels[at]) for at in to_device(torch.from_numpy(self._order(epoch, start)), self.device))

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Batches from number `start` on. Each reseeds the global generators, for mixup and dropout too."""
        for n, (pixels, labels) in enumerate(self._on_device(epoch, start), start):
            seed_all(self.seed, epoch, n, self.shard.rank, 1, device=self.device)
            yield augment_batch(self.augmentation, as_floats(pixels), self.config), labels
