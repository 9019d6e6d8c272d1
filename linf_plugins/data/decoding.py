"""Turn the items of a split into batches of one size."""

import os
import random
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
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

_GRACE_SECONDS = 60


def eval_transform(config: dict[str, Any]) -> Callable:
    """From a PIL image to uint8 pixels, resized and cropped as the timm data config says."""
    return create_transform(**config, normalize=False)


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
    needs_pillow: bool = False

    @classmethod
    def for_evaluation(cls, config: dict[str, Any]) -> "Prepare":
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
                return self._without_rounding(as_floats(image), self.transform)
        if channels not in (1, 3):
            raise UsageError(f"images can be read with 1 or 3 channels, but the model takes {channels}")
        return self.transform(as_pillow(image).convert("L" if channels == 1 else "RGB"))

    def _without_rounding(self, image: Tensor, transform: Callable) -> Tensor:
        if (len(image), self.input_size[0]) in ((1, 3), (3, 1)):
            image = image.expand(3, -1, -1) if len(image) == 1 else rgb_to_grayscale(image)
        if len(image) != self.input_size[0]:
            raise UsageError(f"the model takes {self.input_size[0]} channel(s), but the images have {len(image)}")
        with as_usage_error(f"images of shape {tuple(image.shape)} cannot take this resizing or augmentation"):
            return transform(image).clamp(0, 1)


def as_floats(inputs: Tensor) -> Tensor:
    floats = inputs.to(torch.float32, memory_format=torch.contiguous_format)
    # By a plain number, CUDA multiplies by the reciprocal instead, and some pixels come out a last bit off.
    return floats.div_(floats.new_full((), 255)) if inputs.dtype == torch.uint8 else floats


def joined(parts: list[Tensor]) -> Tensor:
    """Batches as one. A folder may hold images of 8 bits beside finer ones."""
    return torch.cat(list(map(as_floats, parts)) if len({part.dtype for part in parts}) > 1 else parts)


def _outlive_sigterm(_: int) -> None:
    """Slurm and torchrun signal every process. A worker that died at once would take the run down before it saves."""

    def linger(*_: Any) -> None:
        timer = threading.Timer(_GRACE_SECONDS, os._exit, [0])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, linger)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process too


def _stacked(pairs: list[tuple[Tensor, int]]) -> Batch:
    return joined([image[None] for image, _ in pairs]), torch.tensor([label for _, label in pairs])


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
            return _stacked([(self.prepare(image), label) for image, label in pairs])
        except UsageError as error:
            return error  # raised in a worker, it would come back wrapped in a traceback


def decoded(items: Any, prepare: Prepare, keys: list, workers: int) -> Iterator[Batch]:
    workers = workers if len(keys) > 2 else 0
    loader: DataLoader = DataLoader(
        _Decoder(items, prepare),
        None,
        sampler=keys,
        num_workers=workers,
        worker_init_fn=_outlive_sigterm,
        generator=torch.Generator(),
    )
    for batch in loader:
        if isinstance(batch, UsageError):
            raise batch
        yield batch


def streamed(split: Split, prepare: Prepare, batch_size: int, workers: int, drop_last: bool) -> Iterable[Batch]:
    """timm's readers share a stream out among processes and workers themselves."""
    split.items.transform = Compose([partial(from_pillow, name=split.origin), prepare])
    split.items.set_loader_cfg(num_workers=workers)
    return DataLoader(
        split.items,
        batch_size,
        num_workers=workers,
        collate_fn=_stacked,
        drop_last=drop_last,
        worker_init_fn=_outlive_sigterm,
    )


def is_ready(split: Split, config: dict[str, Any]) -> bool:
    """Whether the items are an array whose inputs have the right shape already."""
    is_uncropped = isinstance(split.items, Arrays) and config["crop_pct"] == 1
    return is_uncropped and split.items.inputs.shape[1:] == tuple(config["input_size"])


def sliced(items: Arrays, positions: np.ndarray) -> Batch:
    return items.inputs[torch.from_numpy(positions)], torch.from_numpy(items.labels[positions])


def sized(split: Split, config: dict[str, Any], batches: list[np.ndarray], workers: int) -> Iterator[Batch]:
    """Batches that are resized and cropped as for evaluation."""
    if is_ready(split, config):
        return (sliced(split.items, split.positions(indices)) for indices in batches)
    return decoded(split.items, Prepare.for_evaluation(config), [((), split.positions(at)) for at in batches], workers)


LARGEST_NATIVE = 64
"""Images with no longer side are used at their own size."""
_USUAL_SIDE = 32


def _shape(image: Picture) -> tuple[int, int, int]:
    """An image whose colours are all grey has one channel."""
    pixels = image.movedim(0, 2).numpy() if isinstance(image, Tensor) else np.atleast_3d(np.asarray(image))
    return 3 if np.ptp(pixels[..., :3], axis=2).any() else 1, pixels.shape[0], pixels.shape[1]


def _usual_shape(split: Split) -> tuple[int, Sequence[int] | None]:
    """The channels, and the height and width that most images have, if there is such a size."""
    shapes = [_shape(image) for image, _ in split.examples(256)]
    sizes = [shape[1:] for shape in shapes]
    usual = max(sorted(set(sizes)), key=sizes.count)
    return max(shape[0] for shape in shapes), usual if 2 * sizes.count(usual) >= len(sizes) else None


def shape_for_a_new_model(split: Split) -> tuple[int, ...]:
    """The images' own where they are small and alike, or are arrays, and otherwise 32 × 32."""
    if split.shape:
        return split.shape
    channels, sides = _usual_shape(split)
    return (channels, *sides) if sides and max(sides) <= LARGEST_NATIVE else (channels, _USUAL_SIDE, _USUAL_SIDE)


def own_shape(split: Split, side: int | None = None) -> tuple[int, ...]:
    """For a model that does not say what it takes: the images' own shape, or `side` pixels square."""
    if split.shape:
        return (split.shape[0], side, side) if side and len(split.shape) == 3 else split.shape
    channels, sides = _usual_shape(split)
    if side:
        return channels, side, side
    if not sides:
        raise UsageError("the images differ in size, and the model does not say which it takes; give --img-size")
    return channels, *sides


def to_device(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy from ordinary memory would wait for all the device's pending work. One from pinned memory does not."""
    if not tensor.is_cpu or torch.device(device).type in ("cpu", "mps"):  # Apple's GPUs have no pinned memory
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


def prefetch(batches: Iterable[Batch], device: torch.device | str) -> Iterator[Batch]:
    """Each batch is on its way to the device before the one before it is used."""
    if torch.device(device).type == "cpu":
        yield from batches
        return
    waiting: list[Batch] = []
    for images, labels in batches:
        waiting.append((to_device(images, device), to_device(labels, device)))
        if len(waiting) == 2:
            yield waiting.pop(0)
    yield from waiting
