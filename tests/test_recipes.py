import os
import re
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import timm
import torch
from helpers import assert_same, toy_tensors, words

import linf_plugins
from linf_plugins.packing import needed_weights
from linf_plugins.runs import read_json

ROOT = Path(__file__).parent.parent


def recipe(monkeypatch, name, *parts):
    monkeypatch.setattr(sys, "argv", [name, *words(*parts)])
    try:
        runpy.run_path(os.fspath(ROOT / "recipes" / name), run_name="__main__")
    except SystemExit as stop:
        assert not stop.code


SMALL_VIT = "--img-size 8 --epochs 1 -j 0 --model-kwargs patch_size=4 embed_dim=24 depth=1"


@pytest.mark.slow
def test_the_training_recipes(monkeypatch, small_data):
    encoder = "vq.safetensors --img-size 8 --patch-size 4 --codes 16 --code-dim 8 --epochs 2 --workers 0 --data-dir"
    recipe(monkeypatch, "train_vq_encoder.py", encoder, small_data)
    discrete = "num_heads=2 codes=16 code_dim=8 vq_encoder=vq.safetensors --experiment discrete --data-dir"
    recipe(monkeypatch, "train_pyramid_vit.py", "pyramid-discrete-vit-b16", SMALL_VIT, discrete, small_data)
    assert read_json(Path("runs/discrete/results.json"))["images"] == 45
    assert "vq.safetensors" not in Path("runs/discrete/config.json").read_text()


@pytest.mark.slow
def test_the_comparing_recipes(monkeypatch, small_data, capsys):
    recipe(
        monkeypatch, "pyramid_ablations.py", "structure --limit 2 --severities 1", SMALL_VIT, "--data-dir", small_data
    )
    recipe(monkeypatch, "compare_baselines.py", "--epochs 1 --width 8 --attacks pgd --data-dir", small_data)
    assert [len(read_json(path)["rows"]) for path in sorted(Path("runs").glob("*/*/comparison.json"))] == [8, 5]
    recipe(monkeypatch, "compare_relaxations.py", "--depth 1 --epochs 1 --seeds 0 --data-dir", small_data)
    assert "lse, 2 epochs: clean" in capsys.readouterr().out
    recipe(monkeypatch, "linf_dist_ablations.py", "--epochs 1 -b 32 --model-kwargs width=64 --data-dir", small_data)
    weights = {path.read_bytes() for path in Path("runs/ablations").glob("*/model.safetensors")}
    assert len(weights) == 7  # every change changes the result


@pytest.mark.slow
def test_the_small_data_recipe(monkeypatch, small_data, capsys):
    flags = SMALL_VIT, "depth=2 --train-subset 64 -b 16 --limit 2 --severities 1 --data-dir", small_data
    for study, seeds in (("strength", "0 1"), ("adversaries", "0")):
        recipe(monkeypatch, "pyramid_small_data.py", study, "--seeds", seeds, *flags)
    recipe(monkeypatch, "pyramid_small_data.py", "randaugment --seeds 0 --only tuned-none tuned-pyramid", *flags)
    assert len(re.findall(r"clean .*, corrupted", capsys.readouterr().out)) == 5 + 6 + 2
    weights = {path.read_bytes() for path in Path("runs/pyramid-small-data").glob("*/model.safetensors")}
    assert len(weights) == 2 * 5 + 4 + 2 and Path("runs/pyramid-small-data/strength.png").exists()


@pytest.mark.slow
def test_the_export_recipe(monkeypatch, distance_run, small_data, capsys):
    recipe(monkeypatch, "check_export.py", f"local-dir:{distance_run} --data-dir", small_data)
    assert "0 of 135 logits differ" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("joined", [False, True])
def test_packed_weights_are_smaller_and_act_alike(monkeypatch, distance_run, small_data, joined):
    folder = Path("both") if joined else distance_run
    if joined:
        linf_plugins.ensemble([distance_run, distance_run], folder)
    name = f"local-dir:{folder}"
    recipe(monkeypatch, "pack_weights.py", name, "packed.safetensors --data-dir", small_data)
    shutil.copy(folder / "config.json", ".")
    packed = Path("packed.safetensors").rename("model.safetensors")
    assert packed.stat().st_size < 0.45 * (folder / "model.safetensors").stat().st_size
    ours, whole = (timm.create_model(each, pretrained=True).eval() for each in ("local-dir:.", name))
    images, _ = toy_tensors()
    assert_same(ours(images), whole(images), rtol=0, atol=0.02)


def test_packing_keeps_a_weight_that_decides_or_whose_stand_in_would():
    inputs, weight = torch.tensor([[0.0, 4.0, 0.5]]), torch.tensor([[1.0, 4.0, 0.5], [9.0, 4.0, 0.5]])
    assert needed_weights(weight, inputs, fill=torch.zeros(3)).tolist() == [[True, True, False], [True, False, False]]
