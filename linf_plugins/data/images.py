"""From image files, and tensors, to 8-bit grey or RGB pictures."""

import warnings

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ..errors import UsageError

_LIGHT = 200
"""Ink that is all at least this bright, of 255, would vanish on white."""


def _without_transparency(image: Image.Image) -> Image.Image:
    """On white, as a viewer shows it, or on black if all that is visible is nearly white."""
    rgba = image.convert("RGBA")
    visible = np.asarray(rgba.convert("L"))[np.asarray(rgba.getchannel("A")) > 0]
    background = "black" if visible.size and visible.min() >= _LIGHT else "white"
    return Image.alpha_composite(Image.new("RGBA", rgba.size, background), rgba).convert("RGB")


def _from_floats(image: Image.Image, name: str) -> Image.Image:
    pixels = np.asarray(image)
    if not 0 <= pixels.min() <= pixels.max() <= 1:
        raise UsageError(f"{name} has floating-point pixels from {pixels.min():g} to {pixels.max():g}, not in [0, 1]")
    return Image.fromarray((255 * pixels).round().astype(np.uint8))


def _from_sixteen_bits(image: Image.Image, name: str) -> Image.Image:
    pixels = np.asarray(image)
    if 0 < pixels.max() < 256:
        warnings.warn(f"{name} has 16-bit pixels that are all below 256, so it is read as black", stacklevel=1)
    return Image.fromarray((pixels >> 8).astype(np.uint8))


def eight_bit(image: Image.Image, name: str) -> Image.Image:
    """Pillow's own `convert` clips wide pixels, and shows the colours that transparent ones hide."""
    if image.mode == "F":
        return _from_floats(image, name)
    if image.mode.startswith("I"):
        return _from_sixteen_bits(image, name)
    if image.has_transparency_data:
        return _without_transparency(image)
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def read_image(path: str) -> Image.Image:
    try:
        with Image.open(path) as stored:
            image, is_tiff = ImageOps.exif_transpose(stored), stored.format == "TIFF"
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} cannot be read as an image: {error}") from error
    if is_tiff and image.mode == "I":
        raise UsageError(f"{path} has signed or 32-bit pixels, whose range is unknown; save it with 8 or 16 bits")
    return eight_bit(image, path)


def as_picture(image: Image.Image | Tensor) -> Image.Image:
    """A (C, H, W) tensor in [0, 1] is rounded to 8 bits."""
    if not isinstance(image, Tensor):
        return image
    if image.ndim != 3 or len(image) not in (1, 3) or image.min() < 0 or image.max() > 1:
        raise UsageError(
            f"only grey or RGB images in [0, 1] can be resized or augmented, and an input of shape "
            f"{tuple(image.shape)} would have to be; give inputs of the shape that the model takes"
        )
    return to_pil_image((255 * image).round().byte())
