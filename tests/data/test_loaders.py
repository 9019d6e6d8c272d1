"""Training batches: their order, their augmentation and their workers."""

import multiprocessing
import os

import pytest
import torch
from helpers import assert_same, evaluation_split, splits
from torch.nn import functional as F

from linf_plugins.data import AugmentationConfig, Shard, TrainLoader, eval_batches
from linf_plugins.data.augment import augment_batch
from linf_plugins.data.decoding import seed_all

CONFIG = {"input_size": (1, 8, 8), "crop_pct": 1.0, "interpolation": "bilinear", "mean": (0.5,), "std": (0.5,)}


def only(**settings):
    """Return a config with no augmentation but the given one."""
    return AugmentationConfig(**{"train_crop_mode": "pad", "hflip": 0, "color_jitter": 0, **settings})


@pytest.fixture
def train(small_data):
    return splits(small_data)[0]


@pytest.mark.parametrize(("mode", "padding"), [("edge", "replicate"), ("zeros", "constant")])
def test_crops_and_flips_are_every_window_of_the_padded_image(mode, padding):
    image = torch.rand(1, 1, 8, 8)
    padded = F.pad(image, [1] * 4, padding)[0]
    windows = [padded[:, top : top + 8, left : left + 8] for top in range(3) for left in range(3)]
    crops = augment_batch(only(crop_pad=1, pad_mode=mode, hflip=0.5), image.expand(500, -1, -1, -1), CONFIG)
    assert_same(crops.unique(dim=0), torch.stack(windows + [window.flip(2) for window in windows]).unique(dim=0))


@pytest.mark.parametrize("chance", [0, 0.4, 1])
def test_crop_prob_leaves_the_other_images_centred(chance):
    image = torch.rand(1, 1, 8, 8)
    crops = augment_batch(only(crop_pad=1, crop_prob=chance), image.expand(4000, -1, -1, -1), CONFIG)
    moved = (crops != image).flatten(1).any(1).float().mean()
    assert moved == pytest.approx(chance * 8 / 9, abs=0.03)  # one random window in nine is the central one


def test_a_crop_pct_trains_on_random_windows_and_tests_on_the_centre(train):
    config = CONFIG | {"input_size": (1, 6, 6), "crop_pct": 0.75}
    whole, centre = (next(eval_batches(train, size, 128))[0] for size in (CONFIG, config))
    assert_same(centre, whole[..., 1:7, 1:7])
    windows = whole.unfold(2, 6, 1).unfold(3, 6, 1).reshape(-1, 36)
    crops = next(TrainLoader(train, config, only(), 128).epoch(0))[0].flatten(1)
    assert len(((crops[:, None] == windows).all(-1).nonzero()[:, 1] % 9).unique()) == 9


@pytest.mark.parametrize(
    "augmentation",
    [
        only(crop_pad=2, hflip=0.5),
        only(warp=1.0),
        only(aa="rand-m9-n2", reprob=1),
        only(train_crop_mode="rrc", color_jitter=0.4),
    ],
)
def test_batches_depend_only_on_their_place(train, augmentation):
    whole = list(TrainLoader(train, CONFIG, augmentation, 16).epoch(1))
    assert_same(list(TrainLoader(train, CONFIG, augmentation, 16, workers=1).epoch(1, start=3)), whole[3:])
    assert not torch.equal(next(TrainLoader(train, CONFIG, augmentation, 16).epoch(2))[0], whole[0][0])
    assert all(images.shape == (16, 1, 8, 8) and 0 <= images.min() <= images.max() <= 1 for images, _ in whole)


def test_shards_split_the_joint_batch(train):
    halves = [next(TrainLoader(train, CONFIG, only(), 8, shard=Shard(rank, 2)).epoch(0))[0] for rank in (0, 1)]
    assert_same(torch.cat(halves), next(TrainLoader(train, CONFIG, only(), 16).epoch(0))[0])


@pytest.mark.parametrize("pad_mode", ["edge", "zeros"])
def test_bytes_and_floats_are_augmented_alike(pad_mode):
    pixels = torch.randint(256, (16, 1, 8, 8), dtype=torch.uint8)
    augmentation = only(crop_pad=2, pad_mode=pad_mode, warp=1.0, hflip=0.5, vflip=0.5, reprob=0.5)
    batches = []
    for images in (pixels, pixels / 255):
        seed_all(0, device=images.device)
        batches.append(augment_batch(augmentation, images, CONFIG))
    assert_same(*batches)


def test_a_warp_moves_pixels_smoothly_and_creates_no_new_values():
    rows, columns = torch.meshgrid(torch.arange(64.0), torch.arange(48.0), indexing="ij")
    coordinates = torch.stack([rows, columns]).expand(500, 2, 64, 48)
    warped = augment_batch(only(warp=2.0), coordinates, {"input_size": (2, 64, 48)})
    displacement = warped - coordinates
    assert_same(warped, warped.round())
    assert displacement[:, :, 21, 16].std() == pytest.approx(2.0, rel=0.1)  # at a control point
    assert displacement.diff(dim=2).abs().max() == 1


class ProcessIds(torch.utils.data.Dataset):
    """Each label is the id of the process that read it."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.zeros(1, 8, 8), os.getpid()


@pytest.mark.parametrize(("method", "processes"), [("spawn", 1), ("fork", 3)])
def test_workers_that_start_slowly_are_kept_between_epochs(method, processes, monkeypatch):
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: method)  # they are still forked
    split = evaluation_split(ProcessIds())
    loader = TrainLoader(split, CONFIG, AugmentationConfig(), 4, workers=1)
    training = {int(labels[0]) for epoch in range(3) for _, labels in loader.epoch(epoch)}
    validation = {int(labels[0]) for _ in range(3) for _, labels in eval_batches(split, CONFIG, 4, workers=1)}
    assert len(training) == processes
    assert len(validation) == processes


def test_kept_workers_give_the_same_batches(train, monkeypatch):
    expected = list(TrainLoader(train, CONFIG, AugmentationConfig(), 16).epoch(1))
    monkeypatch.setattr(multiprocessing, "get_start_method", lambda allow_none=False: "spawn")
    loader = TrainLoader(train, CONFIG, AugmentationConfig(), 16, workers=1)
    next(loader.epoch(0))  # abandoned midway
    assert_same(list(loader.epoch(1)), expected)
