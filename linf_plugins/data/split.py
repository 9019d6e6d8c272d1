"""One part of a dataset, whatever it is read from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from PIL import Image
from torch.utils.data import IterableDataset

from ..errors import UsageError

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
class Split:
    items: Any
    """Pairs of a PIL image and a label: anything that can be indexed, or an `IterableDataset`."""
    num_classes: int | None = None
    names: Sequence[str] | None = None
    """The classes' names, where folders give them."""
    chosen: np.ndarray | None = None
    """The items that belong to the split, if not all do."""
    relabel: np.ndarray | None = None
    """What each label becomes."""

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
        numbers = {name: n for n, name in enumerate(names)}
        if unknown := [name for name in self.names or () if name not in numbers]:
            raise UsageError(f"the class folder {unknown[0]!r} is not a class of {owner}")
        return replace(
            self, num_classes=len(names), names=names, relabel=np.array([numbers[name] for name in self.names or ()])
        )

    def examples(self, count: int) -> Iterator[Image.Image]:
        """Up to `count` images, from all over the split."""
        if self.streamed:
            return (image for image, _ in islice(self.items, count))
        spread = np.unique(np.linspace(0, len(self) - 1, count).astype(int))
        return (self.items[int(n)][0] for n in self.positions(spread))


def _is_grey(image: Image.Image) -> bool:
    return image.mode == "L" or not np.ptp(np.asarray(image.convert("RGB")), axis=-1).any()


def describe_images(split: Split) -> tuple[int, int, int]:
    """The input size that suits a small model: the images' own where they are small and alike, otherwise 32 × 32."""
    grey, sizes = zip(*((_is_grey(image), image.size) for image in split.examples(256)), strict=True)
    width, height = max(sorted(set(sizes)), key=sizes.count)
    if max(width, height) > _LARGEST_NATIVE or 2 * sizes.count((width, height)) < len(sizes):
        width = height = _USUAL_SIDE
    return 1 if all(grey) else 3, height, width
