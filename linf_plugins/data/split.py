"""One part of a dataset, whatever it is read from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from torch.utils.data import IterableDataset

from ..errors import UsageError
from .class_names import all_matched, places_of

_LARGEST_NATIVE = 64
_USUAL_SIDE = 32


@dataclass(frozen=True)
class ArrayImages:
    pixels: np.ndarray
    """uint8, (N, H, W) or (N, H, W, 3)."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(self.pixels[index]), int(self.labels[index])


@dataclass(frozen=True)
class TensorInputs:
    inputs: Tensor
    """float32, (N, ...)."""
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.inputs[index], int(self.labels[index])


@dataclass(frozen=True)
class Split:
    items: Any
    """Pairs of a PIL image, or a float tensor, and a label: anything that can be indexed, or an `IterableDataset`."""
    num_classes: int | None = None
    names: Sequence[str] | None = None
    """The classes' names, where folders give them."""
    chosen: np.ndarray | None = None
    """The items that belong to the split, if not all do."""
    relabel: np.ndarray | None = None
    """What each label becomes."""
    origin: str = "the data"
    """Where the labels are from, for messages."""
    shape: tuple[int, ...] | None = None
    """That of one input, where the user gave arrays or tensors."""
    fixed: bool = True
    """Whether items are 8-bit images that never change, and so can be decoded once and kept."""
    is_mapped: bool = False
    """Whether `--class-map` gave the labels, which then are the model's own."""

    @property
    def streamed(self) -> bool:
        return isinstance(self.items, IterableDataset)

    def __len__(self) -> int:
        return len(self.items if self.chosen is None else self.chosen)

    def positions(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.chosen is None else self.chosen[indices]

    def subset(self, indices: np.ndarray) -> "Split":
        if self.streamed:
            raise UsageError("a streamed dataset cannot be divided; name a split for evaluation with --val-split")
        return replace(self, chosen=self.positions(indices))

    def labelled_as(self, names: Sequence[str], owner: str) -> "Split":
        """Number the classes as `names` does."""
        own = self.names or ()
        numbers = all_matched(own, places_of(own, [[name] for name in names]), owner)
        return replace(self, num_classes=len(names), names=names, relabel=np.array(numbers))

    def examples(self, count: int) -> Iterator[Any]:
        """Up to `count` images, from all over the split."""
        if self.streamed:
            return (image for image, _ in islice(self.items, count))
        spread = np.unique(np.linspace(0, len(self) - 1, count).astype(int))
        return (self.items[int(n)][0] for n in self.positions(spread))


def _is_grey(image: Image.Image) -> bool:
    return image.mode == "L" or not np.ptp(np.asarray(image.convert("RGB")), axis=-1).any()


def _usual_shape(split: Split) -> tuple[int, tuple[int, int] | None]:
    """The channels, and the height and width that most images have, if there is such a size."""
    grey, sizes = zip(*((_is_grey(image), image.size) for image in split.examples(256)), strict=True)
    width, height = usual = max(sorted(set(sizes)), key=sizes.count)
    return 1 if all(grey) else 3, (height, width) if 2 * sizes.count(usual) >= len(sizes) else None


def describe_images(split: Split) -> tuple[int, ...]:
    """The input size that suits a small model: the images' own where they are small and alike, otherwise 32 × 32."""
    if split.shape:
        return split.shape
    channels, sides = _usual_shape(split)
    return (channels, *sides) if sides and max(sides) <= _LARGEST_NATIVE else (channels, _USUAL_SIDE, _USUAL_SIDE)


def native_shape(split: Split, side: int | None = None) -> tuple[int, ...]:
    """The input size for a model that states none: the images' own, or `side` pixels square."""
    if split.shape:
        return (split.shape[0], side, side) if side and len(split.shape) == 3 else split.shape
    channels, sides = _usual_shape(split)
    if side:
        return channels, side, side
    if not sides:
        raise UsageError("the images differ in size, and the model does not say which it takes; give --img-size")
    return channels, *sides
