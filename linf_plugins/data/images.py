"""Read image files as 8-bit PIL images, or as floats in [0, 1] if their pixels have more bits."""

import mimetypes
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ..utils.errors import UsageError

Picture = Image.Image | Tensor
"""An 8-bit grey or RGB image, or a tensor of shape (C, H, W)."""
MAX_8_BIT = 255
MAX_16_BIT = 65535

_MIN_LIGHT_FOREGROUND = 200
"""A drawing whose visible pixels are all at least this bright would vanish on a white background."""
_MAX_DARK_VALUE = {MAX_8_BIT: 16, MAX_16_BIT: MAX_16_BIT // 4}
"""A dataset with no brighter pixel than this probably has fewer bits than its type."""
_READ_ERRORS = (OSError, SyntaxError, ValueError, Image.DecompressionBombError)


@cache
def _is_image_suffix(suffix: str) -> bool:
    """Include formats that Pillow cannot read, such as .heic, so that such a file is refused instead of skipped."""
    is_supported = Image.registered_extensions().get(suffix) in (*Image.OPEN, "MPO")
    return is_supported or mimetypes.types_map.get(suffix, "").startswith("image/")


def is_image(path: Path) -> bool:
    """Return True if the file has an image suffix, or if Pillow recognises its content."""
    if _is_image_suffix(path.suffix.lower()):
        return True
    with suppress(*_READ_ERRORS), Image.open(path):
        return True
    return False


def scale_pixels(pixels: Tensor, white: float, name: str) -> Tensor:
    """Return integer pixels as floats in [0, 1]."""
    floats = pixels.float()
    if floats.min() < 0 or floats.max() > white:
        raise UsageError(f"{name} has pixels from {floats.min():g} to {floats.max():g}, but --pixel-max is {white:g}")
    return floats / white


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite on white, as a viewer would, or on black if everything visible is nearly white."""
    rgba = image.convert("RGBA")
    visible = np.asarray(rgba.convert("L"))[np.asarray(rgba.getchannel("A")) > 0]
    background = "black" if visible.size and visible.min() >= _MIN_LIGHT_FOREGROUND else "white"
    return Image.alpha_composite(Image.new("RGBA", rgba.size, background), rgba).convert("RGB")


def _as_tensor(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image, np.float32))).movedim(2, 0)


def from_pillow(image: Image.Image, name: str, pixel_max: float | None = None) -> Picture:
    """Convert an image of any mode. Pillow's `convert` would clip 16-bit pixels and expose transparent colours."""
    if image.mode == "F":
        pixels = _as_tensor(image)
        if not 0 <= pixels.min() <= pixels.max() <= 1:
            raise UsageError(
                f"{name} has floating-point pixels from {pixels.min():g} to {pixels.max():g}; scale them to [0, 1]"
            )
        return pixels
    if image.mode.startswith("I"):
        return scale_pixels(_as_tensor(image), pixel_max or MAX_16_BIT, name)
    if image.has_transparency_data:
        image = _remove_transparency(image)
    if image.mode not in ("L", "RGB"):
        image = image.convert("RGB")
    if pixel_max and pixel_max < MAX_8_BIT:
        return scale_pixels(_as_tensor(image), pixel_max, name)
    return image


def _load_upright(stored: Image.Image) -> Image.Image:
    stored.load()
    try:
        return ImageOps.exif_transpose(stored)
    except Exception:  # damaged EXIF data raises errors of many types, but the pixels are intact
        return stored.copy()


def _raw_mode(stored: ImageFile.ImageFile) -> str:
    arguments = stored.tile[0][3] if getattr(stored, "tile", None) else ""
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _has_16_bit_colour(stored: ImageFile.ImageFile) -> bool:
    """Inspect a file that is open but not yet decoded."""
    return not stored.mode.startswith("I") and _raw_mode(stored).endswith((";16B", ";16L", ";16N"))


def _read_low_bytes(path: str) -> Image.Image:
    """Pillow keeps only the high bytes of 16-bit colour. Swapping the declared byte order gives the low ones."""
    with Image.open(path) as stored:
        mode = _raw_mode(stored).replace("16N", "16L" if sys.byteorder == "little" else "16B")
        swapped = mode[:-1] + ("L" if mode.endswith("B") else "B")
        stored.tile = [
            tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
            for tile in stored.tile
        ]
        return _load_upright(stored)


def read_image(path: str, pixel_max: float | None = None) -> Picture:
    """Read an image file, upright and without loss of precision."""
    try:
        with Image.open(path) as stored:
            has_16_bit_colour = _has_16_bit_colour(stored)
            is_tiff = stored.format == "TIFF"
            pages = getattr(stored, "n_frames", 1)
            image = _load_upright(stored)
        low_bytes = _read_low_bytes(path) if has_16_bit_colour else None
    except _READ_ERRORS as error:
        raise UsageError(f"{path} cannot be read as an image: {error}") from error
    if is_tiff and pages > 1:
        raise UsageError(f"{path} is a stack of {pages} images; save each in its own file")
    if is_tiff and image.mode == "I" and not pixel_max:
        raise UsageError(f"{path} has signed or 32-bit pixels, whose range is unknown; give --pixel-max")
    if low_bytes is None:
        return from_pillow(image, path, pixel_max)
    pixels = 256 * _as_tensor(image) + _as_tensor(low_bytes)
    if image.mode not in ("RGB", "RGBA") or (pixels[3:] < MAX_16_BIT).any():
        raise UsageError(f"{path} has 16-bit pixels that are transparent or not RGB; save it as grey or RGB")
    return scale_pixels(pixels[:3], pixel_max or MAX_16_BIT, path)


def brightest_pixel(image: Picture) -> tuple[int, int]:
    """Return the largest stored value of an integer image that was read without `pixel_max`, and its type's limit."""
    if isinstance(image, Tensor) and image.is_floating_point():
        return round(float(image.max()) * MAX_16_BIT), MAX_16_BIT
    return int(np.asarray(image).max()), MAX_8_BIT


def check_range_is_used(peaks: Iterable[tuple[int, int]], origin: str) -> None:
    """Raise if integer images use only the bottom of their type's range. `peaks` yields `brightest_pixel` of some.

    Scanners write 10 to 14 bits into 16 without saying so, and masks hold only 0 and 1.
    """
    brightest = (0, MAX_8_BIT)
    for value, limit in peaks:
        if value > _MAX_DARK_VALUE[limit]:
            return
        brightest = max(brightest, (value, limit))
    value, limit = brightest
    if value:
        raise UsageError(
            f"{origin} has {limit.bit_length()}-bit pixels that reach only about {value:,} of {limit:,}; give "
            f"--pixel-max with the value of white, such as 1 for masks, 4095 for 12 bits, or {limit} if they are dark"
        )


def is_finer_than_eight_bits(image: Tensor) -> bool:
    """Return True if rounding the image to 8 bits would change it."""
    return image.is_floating_point() and bool(((255 * image).round() - 255 * image).abs().max() > 1e-3)


def as_pillow(image: Picture) -> Image.Image:
    """Return a PIL image, rounding floats to 8 bits."""
    if not isinstance(image, Tensor):
        return image
    if image.ndim != 3 or len(image) not in (1, 3):
        raise UsageError(f"grey or RGB images are required, but an input has the shape {tuple(image.shape)}")
    return to_pil_image((255 * image).round().byte() if image.is_floating_point() else image)
