"""Loaders that yield batches of floats on the device, with images in [0, 1].

A training batch depends only on the seed, the epoch and its index, so a run can resume at any step.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import Compose

from ..utils.errors import UsageError
from . import decoding
from .augment import AugmentationConfig, augment_batch, image_transform, resize_config
from .decoding import InputConfig, Preprocessor, as_floats, needs_no_decoding, prefetch, slice_batch
from .readers.datasets import Batches
from .split import Arrays, Batch, Split, check_labels

MAX_CACHED_BYTES = 2 << 30


class Shard(NamedTuple):
    """This process's rank, and the number of processes."""

    rank: int = 0
    world_size: int = 1


def _relabel(batches: Iterable[Batch], split: Split, classes: int | None = None) -> Iterator[Batch]:
    """Apply the split's class numbering. Labels are checked here because some datasets do not list them."""
    for pixels, labels in batches:
        if split.relabel is not None:
            check_labels(labels, len(split.relabel), split)
            labels = torch.from_numpy(split.relabel)[labels]
        if classes:
            check_labels(labels, classes, split)
        yield pixels, labels


def _batch_indices(count: int, batch_size: int) -> list[np.ndarray]:
    return np.split(np.arange(count), range(batch_size, count, batch_size))


def _truncate(batches: Iterable[Batch], limit: int | None) -> Iterator[Batch]:
    for pixels, labels in batches:
        yield pixels[:limit], labels[:limit]
        if limit is not None:
            limit -= len(labels)
            if limit <= 0:
                return


def eval_batches(
    split: Split,
    config: InputConfig,
    batch_size: int,
    *,
    limit: int | None = None,
    classes: int | None = None,
    device: torch.device | str = "cpu",
    workers: int = 0,
    shard: Shard | None = None,
) -> Iterator[Batch]:
    """Yield the first `limit` examples in order. Each example goes to exactly one shard."""
    rank, world_size = shard or Shard()
    batches: Iterator[Batch]
    if isinstance(split.items, Batches):
        batches = islice(_truncate(split.items, limit), rank, None, world_size)
    elif split.streamed:
        preprocess = Preprocessor.for_evaluation(config)
        batches = _truncate(decoding.stream_batches(split, preprocess, batch_size, workers, drop_last=False), limit)
    else:
        indices = _batch_indices(min(len(split), limit or len(split)), batch_size)[rank::world_size]
        batches = decoding.resized_batches(split, config, indices, workers)
    for pixels, labels in prefetch(_relabel(batches, split, classes), device):
        yield as_floats(pixels), labels


class TrainLoader:
    """Shuffled and augmented batches. The last batch of an epoch is dropped if it is incomplete.

    With a fixed resize, a dataset under 2 GiB is decoded once and cached, on the device unless a step needs PIL.
    The batches of several processes are slices of the batch that a single process would draw.
    """

    def __init__(
        self,
        split: Split,
        config: InputConfig,
        augmentation: AugmentationConfig,
        batch_size: int,
        *,
        classes: int | None = None,
        seed: int = 0,
        device: torch.device | str = "cpu",
        workers: int = 0,
        shard: Shard | None = None,
    ) -> None:
        if augmentation.aug_repeats > 1 and split.streamed:
            raise UsageError("--aug-repeats needs a dataset that can be indexed, not a streamed one")
        if isinstance(split.items, Batches):
            raise UsageError(
                "training draws its own batches, so it cannot use a stream, or a loader with a custom sampler or "
                "collate_fn; pass a Dataset, such as loader.dataset, or use CertifiedTask or PyramidTask in your loop"
            )
        self.split = split
        self.config = config
        self.augmentation = augmentation
        self.batch_size = batch_size
        self.classes = classes
        self.seed = seed
        self.device = torch.device(device)
        self.workers = workers
        self.shard = shard or Shard()
        self._resize = resize_config(augmentation, config)
        self._image_transform = image_transform(augmentation, config)
        self._on_device: Batch | None = None
        if self._resize and not split.streamed:
            self._cache_if_small(self._resize)
        self._preprocess = self._create_preprocessor()

    def _cache_if_small(self, resize: InputConfig) -> None:
        first, _ = next(self.split.examples(1))
        bytes_per_value = first.element_size() if isinstance(first, Tensor) else 1
        if len(self.split) * np.prod(resize["input_size"]) * bytes_per_value > MAX_CACHED_BYTES:
            return
        if self.split.is_fixed and not needs_no_decoding(self.split, resize):
            batches = decoding.resized_batches(self.split, resize, _batch_indices(len(self.split), 1024), self.workers)
            images, labels = zip(*batches, strict=True)
            arrays = Arrays(decoding.concatenate(list(images)), torch.cat(labels).numpy())
            self.split = replace(self.split, items=arrays, chosen=None)
            self._resize = {**resize, "crop_pct": 1.0}
        if self.device.type != "cpu" and self._can_slice():
            everything = slice_batch(self.split.items, self.split.positions())
            pixels, targets = next(_relabel([everything], self.split, self.classes))
            self._on_device = (pixels.contiguous().to(self.device), targets.to(self.device))

    def _can_slice(self) -> bool:
        return self._resize is not None and not self._image_transform and needs_no_decoding(self.split, self._resize)

    def _create_preprocessor(self) -> Preprocessor:
        if self._resize and not self._image_transform:
            return Preprocessor.for_evaluation(self._resize)
        steps = [self._image_transform]
        if self._resize:  # without the last step, which converts to a tensor
            steps = [*decoding.eval_transform(self._resize).transforms[:-1], *steps]  # type: ignore[attr-defined]
        return Preprocessor(tuple(self.config["input_size"]), Compose(steps), needs_pillow=bool(self.augmentation.aa))

    def __len__(self) -> int:
        processes = 1 if self.split.streamed else self.shard.world_size  # a stream has been divided already
        return len(self.split) // (self.batch_size * processes)

    def _indices(self, epoch: int, start: int) -> np.ndarray:
        """Return this process's indices, with the shape (batches, batch_size)."""
        order = np.random.default_rng((self.seed, epoch)).permutation(len(self.split))
        order = order[(np.arange(len(order)) // (self.augmentation.aug_repeats or 1)).astype(int)]
        joint = order[: len(self) * self.shard.world_size * self.batch_size].reshape(len(self), -1, self.batch_size)
        return joint[start:, self.shard.rank]

    def _host_batches(self, epoch: int, start: int) -> Iterable[Batch]:
        if self.split.streamed:
            self.split.items.set_epoch(epoch)
            batches = decoding.stream_batches(
                self.split, self._preprocess, self.batch_size, self.workers, drop_last=True
            )
            return islice(batches, start, len(self))
        order = [self.split.positions(indices) for indices in self._indices(epoch, start)]
        if self._can_slice():
            return (slice_batch(self.split.items, positions) for positions in order)
        keys: list[decoding.BatchKey] = [
            ((self.seed, epoch, n, self.shard.rank, 0), positions) for n, positions in enumerate(order, start)
        ]
        return decoding.decode_batches(self.split, self._preprocess, keys, self.workers)

    def _device_batches(self, epoch: int, start: int) -> Iterable[Batch]:
        if self._on_device is None:
            return prefetch(_relabel(self._host_batches(epoch, start), self.split, self.classes), self.device)
        pixels, labels = self._on_device
        order = decoding.to_device(torch.from_numpy(self._indices(epoch, start)), self.device)
        return ((pixels[indices], labels[indices]) for indices in order)

    def epoch(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        """Yield an epoch's batches from index `start`. Each reseeds the global generators, for mixup and dropout."""
        for n, (pixels, labels) in enumerate(self._device_batches(epoch, start), start):
            decoding.seed_all(self.seed, epoch, n, self.shard.rank, 1, device=self.device)
            yield augment_batch(self.augmentation, pixels, self.config), labels
