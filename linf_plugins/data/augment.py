"""Training augmentation: timm's, one image at a time, and cheap crops and flips, one batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from timm.data import create_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import Compose

from ..utils.errors import UsageError, as_usage_error
from ..utils.options import Options, flag
from ..utils.values import ListOf, boolean, fraction, integer, number, one_of, string
from .decoding import to_device


def warp(images: Tensor, std: float) -> Tensor:
    """Displace the pixels of each image by a smooth random field, whose control points move by `std` pixels.

    The field is a 4 × 4 grid of Gaussian displacements, interpolated bilinearly. Sampling takes the nearest pixel, so
    the result has no values that the image did not have. Blurred edges would be a shift in distribution on MNIST.
    """
    count, channels, height, width = images.shape
    control_points = std * torch.randn(count, 2, 4, 4, device=images.device)
    field = F.interpolate(control_points, (height, width), mode="bilinear", align_corners=True).round().long()
    rows = (field[:, 0] + torch.arange(height, device=images.device)[:, None]).clamp(0, height - 1)
    columns = (field[:, 1] + torch.arange(width, device=images.device)).clamp(0, width - 1)
    sources = (rows * width + columns).view(count, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, sources).view(images.shape)


@dataclass(frozen=True)
class AugmentationConfig(Options):
    no_aug: bool = flag(False, boolean, "no crops, flips, colour changes or erasing")
    train_crop_mode: str = flag(
        "rrc", one_of("pad", "rrc", "rkrc", "rkrr"), "pad is a random window of the padded image; the others are timm's"
    )
    crop_pad: int = flag(0, integer(0, 256), "pixels of padding on each side")
    crop_prob: float = flag(1.0, fraction, "the chance that pad's window is random, and not the central one")
    pad_mode: str = flag("edge", one_of("edge", "zeros"), "what the padding holds", needs="crop_pad")
    warp: float = flag(0.0, number(0, 256), "the standard deviation, in pixels, of a smooth random warp")
    scale: list[float] | None = flag(
        None, ListOf(number(), 2), "the range of a random crop's area", needs="train_crop_mode=rrc|rkrc|rkrr"
    )
    ratio: list[float] | None = flag(
        None, ListOf(number(), 2), "the range of a random crop's aspect", needs="train_crop_mode=rrc|rkrc|rkrr"
    )
    hflip: float = flag(0.5, fraction, "the chance of a horizontal flip")
    vflip: float = flag(0.0, fraction, "the chance of a vertical flip")
    color_jitter: float = flag(0.4, number(), "the strength of colour jitter; --aa turns it off")
    color_jitter_prob: float | None = flag(
        None, fraction, "the chance of colour jitter; by default always", needs="color_jitter"
    )
    grayscale_prob: float = flag(0.0, fraction, "the chance of turning an image grey")
    gaussian_blur_prob: float = flag(0.0, fraction, "the chance of blurring it")
    aug_repeats: float = flag(0.0, number(), "draw each image so many times in a row; an epoch keeps its length")
    aa: str | None = flag(None, string, "a RandAugment or AutoAugment policy, such as rand-m9-n2")
    train_interpolation: str = flag("random", one_of("random", "bilinear", "bicubic"), "resizing in training")
    reprob: float = flag(0.0, fraction, "the chance of random erasing")
    remode: str = flag("pixel", one_of("pixel", "rand", "const"), "what erasing fills in", needs="reprob")
    recount: int = flag(1, integer(1, 1000), "the most erased blocks", needs="reprob")

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.aug_repeats < 1:
            raise UsageError("--aug-repeats must be 0 for none, or at least 1")


IMAGE_AUGMENTATIONS = tuple(
    name for name in AugmentationConfig.flags() if name not in ("no_aug", "aug_repeats", "train_interpolation")
)
"""The settings that have no effect with `no_aug` or on tabular input."""


def resize_config(augmentation: AugmentationConfig, config: dict[str, Any]) -> dict[str, Any] | None:
    """The data config that sizes images before `on_image`, if they are sized the same way every time."""
    if len(config["input_size"]) != 3:
        return config
    if augmentation.no_aug:
        interpolation = "bilinear" if augmentation.train_interpolation == "random" else augmentation.train_interpolation
        return {**config, "crop_pct": 1.0, "crop_mode": "squash", "interpolation": interpolation}
    if augmentation.train_crop_mode != "pad":
        return None
    channels, *sides = config["input_size"]
    crop = min(config["crop_pct"], 1.0)
    return {**config, "input_size": (channels, *(int(side / crop) for side in sides)), "crop_pct": 1.0}


def image_transform(augmentation: AugmentationConfig, config: dict[str, Any]) -> Callable | None:
    """The random steps that need a PIL image, ending in uint8 pixels, if there are any."""
    if augmentation.no_aug or len(config["input_size"]) != 3:
        return None
    pads = augmentation.train_crop_mode == "pad"
    if pads and not (
        augmentation.aa or augmentation.color_jitter or augmentation.grayscale_prob or augmentation.gaussian_blur_prob
    ):
        return None
    with as_usage_error(f"timm does not understand --aa {augmentation.aa}"):
        crop, colour, to_pixels = create_transform(
            config["input_size"],
            is_training=True,
            train_crop_mode=None if pads else augmentation.train_crop_mode,
            scale=augmentation.scale,
            ratio=augmentation.ratio,
            hflip=0.0,
            color_jitter=augmentation.color_jitter or None,  # type: ignore[arg-type]
            color_jitter_prob=augmentation.color_jitter_prob,
            grayscale_prob=augmentation.grayscale_prob,
            gaussian_blur_prob=augmentation.gaussian_blur_prob,
            auto_augment=augmentation.aa,
            interpolation=augmentation.train_interpolation,
            mean=config["mean"],
            normalize=False,
            separate=True,
        )
    return Compose([colour, to_pixels] if pads else [crop, colour, to_pixels])


def augment_batch(augmentation: AugmentationConfig, images: Tensor, config: dict[str, Any]) -> Tensor:
    if augmentation.no_aug or images.ndim != 4:
        return images
    count, (_, height, width) = len(images), config["input_size"]
    if augmentation.crop_pad:
        images = F.pad(
            images, [augmentation.crop_pad] * 4, "replicate" if augmentation.pad_mode == "edge" else "constant"
        )
    if images.shape[2:] != (height, width):
        windows = images.unfold(2, height, 1).unfold(3, width, 1)
        top, left = (torch.randint(choices, (count,), device=images.device) for choices in windows.shape[2:4])
        if augmentation.crop_prob < 1:
            moved = torch.rand(count, device=images.device) < augmentation.crop_prob
            top, left = top.where(moved, windows.shape[2] // 2), left.where(moved, windows.shape[3] // 2)
        images = windows[torch.arange(count, device=images.device), :, top, left]
    if augmentation.warp:
        images = warp(images, augmentation.warp)
    for chance, axis in ((augmentation.hflip, 3), (augmentation.vflip, 2)):
        if chance:
            images = images.flip(axis).where(torch.rand(count, 1, 1, 1, device=images.device) < chance, images)
    if augmentation.reprob:  # timm fills with noise in normalised units, which would leave the pixel range
        mean, std = (to_device(torch.tensor(config[key]), images.device)[:, None, None] for key in ("mean", "std"))
        erase = RandomErasing(
            augmentation.reprob, mode=augmentation.remode, max_count=augmentation.recount, device=images.device
        )
        images = (erase((images - mean) / std) * std + mean).clamp_(0, 1)
    return images.contiguous()
