"""Corrupted copies, and ImageNet's shifted test sets."""

import csv
import json
import pkgutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import error_of, evaluation_split, linf, toy_images, write_folders
from PIL import Image
from safetensors.torch import save_file
from timm.data import ImageNetInfo
from torch.nn import functional as F

from linf_plugins import compare, evaluate
from linf_plugins.data.readers.corruptions import ALEXNET_ERRORS, corrupt_on_the_fly
from linf_plugins.runs import read_json

WNIDS = [ImageNetInfo().label_names()[n] for n in (1, 2, 4)]
IMAGENET = "test_resnet --checkpoint fixed.safetensors --img-size 16 -j 0"


def results_of(*parts):
    assert linf("eval", *parts, "--json out.json") == 0
    return read_json(Path("out.json"))


@pytest.fixture(autouse=True)
def fixed_imagenet_model(isolated):
    """It prefers class 0, and then class 4, whatever it sees."""
    state = timm.create_model("test_resnet").state_dict()
    state["fc.weight"].zero_()
    state["fc.bias"].copy_(2 * (torch.arange(1000) == 0) + (torch.arange(1000) == 4))
    save_file(state, "fixed.safetensors", metadata={"format": "pt"})


def test_a_subset_of_imagenet_masks_the_logits_only_when_asked(capsys):
    data = write_folders(Path("r"), WNIDS, count=8)
    assert results_of(IMAGENET, "--data-dir", data)["clean"] == 0
    results = results_of(IMAGENET, "--mask-logits --data-dir", data)
    assert (results["classes"], results["clean"], results["eps"]) == (3, 25, None)
    assert capsys.readouterr().out.count("Only the logits of the data's 3 classes count") == 1


@pytest.mark.slow
def test_imagenet_r_is_known_by_its_classes_and_says_that_it_masks():
    indices = pkgutil.get_data("timm.data", "_info/imagenet_r_indices.txt").split()
    names = [ImageNetInfo().label_names()[int(n)] for n in indices]
    results = results_of(IMAGENET, "--data-dir", write_folders(Path("renditions"), names, count=200))
    assert (results["classes"], results["clean"], results["masked_logits"]) == (200, 0.5, True)


def test_folders_that_match_no_class_are_refused(capsys):
    assert "cannot be matched" in error_of(capsys, "eval", IMAGENET, "--data-dir", write_folders(Path("pets")))
    assert "--data-dir" in error_of(capsys, "eval", IMAGENET)


@pytest.mark.slow
def test_imagenet_c_gives_mce():
    for name in ALEXNET_ERRORS:
        for severity in "12345":
            write_folders(Path("c", "noise" if "noise" in name else "", name, severity), WNIDS, count=4)
    results = results_of(IMAGENET, "--data-dir c")
    assert results["corrupted"] == 0
    assert results["mce"] == pytest.approx(np.mean([100 / e for e in ALEXNET_ERRORS.values()]))
    assert "mce" not in results_of(IMAGENET, "--data-dir c --severities 1")


def test_cifar_10_c_arrays(distance_run, capsys):
    Path("c").mkdir()
    pixels, labels = toy_images(9)
    np.save("c/labels.npy", np.tile(labels, 5))
    np.save("c/fog.npy", np.concatenate([pixels] * 4 + [np.roll(pixels, 1, 0)])[..., None].repeat(3, -1))
    results = results_of(distance_run, "--data-dir c")
    assert results["corruptions"] == {"fog": {"1": 100, "2": 100, "3": 100, "4": 100, "5": 0}}
    assert results["corrupted"] == 80
    assert evaluate(distance_run, "c").outcomes.scores("corrupted").tolist() == [0.8] * 9
    Path("c/fog.npy").write_bytes(Path("c/fog.npy").read_bytes()[:300])
    assert "fog.npy is truncated" in error_of(capsys, "eval", distance_run, "--data-dir c")


@pytest.mark.slow
def test_corruption_on_the_fly_is_labelled_and_repeatable(distance_run, capsys):
    first, second = (
        results_of(distance_run, "--corrupt --severities 5 --limit 9 --attacks none -j 0") for _ in range(2)
    )
    assert first["corruptions"] == second["corruptions"]
    assert first["corruptions"].keys() == ALEXNET_ERRORS.keys()
    assert first["corrupted"] < first["clean"]
    assert "corrupted (on the fly)" in capsys.readouterr().out


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, format="PNG")


class ReadsItsClass(torch.nn.Module):
    """A picture's brightest value is its class. Class 0 comes second, and the class after it third."""

    def forward(self, x):
        top = (255 * x.amax((1, 2, 3))).round().long()
        return sum(weight * F.one_hot(n, 1000) for weight, n in ((4.0, top), (2.0, 0 * top), (1.0, top + 1)))


def picture(value, frame=None):
    pixels = np.full((16, 16, 3), value if frame is None else frame, np.uint8)
    pixels[2:-2, 2:-2] = value
    return pixels


def write_named_sets():
    for n, value in enumerate((7, 8, 9, 3), 1):
        save(f"real/val/ILSVRC2012_val_{n:08d}.JPEG", picture(value))
    Path("real/real.json").write_text("[[7], [], [5, 9], [4]]", "utf-8-sig")
    for folder, value in (("2", 2), ("10", 10), ("100", 100), ("9", 0)):
        save(f"v2/{folder}/0.jpeg", picture(value))
    for wnid, (value, frame) in zip(WNIDS, ((0, 1), (0, 2), (4, 4)), strict=True):  # a crop would lose the frame
        save(f"stylized/{wnid}/0.png", picture(value, frame))
    for name, value in (("chair/0", 11), ("chair/1", 12), ("chair/2", 10), ("mug/0", 11), ("unshared/0", 1)):
        save(f"objectnet/images/{name}.png", picture(value, frame=255))
    (mappings := Path("objectnet/mappings")).mkdir()
    files = {
        "folder_to_objectnet_label.json": {"chair": "Chair", "mug": "Mug", "unshared": "Unshared"},
        "objectnet_to_imagenet_1k.json": {"Chair": "folding chair; rocking chair, rocker", "Mug": "coffee mug"},
        "pytorch_to_imagenet_2012_id.json": {"20": 0, "12": 1, "11": 2},
    }
    for name, content in files.items():
        (mappings / name).write_text(json.dumps(content))
    (mappings / "imagenet_to_label_2012_v2").write_bytes(b"coffee mug\r\nrocking chair, rocker\r\nfolding chair\r\n")
    return {name: name for name in ("real", "v2", "stylized", "objectnet")}


def test_each_named_set_is_read_and_scored_in_its_own_way():
    settings = {"input_size": (3, 16, 16), "crop_pct": 0.5, "pixel_max": 255, "workers": 0}
    ours, *papers = compare([ReadsItsClass()], test_sets=write_named_sets(), published=True, output="out", **settings)
    scores = {label: (round(result["score"]), result["images"]) for label, result in ours["test_sets"].items()}
    assert scores == {"ReaL": (67, 3), "V2": (75, 4), "Stylized": (100, 3), "ObjectNet": (75, 4)}
    assert [row["test_sets"] for row in papers][2] == {"ReaL": {"score": 86.82}, "Stylized": {"score": 19.14}}
    assert Path("out/comparison.md").read_text("utf-8").startswith("| model | ReaL | V2 | Stylized | ObjectNet |")


def test_named_sets_stand_beside_the_usual_columns(capsys):
    write_folders(Path("r"), WNIDS, count=8)
    assert linf("compare", IMAGENET, "--data-dir r --attacks pyramid --test-sets r=r mine=r --csv t.csv") == 0
    (row,) = csv.DictReader(Path("t.csv").read_text().splitlines())
    assert (row["clean"], row["pyramid"], row["on mine"], row["on R"]) == ("0.0", "0.0", "0.0", "25.0")
    for sets, message in (
        ("r", "NAME=FOLDER"),
        ("r=none", "none does not exist"),
        ("c=r", "all of ImageNet-C"),
        ("real=r", "ILSVRC2012_val"),
        ("objectnet=r", "mappings/"),
    ):
        assert message in error_of(capsys, "compare", IMAGENET, "--test-sets", sets)


def test_the_pyramid_attack_has_its_own_budget(distance_run):
    results = results_of(distance_run, "--eps 0.001 --attacks pgd pyramid")
    assert results["pyramid"] < results["certified"] == results["worst_case"] == results["clean"]


def test_small_images_are_corrupted_before_they_are_enlarged():
    split, config = (
        evaluation_split(),
        {"input_size": (3, 56, 56), "crop_pct": 1, "interpolation": "nearest"},
    )
    name, _, corrupted = next(corrupt_on_the_fly(split, config, [1]))
    pixels = np.asarray(corrupted.items[0][0])
    assert name == "gaussian_noise" and (pixels[::2, ::2] == pixels[1::2, 1::2]).all()
