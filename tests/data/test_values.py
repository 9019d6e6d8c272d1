"""Values are read without loss or guessing, or else they are refused."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, evaluation_split, splits, toy_images, toy_tensors, write_folders
from PIL import Image
from torchvision.datasets import ImageFolder

import linf_plugins
from linf_plugins import UsageError
from linf_plugins.data import eval_batches

GREY = {"input_size": (1, 8, 8), "crop_pct": 1.0, "interpolation": "bilinear"}
PIXELS, LABELS = toy_images(12)


def images_of(split, config=GREY):
    return next(eval_batches(split, config, 100))[0]


def test_a_class_folder_with_no_readable_image_is_refused():
    (write_folders(Path("data")) / "dog").mkdir()
    Path("data/dog/notes.txt").write_text("none yet")
    with pytest.raises(UsageError, match="data/dog holds no image"):
        evaluation_split("data")


@pytest.mark.parametrize("suffix", [".pbm", ".pnm", ".jp2", ".mpo", ""])
def test_pillow_says_which_files_are_images(suffix):
    file = write_folders(Path("data")) / f"ant/more{suffix}"
    Image.fromarray(PIXELS[0]).save(file, format=None if suffix else "PNG")
    assert len(images_of(evaluation_split("data"))) == 13


def test_a_jpeg_with_damaged_exif_is_read_as_it_is_stored():
    (exif := Image.Exif())[0x0112] = 3
    Image.fromarray(PIXELS[0]).save(buffer := io.BytesIO(), "JPEG", exif=exif)
    damaged = buffer.getvalue().replace(b"Exif\0\0MM\0*", b"Exif\0\0XX\0*")
    (write_folders(Path("data"), count=3) / "ant/0.png").write_bytes(damaged)
    assert damaged != buffer.getvalue()
    assert_same(images_of(evaluation_split("data"))[0, 0], torch.tensor(np.array(Image.open(buffer))) / 255)


@pytest.mark.parametrize("suffix", ["png", pytest.param("tif", marks=pytest.mark.slow)])
def test_twelve_bits_lose_no_precision_and_are_refused_until_white_is_named(suffix):
    values = PIXELS.astype(np.uint16) * 16 + np.arange(8, dtype=np.uint16)
    for n, (pixels, label) in enumerate(zip(values, LABELS, strict=True)):
        Path("data", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"data/{label}/{n}.{suffix}")
    with pytest.raises(UsageError, match="--pixel-max"):
        splits("data")
    assert_same(images_of(evaluation_split("data", pixel_max=4095))[:, 0], torch.tensor(values.astype("f")) / 4095)
    with pytest.raises(UsageError, match="--pixel-max is 1023"):
        images_of(evaluation_split("data", pixel_max=1023))
    small = {"model_kwargs": {"width": 64}, "epochs": 40, "workers": 0, "attacks": []}
    run = linf_plugins.train(None, "data", pixel_max=4095, **small)
    moved = Path("data").rename("moved")
    assert linf_plugins.evaluate(run.folder, moved, split="train", attacks=[], workers=0)["clean"] > 60


def test_sixteen_bit_colour_loses_no_precision():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    values = np.random.default_rng(0).integers(65536, size=(8, 8, 3)).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in values))
    header = chunk(b"IHDR", struct.pack(">2I5B", 8, 8, 16, 2, 0, 0, 0))
    Path("data/a").mkdir(parents=True)
    Path("data/a/0.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", rows) + chunk(b"IEND", b""))
    image = images_of(evaluation_split("data"), GREY | {"input_size": (3, 8, 8)})[0]
    assert_same(image.movedim(0, 2), torch.tensor(values.astype("f")) / 65535)


@pytest.mark.parametrize(
    ("shape", "read_as"),
    [
        ((6, 6, 4), (4, 6, 6)),
        ((4, 6, 6), (4, 6, 6)),
        ((5, 7, 3), (3, 5, 7)),
        ((28, 28, 28), None),
        ((3, 3, 3), None),
        ((4, 5, 6), None),
    ],
)
def test_an_arrays_channels_are_found_or_it_is_refused(shape, read_as):
    np.savez("data.npz", x=np.zeros((4, *shape), np.uint8), y=[0, 1, 0, 1])
    if read_as:
        assert evaluation_split("data.npz").shape == read_as
    else:
        with pytest.raises(UsageError, match="volumes.*--channels"):
            evaluation_split("data.npz")
        assert evaluation_split("data.npz", channels="last").shape == (shape[2], *shape[:2])


@pytest.mark.parametrize("form", ["array", "folder", "dataset"])
def test_integer_pixels_are_refused_in_another_domain(form):
    folder = write_folders(Path("data"), count=30)
    data = {"array": toy_images(30), "folder": folder, "dataset": ImageFolder(folder)}[form]
    with pytest.raises(UsageError, match=r"the domain is \[0, 255\].*pass floats"):
        linf_plugins.train(None, data, domain=(0, 255), eps=8)


def test_floats_keep_their_units_in_another_domain():
    split = evaluation_split((PIXELS.astype(np.float32), LABELS)).within((0, 255))
    assert_same(images_of(split)[:, 0], torch.tensor(PIXELS).float())


@pytest.mark.parametrize("form", ["array", "dataset", "batches"])
def test_images_in_0_to_1_are_refused_in_a_far_wider_domain(form):
    pair = torch.tensor(PIXELS[:, None]) / 255, LABELS
    dataset = linf_plugins.load_dataset(write_folders(Path("data"), count=30))
    split = evaluation_split({"array": pair, "dataset": dataset, "batches": [pair]}[form])
    with pytest.raises(UsageError, match=r"the domain is \[0, 255\], but the images .* lie in \[0, 1\]"):
        split.within((0, 255))
    assert images_of(split.within((-1, 1))).max() <= 1


def test_tabular_input_may_use_little_of_its_domain():
    rows = np.linspace(0, 1, 24).reshape(12, 2)
    assert evaluation_split((rows, LABELS)).within((0, 255)).items.inputs.max() == 1


@pytest.mark.parametrize(
    ("inputs", "pixel_max"),
    [(PIXELS / 255, 100), (PIXELS[:, 0], 100), (PIXELS, 4095)],
    ids=["floats", "rows", "8 bits"],
)
def test_a_pixel_max_without_an_effect_is_refused(inputs, pixel_max):
    with pytest.raises(UsageError, match=f"--pixel-max {pixel_max} has no effect"):
        linf_plugins.train(None, (inputs, LABELS), pixel_max=pixel_max)
    with pytest.raises(UsageError, match=f"--pixel-max {pixel_max} has no effect"):
        linf_plugins.evaluate(torch.nn.Flatten(), (inputs, LABELS), pixel_max=pixel_max)


def test_a_models_own_pixel_max_does_not_refuse_floats():
    quick = {"epochs": 1, "workers": 0, "attacks": []}
    pixels, labels = toy_images(30)
    run = linf_plugins.train(None, (pixels.astype(np.int32), labels), pixel_max=300, model_kwargs={"width": 8}, **quick)
    floats = toy_tensors(30, seed=1)
    assert linf_plugins.evaluate(run.folder, floats, attacks=[])["images"] == 30
    assert linf_plugins.train(run.folder, floats, **quick).results["images"] > 0


@pytest.mark.parametrize("form", ["array", "folder", "dataset", "batches"])
def test_masks_of_0_and_1_are_refused_until_white_is_named(form):
    masks = (PIXELS > 128).astype(np.uint8)
    for n, (mask, label) in enumerate(zip(masks, LABELS, strict=True)):
        Path("data", str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(mask).save(f"data/{label}/{n}.png")
    forms = {"array": (masks, LABELS), "folder": "data", "dataset": ImageFolder("data"), "batches": [(masks, LABELS)]}
    with pytest.raises(UsageError, match="reach only about 1 of 255; give --pixel-max"):
        evaluation_split(forms[form])
    assert images_of(evaluation_split(forms[form], pixel_max=1)).unique().tolist() == [0, 1]


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_a_column_that_float32_cannot_resolve_is_refused(dtype):
    rows = np.stack([np.arange(40), 1_700_000_000 + 3 * np.arange(40)], 1).astype(dtype)
    labels = np.arange(40) % 2
    with pytest.raises(UsageError, match="feature 1 ranges only from 1700000000"):
        linf_plugins.train(None, (rows, labels), domain=None, eps=1)
    assert len(evaluation_split((rows - rows.min(0), labels))) == 40


def test_a_column_that_is_constant_but_for_round_off_is_accepted():
    rows = np.stack([np.arange(40) / 40, 0.3 + 1e-16 * (np.arange(40) % 2)], 1)
    assert len(evaluation_split((rows, np.arange(40) % 2))) == 40


def test_integer_pixels_are_refused_without_a_domain():
    quick = {"epochs": 1, "workers": 0, "attacks": [], "model_kwargs": {"width": 8}, "domain": None, "eps": 8}
    pixels, labels = toy_images(30)
    with pytest.raises(UsageError, match="units are unknown"):
        linf_plugins.train(None, (pixels, labels), **quick)
    model = linf_plugins.train(None, (pixels.astype(np.float32), labels), no_aug=True, **quick).model
    pixels, labels = toy_images(30, seed=1)
    with pytest.raises(UsageError, match="units are unknown"):
        linf_plugins.evaluate(model, (pixels, labels), attacks=[])
    with pytest.raises(UsageError, match="units are unknown"):
        linf_plugins.certify(model, pixels, labels)
    assert linf_plugins.evaluate(model, (pixels.astype(np.float32), labels), attacks=[])["images"] == 30


def test_an_earlier_releases_run_keeps_its_integer_pixels_without_a_domain():
    train, held_out = splits(write_folders(Path("data"), count=30), holdout_by="position")
    assert len(train.within(None)) + len(held_out.within(None)) == 30
