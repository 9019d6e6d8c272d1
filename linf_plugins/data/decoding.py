"""Choose an input size, decode a split's items into batches of that size, and copy them to the device.

A decoded batch holds uint8 pixels, or the user's own floats.
"""

import multiprocessing
import os
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from timm.data import create_transform
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import Compose
from torchvision.transforms.functional import rgb_to_grayscale

from ..utils.errors import UsageError, as_usage_error
from .images import Picture, as_pillow, from_pillow, is_finer_than_eight_bits
from .split import Arrays, Batch, Split

InputConfig = dict[str, Any]
"""timm's data config: `input_size`, `crop_pct`, `interpolation` and so on."""
BatchKey = tuple[tuple[int, ...], np.ndarray]
"""The seed of a batch, which is empty if nothing is random, and the positions of its items."""

MAX_NATIVE_SIDE = 64
"""Images with no side longer than this are used at their own size."""
_DEFAULT_SIDE = 32
_SIGTERM_GRACE_SECONDS = 60


def _image_shape(image: Picture) -> tuple[int, int, int]:
    """Return (C, H, W). An image whose colours are all grey counts as having one channel."""
    pixels = image.movedim(0, 2).numpy() if isinstance(image, Tensor) else np.atleast_3d(np.asarray(image))
    channels = 3 if np.ptp(pixels[..., :3], axis=2).any() else 1
    return channels, pixels.shape[0], pixels.shape[1]


def _common_shape(split: Split) -> tuple[int, Sequence[int] | None]:
    """Return the number of channels, and the height and width of most images, or None if their sizes vary."""
    shapes = [_image_shape(image) for image, _ in split.examples(256)]
    sizes = [shape[1:] for shape in shapes]
    commonest = max(sorted(set(sizes)), key=sizes.count)
    return max(shape[0] for shape in shapes), commonest if 2 * sizes.count(commonest) >= len(sizes) else None


def shape_for_a_new_model(split: Split) -> tuple[int, ...]:
    """Return the input shape for a new model: that of arrays or of small, uniform images, and otherwise 32 × 32."""
    if split.shape:
        return split.shape
    channels, sides = _common_shape(split)
    if sides and max(sides) <= MAX_NATIVE_SIDE:
        return channels, *sides
    return channels, _DEFAULT_SIDE, _DEFAULT_SIDE


def native_shape(split: Split, side: int | None = None) -> tuple[int, ...]:
    """Return the input shape for a model that declares none: that of the data, or a square of `side` pixels."""
    if split.shape:
        return (split.shape[0], side, side) if side and len(split.shape) == 3 else split.shape
    channels, sides = _common_shape(split)
    if side:
        return channels, side, side
    if not sides:
        raise UsageError("the images differ in size, and the model does not declare its input size; give --img-size")
    return channels, *sides


def eval_transform(config: InputConfig) -> Callable:
    """Return timm's transform from a PIL image to resized and cropped uint8 pixels."""
    return create_transform(**config, normalize=False)


def seed_all(*key: int, device: torch.device | None = None) -> None:
    """Seed Python, NumPy and torch from a tuple of integers. timm's augmentations use all three."""
    seed = int(np.random.SeedSequence(key).generate_state(1)[0])
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)  # the run's GPU need not be the current device
    elif device is not None and device.type != "cpu":
        torch.manual_seed(seed)  # this seeds every kind of device, but is slow


@dataclass(frozen=True)
class Preprocessor:
    """Convert one item to one input of the model."""

    input_size: tuple[int, ...]
    transform: Callable | None
    only_resizes: bool = False
    """If true, a tensor that already has the right shape is returned unchanged."""
    needs_pillow: bool = False

    @classmethod
    def for_evaluation(cls, config: InputConfig) -> "Preprocessor":
        size = tuple(config["input_size"])
        return cls(size, eval_transform(config) if len(size) == 3 else None, config["crop_pct"] == 1)

    def __call__(self, image: Picture) -> Tensor:
        if isinstance(image, Tensor) and self.only_resizes and image.shape == self.input_size:
            return image
        if self.transform is None or (isinstance(image, Tensor) and image.ndim != 3):
            found = f"have the shape {tuple(image.shape)}" if isinstance(image, Tensor) else "are images"
            raise UsageError(f"the model takes inputs of shape {self.input_size}, but the data's {found}")
        channels = self.input_size[0]
        if isinstance(image, Tensor):
            if image.is_floating_point() and not 0 <= image.min() <= image.max() <= 1:
                raise UsageError("only images in [0, 1] can be resized or augmented; give inputs of the model's shape")
            if len(image) not in (1, 3) or (is_finer_than_eight_bits(image) and not self.needs_pillow):
                return self._transform_floats(as_floats(image), self.transform)
        if channels not in (1, 3):
            raise UsageError(f"images can be read with 1 or 3 channels, but the model takes {channels}")
        return self.transform(as_pillow(image).convert("L" if channels == 1 else "RGB"))

    def _transform_floats(self, image: Tensor, transform: Callable) -> Tensor:
        """Transform a tensor directly, because a PIL image would round it to 8 bits."""
        if (len(image), self.input_size[0]) in ((1, 3), (3, 1)):
            image = image.expand(3, -1, -1) if len(image) == 1 else rgb_to_grayscale(image)
        if len(image) != self.input_size[0]:
            raise UsageError(f"the model takes {self.input_size[0]} channel(s), but the images have {len(image)}")
        with as_usage_error(f"images of shape {tuple(image.shape)} do not support this resizing or augmentation"):
            return transform(image).clamp(0, 1)


def as_floats(inputs: Tensor) -> Tensor:
    """Return contiguous float32 inputs, with uint8 pixels scaled to [0, 1]."""
    floats = inputs.to(torch.float32, memory_format=torch.contiguous_format)
    # The divisor is a tensor because CUDA would multiply by a number's reciprocal, which changes the last bit.
    return floats.div_(floats.new_full((), 255)) if inputs.dtype == torch.uint8 else floats


def concatenate(batches: list[Tensor]) -> Tensor:
    """Concatenate batches, as floats if their types differ. A folder may mix 8-bit and 16-bit images."""
    if len({batch.dtype for batch in batches}) > 1:
        batches = [as_floats(batch) for batch in batches]
    return torch.cat(batches)


def _collate(pairs: list[tuple[Tensor, int]]) -> Batch:
    return concatenate([image[None] for image, _ in pairs]), torch.tensor([label for _, label in pairs])


def _delay_signals(worker_id: int) -> None:
    """Keep a worker alive until the run has saved a checkpoint. Slurm, torchrun and Ctrl-C signal every process."""

    def exit_later(*_: object) -> None:
        timer = threading.Timer(_SIGTERM_GRACE_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, exit_later)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _workers_start_slowly() -> bool:
    """Return True unless workers are forked. Any other worker imports torch again, which takes seconds."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method != "fork"


@contextmanager
def _borrow_loader(split: Split, purpose: str, workers: int, create: Callable[..., DataLoader]) -> Iterator[DataLoader]:
    """Yield a loader for the split's items. Workers that start slowly are kept for the next pass."""
    is_persistent = workers > 0 and _workers_start_slowly()
    key = ("loader", purpose, workers)
    items, loader = split.cache.pop(key, (None, None))  # while it is in use, no other pass can take it
    if items is not split.items:
        loader = create(num_workers=workers, worker_init_fn=_delay_signals, persistent_workers=is_persistent)
    try:
        yield loader
    finally:
        if is_persistent:
            split.cache[key] = (split.items, loader)


@dataclass(frozen=True)
class _BatchDecoder(Dataset):
    """A dataset in which each key selects a whole batch."""

    items: Sequence[tuple[Picture, int]]
    preprocess: Preprocessor

    def __getitem__(self, key: BatchKey) -> Batch | UsageError:
        seed, positions = key
        if seed:
            seed_all(*seed)
        try:
            pairs = [self.items[position] for position in positions.tolist()]
            return _collate([(self.preprocess(image), label) for image, label in pairs])
        except UsageError as error:
            return error  # if a worker raised it, the message would be wrapped in a traceback


def decode_batches(split: Split, preprocess: Preprocessor, keys: list[BatchKey], workers: int) -> Iterator[Batch]:
    """Yield one batch for each key."""
    create = partial(DataLoader, _BatchDecoder(split.items, preprocess), None, sampler=[], generator=torch.Generator())
    with _borrow_loader(split, repr(preprocess), workers if len(keys) > 2 else 0, create) as loader:
        loader.sampler[:] = keys  # type: ignore[index]
        for batch in loader:
            if isinstance(batch, UsageError):
                raise batch
            yield batch


def stream_batches(
    split: Split, preprocess: Preprocessor, batch_size: int, workers: int, drop_last: bool
) -> Iterator[Batch]:
    """Yield the batches of a streamed timm dataset, whose reader divides it among processes and workers."""
    split.items.transform = Compose([partial(from_pillow, name=split.origin), preprocess])
    split.items.set_loader_cfg(num_workers=workers)
    create = partial(DataLoader, split.items, batch_size, collate_fn=_collate, drop_last=drop_last)
    with _borrow_loader(split, f"{preprocess} {batch_size} {drop_last}", workers, create) as loader:
        yield from loader


def needs_no_decoding(split: Split, config: InputConfig) -> bool:
    """Return True if the items are an array of inputs that already have the right shape."""
    is_uncropped_array = isinstance(split.items, Arrays) and config["crop_pct"] == 1
    return is_uncropped_array and split.items.inputs.shape[1:] == tuple(config["input_size"])


def slice_batch(items: Arrays, positions: np.ndarray) -> Batch:
    return items.inputs[torch.from_numpy(positions)], torch.from_numpy(items.labels[positions])


def resized_batches(split: Split, config: InputConfig, batches: list[np.ndarray], workers: int) -> Iterator[Batch]:
    """Yield a batch for each array of indices, resized and cropped as for evaluation."""
    if needs_no_decoding(split, config):
        return (slice_batch(split.items, split.positions(indices)) for indices in batches)
    keys: list[BatchKey] = [((), split.positions(indices)) for indices in batches]
    return decode_batches(split, Preprocessor.for_evaluation(config), keys, workers)


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """Copy through pinned memory, so that the host does not wait for the device's pending work."""
    if not tensor.is_cpu or torch.device(device).type in ("cpu", "mps"):  # Apple's GPUs have no pinned memory
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def prefetch(batches: Iterable[Batch], device: torch.device | str) -> Iterator[Batch]:
    """Yield batches on the device, starting each copy before the previous batch is used."""
    if torch.device(device).type == "cpu":
        yield from batches
        return
    pending: list[Batch] = []
    for images, labels in batches:
        pending.append((to_device(images, device), to_device(labels, device)))
        if len(pending) == 2:
            yield pending.pop(0)
    yield from pending
