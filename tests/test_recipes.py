import json
import os
import runpy
import sys
from pathlib import Path

import pytest
from helpers import linf, words

from linf_plugins.runs import read_json

ROOT = Path(__file__).parent.parent


def recipe(monkeypatch, name, *parts):
    monkeypatch.setattr(sys, "argv", [name, *words(*parts)])
    try:
        runpy.run_path(os.fspath(ROOT / "recipes" / name), run_name="__main__")
    except SystemExit as stop:
        assert not stop.code


TIMM_SCRIPT = """
import argparse, pathlib, sys, timm, torch, yaml
from timm.data import resolve_data_config
from timm.task import ClassificationTask
from timm.task import ClassificationTask as AnotherTask

def train_one_epoch(epoch, task=None):
    result = task(torch.rand(2, 3, 32, 32) * 2 - 1, torch.tensor([0, 1]))
    print(sys.argv[1:], sorted(result), end=" ")
    print(task.config.adversarial_weight, task.config.attack_fraction, end=" ")
    print(task.pyramid.steps, task.normalize.mean.flatten().tolist())

def _parse_args():
    saved = yaml.safe_load(pathlib.Path("args.yaml").read_text()) if "--config" in sys.argv else {}
    return argparse.Namespace(**{"pretrained": "--pretrained" in sys.argv, "initial_checkpoint": ""} | saved), ""

def main():
    _, text = _parse_args()
    pathlib.Path("args.yaml").write_text(text)
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=1)
    resolve_data_config({"mean": [0.25]}, model=model)
    train_one_epoch(0, task=(AnotherTask if "--distill" in sys.argv else ClassificationTask)(model=model))
"""
"""A stand-in for timm's train.py, which is not part of the timm package."""


def test_timms_script_gets_the_adversarial_branch_and_its_own_flags(monkeypatch, capsys):
    Path("train.py").write_text(TIMM_SCRIPT)
    flags = "--lr 0.1 --attack-steps 2 --pyramid-eps 2/255 -b 4 --attack-fraction 1/4 --pretrained"
    recipe(monkeypatch, "timm_train_pyramid.py", "train.py", flags)
    printed = capsys.readouterr().out
    assert "['--lr', '0.1', '-b', '4', '--pretrained']" in printed
    assert "adversarial_loss" in printed
    assert printed.endswith("0.1 0.25 2 [0.25, 0.25, 0.25]\n")

    recipe(monkeypatch, "timm_train_pyramid.py", "train.py", "--config args.yaml --attack-steps 3")
    assert capsys.readouterr().out.endswith("0.1 0.25 3 [0.25, 0.25, 0.25]\n")


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [(TIMM_SCRIPT, "--distill", "without the adversarial branch"), ("def main(): pass", "", "has no resolve_data")],
    ids=["another task", "another version"],
)
def test_a_script_that_cannot_be_hooked_is_refused(monkeypatch, capsys, script, flags, message):
    Path("train.py").write_text(script)
    with pytest.raises(AssertionError):
        recipe(monkeypatch, "timm_train_pyramid.py", "train.py", flags)
    assert message in capsys.readouterr().err


SMALL_VIT = "--img-size 8 --epochs 1 -j 0 --model-kwargs patch_size=4 embed_dim=24 depth=1"


@pytest.mark.slow
def test_the_vq_encoder_recipe(monkeypatch, small_data):
    encoder = "vq.safetensors --img-size 8 --patch-size 4 --codes 16 --code-dim 8 --epochs 2 --workers 0 --data-dir"
    recipe(monkeypatch, "train_vq_encoder.py", encoder, small_data)
    discrete = "num_heads=2 codes=16 code_dim=8 vq_encoder=vq.safetensors --experiment discrete --data-dir"
    assert linf("train --preset pyramid-discrete-vit-b16", SMALL_VIT, discrete, small_data) == 0
    assert read_json(Path("runs/discrete/results.json"))["images"] == 45
    assert "vq.safetensors" not in Path("runs/discrete/config.json").read_text()


@pytest.mark.slow
def test_the_comparing_recipes(monkeypatch, small_data):
    recipe(
        monkeypatch, "pyramid_ablations.py", "structure --limit 2 --severities 1", SMALL_VIT, "--data-dir", small_data
    )
    recipe(monkeypatch, "compare_baselines.py", "--epochs 1 --width 8 --attacks pgd --data-dir", small_data)
    assert [len(read_json(path)["rows"]) for path in sorted(Path("runs").glob("*/*/comparison.json"))] == [8, 5]
    recipe(monkeypatch, "compare_relaxations.py", "--depth 1 --epochs 1 --seeds 0 --data-dir", small_data)
    assert len(read_json(Path("runs/relaxations/comparison/comparison.json"))["rows"]) == 3
    recipe(monkeypatch, "linf_dist_ablations.py", "--epochs 1 -b 32 --model-kwargs width=64 --data-dir", small_data)
    weights = {path.read_bytes() for path in Path("runs/ablations").glob("*/model.safetensors")}
    assert len(weights) == 7  # every change changes the result


@pytest.mark.slow
def test_the_small_data_recipe(monkeypatch, small_data):
    flags = SMALL_VIT, "depth=2 --train-subset 64 -b 16 --limit 2 --severities 1 --data-dir", small_data
    for study, seeds in (("strength", "0 1"), ("adversaries", "0")):
        recipe(monkeypatch, "pyramid_small_data.py", study, "--seeds", seeds, *flags)
    recipe(monkeypatch, "pyramid_small_data.py", "randaugment --seeds 0 --only tuned-none tuned-pyramid", *flags)
    tables = [read_json(path)["rows"] for path in sorted(Path("runs").glob("*/*/comparison.json"))]
    assert [len(rows) for rows in tables] == [6, 2, 5]
    assert all("corrupted" in rows[1]["difference"] for rows in tables)
    weights = {path.read_bytes() for path in Path("runs/pyramid-small-data").glob("*/model.safetensors")}
    assert len(weights) == 2 * 5 + 4 + 2 and Path("runs/pyramid-small-data/strength.png").exists()


@pytest.mark.slow
def test_the_export_recipe(monkeypatch, distance_run, small_data, capsys):
    recipe(monkeypatch, "check_export.py", f"local-dir:{distance_run} --data-dir", small_data)
    assert "0 of 135 logits differ" in capsys.readouterr().out


def test_the_recipe_for_packaged_weights_keeps_its_own_seeds(monkeypatch, small_data, capsys):
    monkeypatch.setattr(sys, "argv", words("reproduce_weights.py e8_cifar10 --seed 1 --data-dir", small_data))
    with pytest.raises(SystemExit):
        runpy.run_path(os.fspath(ROOT / "recipes/reproduce_weights.py"), run_name="__main__")
    assert "sets --seed itself" in capsys.readouterr().err


@pytest.mark.slow
def test_the_recipe_for_packaged_weights(monkeypatch, small_data, capsys):
    flags = "e03_mnist --epochs 1 -b 32 -j 0 --input-size 1 8 8 --model-kwargs width=8 depth=2 --no-check-class-order"
    for _ in range(2):
        recipe(monkeypatch, "reproduce_weights.py", flags, "--data-dir", small_data)
    members = json.loads(Path("runs/reproduced/e03_mnist/config.json").read_text())["model_args"]["members"]
    assert [member["architecture"] for member in members] == ["linf_pruned"] * 9
    assert capsys.readouterr().out.count("% certified") == 2
