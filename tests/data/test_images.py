"""Files and folders that are easy to read wrongly, or to pass over."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import assert_same, evaluation_split, splits, write_folders
from PIL import Image
from timm.data import create_transform

from linf_plugins import UsageError
from linf_plugins.data import AugmentationConfig, TrainLoader
from linf_plugins.data.decoding import seed_all
from linf_plugins.data.images import as_pillow, read_image

RAMP = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


def read(image, name, **options):
    image.save(name, **options)
    return np.asarray(as_pillow(read_image(name)).convert("L"))


def test_a_float_tiff_in_the_unit_range():
    assert (read(Image.fromarray(RAMP / np.float32(255)), "a.tif") == RAMP).all()


@pytest.mark.parametrize(
    "pixels", [RAMP.astype(np.float32), RAMP - np.float32(0.5), RAMP * np.float32("nan"), RAMP.astype(np.int32)]
)
def test_pixels_of_an_unknown_range_are_refused_by_name(pixels):
    with pytest.raises(UsageError, match=r"odd\.tif"):
        read(Image.fromarray(pixels), "odd.tif")


@pytest.mark.parametrize("mode", ["RGBA", "LA"])
@pytest.mark.parametrize(("ink", "expected"), [("black", 255 - RAMP), ("white", RAMP)])
def test_ink_on_a_transparent_ground_stays_visible(mode, ink, expected):
    (image := Image.new(mode, (8, 8), ink)).putalpha(Image.fromarray(RAMP))
    assert (read(image, "a.png") == expected).all()


def test_a_palettes_transparent_colour_is_the_ground():
    (image := Image.fromarray(RAMP // 128).convert("P")).putpalette([0] * 6)
    assert (read(image, "a.png", transparency=0) == 255 * (RAMP < 128)).all()


@pytest.mark.parametrize(("link", "target"), [("ant/again", "."), ("ant/up", ".."), ("all", "."), ("ant/top", "../..")])
def test_a_link_that_leads_back_adds_nothing(link, target):
    (write_folders(Path("data")) / link).symlink_to(target)
    split = evaluation_split("data")
    assert (len(split), split.names) == (12, ["ant", "bee", "cat"])


def test_a_linked_class_folder_is_read():
    (write_folders(Path("data")) / "dog").symlink_to(write_folders(Path("other")).resolve() / "ant")
    assert len(evaluation_split("data")) == 16


@pytest.mark.parametrize("has_test", [False, True])
def test_a_flat_validation_folder_is_named(has_test):
    write_folders(Path("data/train"), count=30)
    Path("data/val").mkdir()
    Image.fromarray(RAMP).save("data/val/ILSVRC2012_val_00000001.JPEG")
    if has_test:
        write_folders(Path("data/test"))
    with pytest.raises(UsageError, match="data/val has images but no class folders.*--val-split"):
        splits("data")
    with pytest.raises(UsageError, match="data/val has images but no class folders"):
        evaluation_split("data", "val" if has_test else None)


def test_a_class_name_that_is_not_utf_8_is_refused():
    write_folders(Path("data"), ("a", os.fsdecode(b"caf\xe9")))
    with pytest.raises(UsageError, match="caf.*is not UTF-8"):
        splits("data")


def test_no_aug_is_timms():
    write_folders(Path("data"), count=3)
    Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 50, 3), dtype=np.uint8)).save("data/ant/0.png")
    split = evaluation_split("data").subset(np.array([0, 0]))
    config = {"input_size": (3, 16, 16), "crop_pct": 0.9, "interpolation": "bicubic", "mean": (0,), "std": (1,)}
    images, _ = next(TrainLoader(split, config, AugmentationConfig(no_aug=True), 2).epoch(0))
    theirs = create_transform((3, 16, 16), True, no_aug=True, interpolation="random", normalize=False)
    assert_same(images[0], theirs(split.items[0][0]) / 255)


def test_every_gpu_is_reseeded():
    with mock.patch("torch.cuda.is_initialized", return_value=True), mock.patch("torch.cuda.manual_seed_all") as seed:
        seed_all(1, 2)
    seed.assert_called_once_with(torch.initial_seed())
