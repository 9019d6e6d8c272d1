from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import error_of, linf, toy_images, write_folders
from safetensors.torch import save_file
from timm.data import ImageNetInfo

from linf_plugins.data.corruptions import ALEXNET_ERRORS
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
    save_file(state, "fixed.safetensors")


def test_a_subset_of_imagenet_masks_the_logits():
    results = results_of(IMAGENET, "--data-dir", write_folders(Path("r"), WNIDS, count=8))
    assert (results["classes"], results["clean"], results["eps"]) == (3, 25, None)


def test_folders_that_match_no_class_are_refused(capsys):
    assert "cannot be matched" in error_of(capsys, "eval", IMAGENET, "--data-dir", write_folders(Path("pets")))
    assert "--data-dir" in error_of(capsys, "eval", IMAGENET)


def test_imagenet_c_gives_mce():
    for name in ALEXNET_ERRORS:
        for severity in "12345":
            write_folders(Path("c", "noise" if "noise" in name else "", name, severity), WNIDS, count=4)
    results = results_of(IMAGENET, "--data-dir c")
    assert results["corrupted"] == 25 and results["mce"] == pytest.approx(
        np.mean([75 / e for e in ALEXNET_ERRORS.values()])
    )
    assert "mce" not in results_of(IMAGENET, "--data-dir c --severities 1")


def test_cifar_10_c_arrays(distance_run, capsys):
    Path("c").mkdir()
    pixels, labels = toy_images(9)
    np.save("c/labels.npy", np.tile(labels, 5))
    np.save("c/fog.npy", np.concatenate([pixels] * 4 + [np.roll(pixels, 1, 0)])[..., None].repeat(3, -1))
    results = results_of(distance_run, "--data-dir c")
    assert (
        results["corruptions"] == {"fog": {"1": 100, "2": 100, "3": 100, "4": 100, "5": 0}}
        and results["corrupted"] == 80
    )
    Path("c/fog.npy").write_bytes(Path("c/fog.npy").read_bytes()[:300])
    assert "fog.npy is truncated" in error_of(capsys, "eval", distance_run, "--data-dir c")


def test_corruption_on_the_fly_is_labelled_and_repeatable(distance_run, capsys):
    first, second = (
        results_of(distance_run, "--corrupt --severities 5 --limit 9 --attacks none -j 0") for _ in range(2)
    )
    assert first["corruptions"] == second["corruptions"] and first["corruptions"].keys() == ALEXNET_ERRORS.keys()
    assert first["corrupted"] < first["clean"] and "corrupted (on the fly)" in capsys.readouterr().out
