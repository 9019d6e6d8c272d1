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

from ..utils.errors import as_usage_error
from .transfer import to_device


def eval_transform(config: dict[str, Any]) -> Callable:
    """From a PIL image to uint8 pixels, resized and cropped as the timm data config says."""
    return create_transform(**config, normalize=False)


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
class Augmentation:
    """Fields are named after their flags.

    The crop mode `pad` takes a random window of the padded image, and `none` only resizes, as timm's --no-aug does.
    """

    train_crop_mode: str = "pad"
    crop_pad: int = 0
    crop_prob: float = 1.0
    pad_mode: str = "edge"
    warp: float = 0.0
    scale: tuple[float, float] | None = None
    ratio: tuple[float, float] | None = None
    hflip: float = 0.0
    vflip: float = 0.0
    color_jitter: float = 0.0
    color_jitter_prob: float | None = None
    grayscale_prob: float = 0.0
    gaussian_blur_prob: float = 0.0
    aa: str | None = None
    train_interpolation: str = "random"
    reprob: float = 0.0
    remode: str = "pixel"
    recount: int = 1

    def resizing(self, config: dict[str, Any]) -> dict[str, Any] | None:
        """The data config that sizes images before `on_image`, if they are sized the same way every time."""
        if len(config["input_size"]) != 3:
            return config
        if self.train_crop_mode == "none":
            interpolation = "bilinear" if self.train_interpolation == "random" else self.train_interpolation
            return {**config, "crop_pct": 1.0, "crop_mode": "squash", "interpolation": interpolation}
        if self.train_crop_mode != "pad":
            return None
        channels, *sides = config["input_size"]
        crop = min(config["crop_pct"], 1.0)
        return {**config, "input_size": (channels, *(int(side / crop) for side in sides)), "crop_pct": 1.0}

    def on_image(self, config: dict[str, Any]) -> Callable | None:
        """The random steps that need a PIL image, ending in uint8 pixels, if there are any."""
        pads = self.train_crop_mode in ("pad", "none")
        if pads and not (self.aa or self.color_jitter or self.grayscale_prob or self.gaussian_blur_prob):
            return None
        with as_usage_error(f"timm does not understand --aa {self.aa}"):
            crop, colour, to_pixels = create_transform(
                config["input_size"],
                is_training=True,
                train_crop_mode=None if pads else self.train_crop_mode,
                scale=self.scale,
                ratio=self.ratio,
                hflip=0.0,
                color_jitter=self.color_jitter or None,  # type: ignore[arg-type]
                color_jitter_prob=self.color_jitter_prob,
                grayscale_prob=self.grayscale_prob,
                gaussian_blur_prob=self.gaussian_blur_prob,
                auto_augment=self.aa,
                interpolation=self.train_interpolation,
                mean=config["mean"],
                normalize=False,
                separate=True,
            )
        return Compose([colour, to_pixels] if pads else [crop, colour, to_pixels])

    def on_batch(self, images: Tensor, config: dict[str, Any]) -> Tensor:
        if images.ndim != 4:
            return images
        count, (_, height, width) = len(images), config["input_size"]
        if self.crop_pad:
            images = F.pad(images, [self.crop_pad] * 4, "replicate" if self.pad_mode == "edge" else "constant")
        if images.shape[2:] != (height, width):
            windows = images.unfold(2, height, 1).unfold(3, width, 1)
            top, left = (torch.randint(choices, (count,), device=images.device) for choices in windows.shape[2:4])
            if self.crop_prob < 1:
                moved = torch.rand(count, device=images.device) < self.crop_prob
                top, left = top.where(moved, windows.shape[2] // 2), left.where(moved, windows.shape[3] // 2)
            images = windows[torch.arange(count, device=images.device), :, top, left]
        if self.warp:
            images = warp(images, self.warp)
        for chance, axis in ((self.hflip, 3), (self.vflip, 2)):
            if chance:
                images = images.flip(axis).where(torch.rand(count, 1, 1, 1, device=images.device) < chance, images)
        if self.reprob:  # timm fills with noise in normalised units, which would leave the pixel range
            mean, std = (to_device(torch.tensor(config[key]), images.device)[:, None, None] for key in ("mean", "std"))
            erase = RandomErasing(self.reprob, mode=self.remode, max_count=self.recount, device=images.device)
            images = (erase((images - mean) / std) * std + mean).clamp_(0, 1)
        return images.contiguous()
