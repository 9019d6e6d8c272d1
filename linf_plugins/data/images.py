"""From image files to 8-bit pictures, or where their pixels are finer, to floats in [0, 1]."""

import mimetypes
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ..utils.errors import UsageError

Picture = Image.Image | Tensor
"""A grey or RGB image of 8 bits, or a (C, H, W) tensor."""
SIXTEEN_BIT_MAX = 65535
_LIGHT = 200
"""Ink that is all at least this bright, of 255, would vanish on white."""
_UNREADABLE = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


@cache
def _is_image_suffix(suffix: str) -> bool:
    """Also one that Pillow cannot read, such as .heic: that file is then refused, and not left out."""
    is_pillows = Image.registered_extensions().get(suffix) in (*Image.OPEN, "MPO")
    return is_pillows or mimetypes.types_map.get(suffix, "").startswith("image/")


def is_image(path: Path) -> bool:
    if _is_image_suffix(path.suffix.lower()):
        return True
    with suppress(*_UNREADABLE), Image.open(path):
        return True
    return False


def scaled(pixels: Tensor, white: float, name: str) -> Tensor:
    """Integer pixels as floats in [0, 1]."""
    floats = pixels.float()
    if floats.min() < 0 or floats.max() > white:
        raise UsageError(f"{name} has pixels from {floats.min():g} to {floats.max():g}, but --pixel-max is {white:g}")
    return floats / white


def _without_transparency(image: Image.Image) -> Image.Image:
    """On white, as a viewer shows it, or on black if all that is visible is nearly white."""
    rgba = image.convert("RGBA")
    visible = np.asarray(rgba.convert("L"))[np.asarray(rgba.getchannel("A")) > 0]
    background = "black" if visible.size and visible.min() >= _LIGHT else "white"
    return Image.alpha_composite(Image.new("RGBA", rgba.size, background), rgba).convert("RGB")


def _as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image, np.float32))).movedim(2, 0)


def from_pillow(image: Image.Image, name: str, pixel_max: float | None = None) -> Picture:
    """Pillow's own `convert` clips wide pixels, and shows the colours that transparent ones hide."""
    if image.mode == "F":
        pixels = _as_tensor(image)
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise UsageError(
                f"{name} has floating-point pixels from {pixels.min():g} to {pixels.max():g}, not in [0, 1]"
            )
        return pixels
    if image.mode.startswith("I"):
        return scaled(_as_tensor(image), pixel_max or SIXTEEN_BIT_MAX, name)
    if image.has_transparency_data:
        image = _without_transparency(image)
    image = image if image.mode in ("L", "RGB") else image.convert("RGB")
    return scaled(_as_tensor(image), pixel_max, name) if pixel_max and pixel_max < 255 else image


def _upright(stored: Image.Image) -> Image.Image:
    stored.load()
    try:
        return ImageOps.exif_transpose(stored)
    except Exception:  # damaged EXIF raises errors of many types, and the pixels are sound
        return stored.copy()


def _raw_mode(stored: Any) -> str:
    arguments = stored.tile[0][3] if getattr(stored, "tile", None) else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def has_sixteen_bits(stored: Image.Image) -> bool:
    """Of a file that is open, but not yet decoded."""
    return stored.mode.startswith("I") or _raw_mode(stored).endswith((";16B", ";16L", ";16N"))


def _low_bytes(path: str) -> Image.Image:
    """Of 16-bit colour, Pillow keeps the high bytes. Told that the byte order is the other one, it keeps the low."""
    with Image.open(path) as stored:
        mode = _raw_mode(stored).replace("16N", "16L" if sys.byteorder == "little" else "16B")
        swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
        stored.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in stored.tile
        ]
        return _upright(stored)


def read_image(path: str, pixel_max: float | None = None) -> Picture:
    try:
        with Image.open(path) as stored:
            is_deep_colour = has_sixteen_bits(stored) and not stored.mode.startswith("I")
            is_tiff, pages = stored.format == "TIFF", getattr(stored, "n_frames", 1)
            image = _upright(stored)
        if is_deep_colour:
            low = _low_bytes(path)
    except _UNREADABLE as error:
        raise UsageError(f"{path} cannot be read as an image: {error}") from error
    if is_tiff and pages > 1:
        raise UsageError(f"{path} is a stack of {pages} images; save each in a file of its own")
    if is_tiff and image.mode == "I" and not pixel_max:
        raise UsageError(f"{path} has signed or 32-bit pixels, whose range is unknown; give --pixel-max")
    if not is_deep_colour:
        return from_pillow(image, path, pixel_max)
    pixels = 256 * _as_tensor(image) + _as_tensor(low)
    if image.mode not in ("RGB", "RGBA") or (pixels[3:] < SIXTEEN_BIT_MAX).any():
        raise UsageError(f"{path} has 16-bit pixels that are transparent, or are not RGB; save it as grey or RGB")
    return scaled(pixels[:3], pixel_max or SIXTEEN_BIT_MAX, path)


def check_range_is_used(brightest: list[float], origin: str) -> None:
    """Cameras and scanners write 10 to 14 bits into 16, and do not say so. `brightest` is of each such image."""
    if brightest and max(brightest) < 1 / 4:
        raise UsageError(
            f"{origin} has 16-bit pixels that reach only about {round(max(brightest) * SIXTEEN_BIT_MAX):,} of 65,535; "
            "give --pixel-max with the value of white, such as 4095 for 12 bits"
        )


def is_finer_than_eight_bits(image: Tensor) -> bool:
    return image.is_floating_point() and bool(((255 * image).round() - 255 * image).abs().max() > 1e-3)


def as_pillow(image: Picture) -> Image.Image:
    """Floats are rounded to 8 bits."""
    if not isinstance(image, Tensor):
        return image
    if image.ndim != 3 or len(image) not in (1, 3):
        raise UsageError(f"this needs grey or RGB images, but an input has the shape {tuple(image.shape)}")
    return to_pil_image((255 * image).round().byte() if image.is_floating_point() else image)
