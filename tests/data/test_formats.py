"""Archives, CIFAR's and Kaggle's files, class maps, and the matching of folders to classes."""

import hashlib
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import (
    assert_same,
    error_of,
    evaluation_split,
    linf,
    splits,
    toy_images,
    warnings_of,
    write_folders,
    write_idx,
)
from PIL import Image
from safetensors.torch import load_file
from torchvision.datasets import CIFAR10

import linf_plugins
from linf_plugins import UsageError
from linf_plugins.data import Split, match_classes
from linf_plugins.data.readers import files
from linf_plugins.runs import Run, read_json

TINY = "train --epochs 2 -b 16 --model-kwargs width=64 -j 0 --attacks none"
(X, Y), (X_VAL, Y_VAL), (X_TEST, Y_TEST) = (toy_images(n, seed=s) for n, s in ((128, 0), (30, 2), (45, 1)))
KERAS = dict(x_train=X, y_train=Y, x_test=X_TEST, y_test=Y_TEST)


def labels_of(split):
    return split.labels().tolist()


@pytest.mark.parametrize("path", ["folder/data.npz", "folder"])
def test_an_archive_trains_as_the_same_idx_files_do(path):
    write_idx(Path("idx"))
    Path("folder").mkdir()
    np.savez_compressed("folder/data.npz", **KERAS)
    assert linf(TINY, "--data-dir idx --experiment a") == linf(TINY, "--data-dir", path, "--experiment b") == 0
    assert_same(load_file("runs/a/model.safetensors"), load_file("runs/b/model.safetensors"))
    assert linf_plugins.evaluate("runs/b", attacks="none")["images"] == 45


def test_medmnist_is_validated_on_val_and_evaluated_on_test():
    colour = {"train": (X, Y), "val": (X_VAL, Y_VAL), "test": (X_TEST, Y_TEST)}
    arrays = {f"{name}_images": np.stack([x] * 3, -1) for name, (x, _) in colour.items()}
    np.savez("med.npz", **arrays, **{f"{name}_labels": y[:, None] for name, (_, y) in colour.items()})
    train, held_out = splits("med.npz")
    assert (train.shape, len(held_out), len(evaluation_split("med.npz"))) == ((3, 8, 8), 30, 45)


@pytest.mark.parametrize("keys", [("x_train", "y_train"), ("X", "y"), ("images", "labels")])
def test_an_archive_with_one_split_holds_a_tenth_out(keys):
    np.savez("one.npz", **dict(zip(keys, (X / 255, Y), strict=True)))
    assert list(map(len, splits("one.npz"))) == [115, 13]
    assert linf_plugins.load_dataset("one.npz")[0][0].shape == (1, 8, 8)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (dict(arr_0=X), "found arr_0"),
        (dict(x_train=X), "no y_train"),
        (KERAS | dict(y_train=Y[1:]), "one class index for each of 128"),
        (KERAS | dict(y_train=np.eye(3)[Y]), "one class index"),
        (KERAS | dict(x_train=X.astype(float)), "[0, 1]"),
        (KERAS | dict(y_train=Y.astype(object)), "plain arrays"),
        (KERAS | dict(train_images=X, train_labels=Y), "second array"),
    ],
)
def test_a_bad_archive_is_named(arrays, cause, capsys):
    np.savez("bad.npz", **arrays)
    assert cause in error_of(capsys, TINY, "--data-dir bad.npz")


def test_a_truncated_or_huge_archive_is_refused(capsys, monkeypatch):
    np.savez("whole.npz", **KERAS)
    Path("cut.npz").write_bytes(Path("whole.npz").read_bytes()[:5000])
    assert "cut.npz is truncated" in error_of(capsys, TINY, "--data-dir cut.npz")
    monkeypatch.setattr(files, "MAX_NPZ_BYTES", 1000)
    assert "32 GiB" in error_of(capsys, TINY, "--data-dir whole.npz")


def test_cifars_own_folder_opens_only_with_its_checksums(monkeypatch):
    (folder := Path("data/cifar-10-batches-py")).mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(4, 3072), dtype=np.uint8)
    batch = {"data": pixels, "labels": [2, 0, 1, 0]}
    files = {"data_batch_1": batch, "test_batch": batch, "batches.meta": {"label_names": ["a", "b", "c"]}}
    for name, content in files.items():
        (folder / name).write_bytes(pickle.dumps(content))
    with pytest.raises(UsageError, match="differs from the published"):
        evaluation_split("data")
    sums = {name: hashlib.md5((folder / name).read_bytes()).hexdigest() for name in files}
    monkeypatch.setattr(CIFAR10, "train_list", [["data_batch_1", sums["data_batch_1"]]])
    monkeypatch.setattr(CIFAR10, "test_list", [["test_batch", sums["test_batch"]]])
    monkeypatch.setitem(CIFAR10.meta, "md5", sums["batches.meta"])
    for path in ("data", folder, shutil.copytree(folder, "renamed")):
        image, label = (dataset := linf_plugins.load_dataset(path, train=False))[0]
        assert (label, dataset.classes) == (2, ["a", "b", "c"])
        assert torch.equal(image, torch.from_numpy(pixels[0]).reshape(3, 32, 32) / 255)


IDS = ("n01440764", "n01443537", "n01484850")
SOLUTION = "ImageId,PredictionString\n" + "".join(
    f"ILSVRC2012_val_{n + 1:08},{IDS[n % 3]} 1 2 3 4 {IDS[n % 3]} 5 6 7 8 \n" for n in reversed(range(6))
)


def kaggle(solution):
    splits = write_folders(Path("kaggle/ILSVRC/Data/CLS-LOC/train"), IDS).parent
    for split in ("val", "test"):
        (splits / split).mkdir()
        for n in range(6):
            Image.fromarray(X[n]).save(splits / split / f"ILSVRC2012_{split}_{n + 1:08}.JPEG")
    Path("kaggle/LOC_val_solution.csv").write_bytes(solution.encode())
    return splits


@pytest.mark.parametrize("solution", [SOLUTION, "\ufeff" + SOLUTION.replace(",", ";").replace("\n", "\r\n") + ";\r\n"])
def test_imagenets_flat_val_is_labelled_by_kaggles_file(solution):
    folder = kaggle(solution)
    for path in ("kaggle", folder, folder / "val"):
        split = evaluation_split(path)
        assert (tuple(split.names), labels_of(split)) == (IDS, [0, 1, 2, 0, 1, 2])
    assert len(splits("kaggle")[1]) == 6


@pytest.mark.parametrize(
    ("solution", "cause"),
    [
        (SOLUTION.rsplit("ILS", 1)[0], "no row for .*00000001"),
        (SOLUTION[:-32], "line 7"),
        (SOLUTION + f"ILSVRC2012_val_00000001,{IDS[1]}\n", "second class"),
        (SOLUTION.partition("\n")[2], "no header"),
    ],
    ids=["a row short", "cut in a row", "twice", "no header"],
)
def test_a_bad_solution_is_named(solution, cause):
    kaggle(solution)
    with pytest.raises(UsageError, match=cause):
        evaluation_split("kaggle")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("map.txt", b"cat\nant\nbee\n"),
        ("map.txt", "\ufeffcat \r\nAnt\r\nbee\r\n\r\n".encode()),
        ("map.pkl", pickle.dumps({"ant": 1, "bee": 2, "cat": 0})),
    ],
    ids=["plain", "windows", "pickled"],
)
def test_a_class_map_numbers_the_folders(name, content):
    write_folders(Path("data"), count=3)
    Path("data", name).write_bytes(content)
    split = evaluation_split("data", class_map=name)
    assert dict(zip((Path(file).parent.name for file in split.items.files), split.labels(), strict=True)) == {
        "cat": 0,
        "ant": 1,
        "bee": 2,
    }


class Exploit:
    def __reduce__(self):
        return Path("pwned").touch, ()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("map.txt", b"ant\n\nbee\n", "line 2 is blank"),
        ("map.txt", b"ant\nbee\nant\n", "twice"),
        ("map.txt", "ant\nbee\n".encode("utf-16"), "UTF-8"),
        ("map.txt", b"dog\n", "lists none"),
        ("map.txt", b"", "empty"),
        ("map.pkl", pickle.dumps(Exploit()), "not permitted"),
    ],
    ids=["blank", "twice", "utf-16", "others", "empty", "code"],
)
def test_a_bad_class_map_is_named(name, content, cause):
    write_folders(Path("data"), count=3)
    Path(name).write_bytes(content)
    with pytest.raises(UsageError, match=cause):
        evaluation_split("data", class_map=name)
    assert not Path("pwned").exists()


def test_a_run_keeps_its_class_map_and_leaves_unlisted_classes_out(capsys, monkeypatch):
    write_folders(Path("data/train"), count=96)
    write_folders(Path("data/val"), count=30, seed=1)
    Path("map.txt").write_text("cat\nant\n")
    assert "'bee'" in warnings_of(capsys, TINY, "--epochs 10 --data-dir data --class-map map.txt --experiment a")[0]
    run = Run(Path("runs/a").resolve())
    assert timm.create_model(f"local-dir:{run.folder}").pretrained_cfg["label_names"] == ["cat", "ant"]
    monkeypatch.chdir("data")
    assert linf("eval", run.folder, "--attacks none --json out.json") == 0
    results = read_json(Path("out.json"))
    assert results["images"] == 20
    assert results["clean"] == run.results()["clean"] > 90


@pytest.mark.parametrize(
    ("folders", "count", "names", "logits"),
    [
        (["Ankle_boot", "t-shirt"], 3, ["T shirt", "bag", "ankle boot"], [2, 0]),
        (["01_bag", "02-coat"], 2, ["coat", "bag"], [1, 0]),
        (["Cat", "cat"], 2, ["cat", "Cat"], [1, 0]),
        (["0", "1", "2"], 3, ["b", "a", "c"], [0, 1, 2]),
        (["003", "007"], 10, [], [3, 7]),
        (["goldfish", "great_white_shark", "n01440764"], 1000, [], [1, 2, 0]),
        (["1", "2"], 3, ["a", "b", "c"], None),
        (["CAT", "dog"], 3, ["cat", "Cat", "dog"], None),
        (["Cat", "cat"], 2, ["cat", "dog"], None),
        (["maillot", "tench"], 1000, [], None),
        (["a", "b"], 3, [], None),
        (["a", "b", "c"], 3, [], None),
    ],
)
def test_folders_are_matched_where_that_is_unambiguous(folders, count, names, logits):
    split = Split([], folders, is_numbered=False)
    if logits:
        assert match_classes(split, names, count, "net").relabel.tolist() == logits
    else:
        with pytest.raises(UsageError, match="--class-map"):
            match_classes(split, names, count, "net")


def test_packaged_weights_know_their_classes_by_name():
    names = ["T-shirt_top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
    images = linf_plugins.load_dataset(train=False, transform=lambda image: image)
    for n in range(40):
        (folder := Path("data", names[images[n][1]])).mkdir(parents=True, exist_ok=True)
        images[n][0].save(folder / f"{n}.png")
    scores = [
        linf_plugins.evaluate("linf_dist_tiny.e01_fmnist", data, attacks="none", limit=40)["clean"]
        for data in ("data", None)
    ]
    assert scores[0] == scores[1] > 60
