"""The size at which a model meets a dataset's images."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from ..utils.errors import UsageError
from .images import Picture
from .split import Split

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
