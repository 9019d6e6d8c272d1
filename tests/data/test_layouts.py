"""The folder layouts that `--data-dir` accepts."""

import gzip
import shutil

import numpy as np
import pytest
import torch
from helpers import assert_same, evaluation_split, splits, toy_images, write_folders, write_idx
from PIL import Image

from linf_plugins.data import eval_batches, shape_for_a_new_model

GREY = {"input_size": (1, 8, 8), "crop_pct": 1.0, "interpolation": "bilinear"}


def everything(split, config=GREY, **kwargs):
    return tuple(map(torch.cat, zip(*eval_batches(split, config, 7, **kwargs), strict=True)))


def expected(count, seed):
    pixels, labels = toy_images(count, seed=seed)
    return torch.from_numpy(pixels)[:, None] / 255, torch.from_numpy(labels).long()


def test_the_packaged_sample():
    train, test = splits()
    assert (len(train), len(test), len(train.names), shape_for_a_new_model(train)) == (10_000, 2_000, 10, (1, 28, 28))


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize(
    "place",
    [
        "{}".format,
        "raw/{}".format,
        "FashionMNIST/raw/{}".format,
        "{0}/{0}".format,
        lambda name: name.replace("-idx", ".idx"),
        lambda name: name.removesuffix(".gz") if name.endswith(".gz") else f"{name}.gz",  # the name lies
    ],
)
def test_idx_layouts(tmp_path, zipped, place):
    for path in write_idx(tmp_path / "made", zipped).iterdir():
        target = tmp_path / "data" / place(path.name)
        target = target.parent.with_name(target.parent.name.removesuffix(".gz")) / target.name
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, target)
    assert_same([everything(split) for split in splits(tmp_path / "data")], [expected(128, 0), expected(45, 1)])


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("kept", [0, 9, 500])
def test_a_truncated_idx_file_is_named(tmp_path, zipped, kept):
    path = next(write_idx(tmp_path, zipped).glob("train-images*"))
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{path.name} is truncated"):
        splits(tmp_path)


def test_other_idx_faults_are_named(tmp_path):
    labels = write_idx(tmp_path) / "t10k-labels-idx1-ubyte"
    shutil.copy(tmp_path / "train-labels-idx1-ubyte", labels)
    with pytest.raises(ValueError, match="45 images.*128 labels"):
        splits(tmp_path)
    labels.unlink()
    with pytest.raises(ValueError, match="no t10k-labels"):
        splits(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(gzip.compress(bytes([0, 0, 8, 3]) + b"\x7f" * 12))
    with pytest.raises(ValueError, match="4 GiB"):
        splits(tmp_path)


def test_two_datasets_in_one_folder_are_ambiguous(tmp_path):
    write_idx(tmp_path / "MNIST/raw")
    write_idx(tmp_path / "FashionMNIST/raw")
    with pytest.raises(ValueError, match="more than one dataset"):
        splits(tmp_path)


def test_a_timm_dataset(tmp_path):
    with pytest.raises(ValueError, match="--dataset-download"):
        splits(tmp_path, dataset="torch/mnist")
    write_idx(tmp_path / "MNIST/raw")
    assert_same(everything(splits(tmp_path, dataset="torch/mnist", dataset_download=True)[1]), expected(45, 1))
    with pytest.raises(ValueError, match="torch/mnsit"):
        splits(tmp_path, dataset="torch/mnsit")


@pytest.mark.parametrize(
    ("train", "test"), [("train", "test"), ("Training", "Validation"), ("unzipped/train", "unzipped/val")]
)
def test_held_out_images_never_include_training_images(tmp_path, train, test):
    root = tmp_path / "data"
    write_folders(root / train, count=12)
    write_folders(root / test, count=6, seed=1)
    assert_same([everything(split) for split in splits(root)], [expected(12, 0), expected(6, 1)])
    assert len(evaluation_split(root)) == 6


def test_training_watches_validation_and_evaluation_takes_test(tmp_path):
    for name, count in (("train", 12), ("val", 6), ("test", 9)):
        write_folders(tmp_path / name, count=count, seed=count)
    assert (len(splits(tmp_path)[1]), len(evaluation_split(tmp_path))) == (6, 9)
    with pytest.raises(ValueError, match="no split named tset"):
        evaluation_split(tmp_path, "tset")


@pytest.mark.parametrize("inner", ["", "train"])
def test_a_folder_without_test_images_holds_some_out(tmp_path, inner):
    train, held_out = splits(
        write_folders(tmp_path / "data" / inner, count=30).parent if inner else write_folders(tmp_path, count=30)
    )
    assert len(held_out) == 3
    assert sorted([*train.chosen, *held_out.chosen]) == list(range(30))


def test_folders_as_people_keep_them(tmp_path):
    write_folders(tmp_path, ("class 2", "class 10", "ünï"), count=12)
    for clutter in (
        ".DS_Store",
        "class 2/._0.png",
        "class 2/Thumbs.db",
        "class 2/.ipynb_checkpoints/0.png",
        "__MACOSX/0.png",
        "class 2/notes.txt",
    ):
        (tmp_path / clutter).parent.mkdir(exist_ok=True)
        (tmp_path / clutter).write_text("not an image")
    pixels = toy_images(12)[0]
    (tmp_path / "class 2/more").mkdir()
    (tmp_path / "class 2/0.png").rename(tmp_path / "class 2/more/0.PNG")
    Image.fromarray(pixels[1]).convert("RGBA").save(tmp_path / "class 10/1.png")
    Image.fromarray(pixels[2]).convert("P").save(tmp_path / "ünï/2.png")
    Image.fromarray(pixels[3].astype(np.uint16) * 257).save(tmp_path / "class 2/3.png")
    (exif := Image.Exif())[0x0112] = 3  # stored upside down
    Image.fromarray(pixels[4]).rotate(180).save(tmp_path / "class 10/4.png", exif=exif)
    split = evaluation_split(tmp_path)
    assert list(split.names) == ["class 2", "class 10", "ünï"]
    assert shape_for_a_new_model(split) == (1, 8, 8)
    assert_same(everything(split), expected(12, 0))


def test_the_first_images_span_the_classes(tmp_path):
    for n in range(12):  # numbered class by class
        (folder := tmp_path / "abc"[n // 4]).mkdir(exist_ok=True)
        Image.new("RGB", (5 + n, 90), (n, 0, 90)).save(folder / f"{n}.jpg")
    split = evaluation_split(tmp_path)
    assert everything(split.first(4))[1].tolist() == [0, 1, 2, 0]
    assert shape_for_a_new_model(split) == (3, 32, 32)


def test_classes_are_matched_by_name(tmp_path):
    write_folders(tmp_path / "train")
    write_folders(tmp_path / "test", ("bee", "cat"), count=4, seed=1)
    assert everything(splits(tmp_path)[1])[1].tolist() == [1, 2, 1, 2]
    write_folders(tmp_path / "test", ("dog",))
    with pytest.raises(ValueError, match="'dog'"):
        splits(tmp_path)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_truncated_image_is_named_in_one_line(tmp_path, workers):
    path = write_folders(tmp_path, count=30) / "bee/4.png"
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(ValueError, match=r"^[^\n]*bee/4.png[^\n]*$"):
        everything(evaluation_split(tmp_path), workers=workers)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_tiny_imagenet(tmp_path, encoding, end):
    wnids, lines = ("n01", "n02", "n03"), []
    write_folders(tmp_path / "train", [f"{wnid}/images" for wnid in wnids])
    for split in ("val", "test"):
        (tmp_path / split / "images").mkdir(parents=True)
    for n, (pixels, label) in enumerate(zip(*toy_images(6, seed=1), strict=True)):
        for split in ("val", "test"):
            Image.fromarray(pixels).save(tmp_path / f"{split}/images/{split}_{n}.png")
        lines.append(f"val_{n}.png\t{wnids[label]}\t0\t0\t7\t7")
    (annotations := tmp_path / "val/val_annotations.txt").write_text(end.join(lines), encoding)
    assert_same([everything(split) for split in splits(tmp_path)], [expected(12, 0), expected(6, 1)])
    assert_same(everything(evaluation_split(tmp_path)), expected(6, 1))
    annotations.write_text(end.join(lines[:-1]), encoding)
    with pytest.raises(ValueError, match="val_annotations.txt is truncated"):
        splits(tmp_path)
