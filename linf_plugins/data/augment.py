"""Training augmentation. timm's transforms run on one image at a time, and crops and flips on whole batches."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from timm.data import create_transform
from timm.data.random_erasing import RandomErasing
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms import Compose

from ..utils.errors import UsageError, as_usage_error
from ..utils.options import Options, flag
from ..utils.values import ListOf, boolean, fraction, integer, number, one_of, string
from .decoding import InputConfig, as_floats, to_device

_NEEDS_RANDOM_CROP = "train_crop_mode=rrc|rkrc|rkrr"


@dataclass(frozen=True)
class AugmentationConfig(Options):
    """How training images are augmented."""

    no_aug: bool = flag(False, boolean, "only resize: no crops, flips, colour changes or erasing")
    train_crop_mode: str = flag(
        "rrc", one_of("pad", "rrc", "rkrc", "rkrr"), "pad: a random crop after padding; the others are timm's crops"
    )
    crop_pad: int = flag(0, integer(0, 256), "the padding on each side, in pixels")
    crop_prob: float = flag(1.0, fraction, "the probability that a padded image is cropped at random, not centrally")
    pad_mode: str = flag("edge", one_of("edge", "zeros"), "how the padding is filled", needs="crop_pad")
    warp: float = flag(0.0, number(0, 256), "the standard deviation of a smooth random warp, in pixels")
    scale: list[float] | None = flag(
        None, ListOf(number(), 2), "the range of a random crop's relative area", needs=_NEEDS_RANDOM_CROP
    )
    ratio: list[float] | None = flag(
        None, ListOf(number(), 2), "the range of a random crop's aspect ratio", needs=_NEEDS_RANDOM_CROP
    )
    hflip: float = flag(0.5, fraction, "the probability of a horizontal flip")
    vflip: float = flag(0.0, fraction, "the probability of a vertical flip")
    color_jitter: float = flag(0.4, number(), "the strength of colour jitter; --aa turns it off")
    color_jitter_prob: float | None = flag(
        None, fraction, "the probability of colour jitter (default: always)", needs="color_jitter"
    )
    grayscale_prob: float = flag(0.0, fraction, "the probability of converting an image to grey")
    gaussian_blur_prob: float = flag(0.0, fraction, "the probability of blurring an image")
    aug_repeats: float = flag(0.0, number(), "draw each image this many times in a row; an epoch keeps its length")
    aa: str | None = flag(None, string, "a RandAugment or AutoAugment policy, such as rand-m9-n2")
    train_interpolation: str = flag(
        "random", one_of("random", "bilinear", "bicubic"), "the interpolation for resizing training images"
    )
    reprob: float = flag(0.0, fraction, "the probability of random erasing")
    remode: str = flag("pixel", one_of("pixel", "rand", "const"), "how an erased block is filled", needs="reprob")
    recount: int = flag(1, integer(1, 1000), "the maximum number of erased blocks", needs="reprob")

    def __post_init__(self) -> None:
        super().__post_init__()
        if 0 < self.aug_repeats < 1:
            raise UsageError("--aug-repeats must be 0 for none, or at least 1")


_IMAGE_AUGMENTATIONS = tuple(
    name for name in AugmentationConfig.flags() if name not in ("no_aug", "aug_repeats", "train_interpolation")
)
"""The settings that have no effect with `no_aug` or on tabular input."""


def resize_config(augmentation: AugmentationConfig, config: InputConfig) -> InputConfig | None:
    """Return the config of the fixed resize that precedes augmentation, or None if timm's random crop resizes."""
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


def idle_augmentations(augmentation: AugmentationConfig, config: InputConfig) -> dict[str, str]:
    """Return the settings that cannot change these inputs, each with the circumstance that makes it so."""
    if len(config["input_size"]) != 3:
        return dict.fromkeys([*_IMAGE_AUGMENTATIONS, "train_interpolation"], "on inputs that are not images")
    if augmentation.no_aug:
        return dict.fromkeys(_IMAGE_AUGMENTATIONS, "with --no-aug")
    idle = {}
    resize = resize_config(augmentation, config)
    is_enlarged = resize is not None and tuple(resize["input_size"]) != tuple(config["input_size"])
    if not (augmentation.crop_pad or is_enlarged):
        idle["crop_prob"] = "without --crop-pad"
    if augmentation.train_crop_mode == "pad" and not augmentation.aa:
        idle["train_interpolation"] = "with --train-crop-mode pad, which resizes as evaluation does"
    if config["input_size"][0] == 1:
        idle["grayscale_prob"] = "on images with one channel"
    return idle


def image_transform(augmentation: AugmentationConfig, config: InputConfig) -> Callable | None:
    """Return the random transform from a PIL image to uint8 pixels, or None if every step runs on batches."""
    if augmentation.no_aug or len(config["input_size"]) != 3:
        return None
    crops_batches = augmentation.train_crop_mode == "pad"
    changes_colour = (
        augmentation.aa or augmentation.color_jitter or augmentation.grayscale_prob or augmentation.gaussian_blur_prob
    )
    if crops_batches and not changes_colour:
        return None
    with as_usage_error(f"timm does not understand --aa {augmentation.aa}"):
        crop, colour, to_pixels = create_transform(
            config["input_size"],
            is_training=True,
            train_crop_mode=None if crops_batches else augmentation.train_crop_mode,
            scale=augmentation.scale,  # type: ignore[arg-type]
            ratio=augmentation.ratio,  # type: ignore[arg-type]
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
    return Compose([colour, to_pixels] if crops_batches else [crop, colour, to_pixels])


def _random_crop(images: Tensor, height: int, width: int, probability: float) -> Tensor:
    """Crop each image at a random offset with the given probability, and otherwise at the centre."""
    count = len(images)
    windows = images.unfold(2, height, 1).unfold(3, width, 1)
    top = torch.randint(windows.shape[2], (count,), device=images.device)
    left = torch.randint(windows.shape[3], (count,), device=images.device)
    if probability < 1:
        is_moved = torch.rand(count, device=images.device) < probability
        top = top.where(is_moved, windows.shape[2] // 2)
        left = left.where(is_moved, windows.shape[3] // 2)
    return windows[torch.arange(count, device=images.device), :, top, left]


def warp(images: Tensor, std: float) -> Tensor:
    """Displace the pixels of each image by a smooth random field, whose control points move by `std` pixels.

    The field is a 4 × 4 grid of Gaussian displacements, interpolated bilinearly. Sampling takes the nearest pixel, so
    the result has no values that the image did not have. Blurred edges would be a distribution shift on MNIST.
    """
    count, channels, height, width = images.shape
    control_points = std * torch.randn(count, 2, 4, 4, device=images.device)
    field = F.interpolate(control_points, (height, width), mode="bilinear", align_corners=True).round().long()
    rows = (field[:, 0] + torch.arange(height, device=images.device)[:, None]).clamp(0, height - 1)
    columns = (field[:, 1] + torch.arange(width, device=images.device)).clamp(0, width - 1)
    sources = (rows * width + columns).view(count, 1, -1).expand(-1, channels, -1)
    return images.flatten(2).gather(2, sources).view(images.shape)


def _random_erase(augmentation: AugmentationConfig, images: Tensor, config: InputConfig) -> Tensor:
    """Apply timm's random erasing. Its noise is in normalised units, so the result is clamped to the pixel range."""
    mean = to_device(torch.tensor(config["mean"]), images.device)[:, None, None]
    std = to_device(torch.tensor(config["std"]), images.device)[:, None, None]
    erase = RandomErasing(
        augmentation.reprob, mode=augmentation.remode, max_count=augmentation.recount, device=images.device
    )
    return (erase((images - mean) / std) * std + mean).clamp_(0, 1)


def augment_batch(augmentation: AugmentationConfig, images: Tensor, config: InputConfig) -> Tensor:
    """Pad, crop, warp, flip and erase a batch of images on their device, and return them as floats."""
    if images.ndim != 4 or augmentation.no_aug:
        return as_floats(images)
    # Padding, cropping and flipping are about three times as fast on uint8 images, so those are converted afterwards.
    images = images.contiguous() if images.dtype == torch.uint8 else as_floats(images)
    _, height, width = config["input_size"]
    if augmentation.crop_pad:
        mode = "replicate" if augmentation.pad_mode == "edge" else "constant"
        images = F.pad(images, [augmentation.crop_pad] * 4, mode)
    if images.shape[2:] != (height, width):
        images = _random_crop(images, height, width, augmentation.crop_prob)
    if augmentation.warp:
        images = warp(images, augmentation.warp)
    for probability, axis in ((augmentation.hflip, 3), (augmentation.vflip, 2)):
        if probability:
            is_flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < probability
            images = images.flip(axis).where(is_flipped, images)
    images = as_floats(images)
    if augmentation.reprob:
        images = _random_erase(augmentation, images, config)
    return images.contiguous()
