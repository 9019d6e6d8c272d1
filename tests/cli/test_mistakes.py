"""A user's mistake gets one line, and a bug of ours its traceback."""

import argparse
import re
import time
from pathlib import Path

import pytest
import torch
import yaml
from helpers import error_of, linf, tiny_vit, write_folders

from linf_plugins import evaluate
from linf_plugins.evaluation import Evaluator, cost
from linf_plugins.evaluation.journal import Journal
from linf_plugins.layers import Distance
from linf_plugins.runs import read_json
from linf_plugins.training.trainer import Trainer

VIT = "--model vit_tiny_patch16_224 --img-size 8 --model-kwargs patch_size=4 embed_dim=12 depth=1"
NET = "--model linf_dist_tiny --model-kwargs width=8"


@pytest.fixture
def without_training(monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "fit", stop)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (NET, "--kappa 0.3 --hinge-mix 0.5 --temperature-end 9 --attack-steps 3"),
        (f"{NET} --loss hinge --relaxation none", "--ce-end 0.1 --p-end 9"),
        (NET, "--momentum 0.5 --clip-mode agc --amp-dtype bfloat16"),
        (NET, "--scale 0.5 1 --pad-mode zeros --remode rand --model-ema-decay 0.5 --decay-rate 0.5"),
        ("--model relu_mlp_tiny --model-kwargs width=8", "--relaxation lse --p-start 3 --ce-start 1"),
        (VIT, "--loss hinge --relaxation lp --train-eps 0.1 --pyramid-eps 0.1 --mixup-prob 0.5"),
        (f"{VIT} --adversary pixel", "--pyramid-scales 2"),
        (f"{VIT} --adversary universal-pyramid --opt sgd", "--pixel-eps 0.1 --attack-steps 2 --opt-betas 0.5 0.5"),
        (f"{VIT} --no-aug --holdout 0.1", "--hflip 0.5 --aa rand-m9 --val-split test"),
    ],
)
def test_a_typed_flag_that_nothing_takes_is_refused(model, flags, small_data, without_training, capsys):
    for flag in re.split(r" (?=--)", flags):
        assert flag.split()[0] in error_of(capsys, "train -j 0", model, flag, "--data-dir", small_data)
    assert not Path("runs").exists()


def test_flags_that_act_or_only_turn_off_are_taken(small_data, without_training):
    flags = "--relaxation lse --temperature-end 9 --ce-end 0.1 --crop-pad 1 --pad-mode zeros --adversary none --mixup 0"
    assert linf("train", NET, flags, "--data-dir", small_data) == 130
    assert linf("train --preset pyramid-vit-cifar10 --adversary none --data-dir", small_data) == 130


def test_a_key_of_the_users_own_file_counts_as_typed(small_data, capsys):
    Path("own.yaml").write_text("base: fashion-mnist-sample\nkappa: 0.3")
    assert "--kappa" in error_of(capsys, "train --config own.yaml --data-dir", small_data)


@pytest.mark.parametrize("flag", ["--mean 0.5", "--severities 1", "--pgd-steps 3"])
def test_flags_of_eval_that_nothing_takes(flag, distance_run, capsys):
    assert flag.split()[0] in error_of(capsys, "eval", distance_run, "--attacks none", flag)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--model-kwargs width=1e7", "width=10000000"),
        ("--model-kwargs width=2.5", "width is 2.5"),
        ("--model-kwargs width=wide", "width is 'wide'"),
        ("--model-kwargs depth=1000000000", "depth"),
        ("--model-kwargs depth=900 width=5120", "depth=900"),
        ("--model-kwargs diagonal=steep", "diagonal"),
        ("--model linf_dist_hybrid_tiny --model-kwargs head_width=1e9", "1,000,000,000"),
        ("--model linf_dist_conv_tiny --model-kwargs width=1e5", "width"),
        ("--model linf_sortnet_tiny --model-kwargs keep=2", "keep"),
        ("--model vit_tiny_patch16_224 --model-kwargs depth=1000000000", "depth"),
        ("--model vit_tiny_patch16_224 --model-kwargs embed_dim=25", "vit_tiny_patch16_224"),
        ("--model discrete_vit_tiny_patch16_224 --model-kwargs embed_dim=100", "discrete_vit"),
        ("--model linf_dist_tiny --pretrained --model-kwargs width=8", "different width"),
        ("--crop-pad 100000", "--crop-pad"),
        ("--img-size 100000", "--img-size"),
        ("--num-classes 1e12", "--num-classes"),
        ("--method-kwargs nois=1 --method standard", "nois"),
    ],
)
def test_absurd_sizes_are_refused_by_name(flags, named, capsys):
    assert named in error_of(capsys, "train", flags)


@pytest.mark.parametrize("kind", [RuntimeError, TypeError, ValueError, AssertionError])
@pytest.mark.parametrize(
    ("owner", "name"), [(Distance, "reset_parameters"), (Distance, "distances"), (Evaluator, "verdicts")]
)
def test_a_bug_of_ours_keeps_its_traceback(kind, owner, name, small_data, monkeypatch):
    def bug(*_):
        raise kind("a shape of ours")

    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(kind, match="^a shape of ours$"):
        linf("train --epochs 1", NET, "--data-dir", small_data)


def test_help_starts_with_examples_and_shows_the_defaults_that_a_run_uses(distance_run, capsys):
    with pytest.raises(SystemExit):
        linf("train --help")
    text = " ".join(capsys.readouterr().out.split())
    assert text.index("linf train --preset mnist-long") < text.index("--data-dir DATA_DIR")
    lr = yaml.safe_load((distance_run / "args.yaml").read_text())["lr"]
    assert f"learning rate (default: {lr:g}; for timm's models 0.001)" in text and "(default: 3/255)" in text


def test_a_folder_from_timms_training_script_is_evaluated(capsys):
    data, vit = write_folders(Path("data/validation"), "01234", count=20), tiny_vit(global_pool="avg")
    kwargs = {"patch_size": 4, "embed_dim": 16, "depth": 2, "num_heads": 2, "img_size": 8}
    args = {"model": "vit_tiny_patch16_224", "model_kwargs": kwargs, "num_classes": 5, "gp": "avg", "img_size": None}
    args |= {"data_dir": "data", "dataset": "", "val_split": "validation", "mean": [0.1] * 3, "std": [0.1] * 3}
    write_folders(Path("data/train"), "01234")
    Path("theirs").mkdir()
    Path("theirs/args.yaml").write_text(yaml.safe_dump({**args, "workers": 4, "eval_metric": "top1"}))
    assert "neither model_best.pth.tar nor last.pth.tar" in error_of(capsys, "eval theirs")
    torch.save({"state_dict": vit.state_dict(), "args": argparse.Namespace(**args)}, "theirs/model_best.pth.tar")
    assert linf("eval theirs -j 0 --per-image theirs.csv --json out.json") == 0
    evaluate(vit, data, mean=args["mean"], std=args["std"], per_image="ours.csv", workers=0)
    assert read_json(Path("out.json"))["images"] == 20
    assert Path("theirs.csv").read_text() == Path("ours.csv").read_text()
    assert "no unfinished run" in error_of(capsys, "train --resume --output .")


def test_a_proofs_time_leaves_out_its_first_call(distance_run, monkeypatch):
    """The clock is simulated: the first proof takes as long as compiling would, and later ones a second."""
    certify, now = cost.certify, [0.0]

    def slow_at_first(*args):
        now[0] += 1 if now[0] else 30
        return certify(*args)

    monkeypatch.setattr(cost, "certify", slow_at_first)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert evaluate(distance_run, attacks=[])["proof_seconds_per_image"] == 1 / 45


def test_an_evaluation_needs_no_journal(distance_run, capsys):
    expected = evaluate(distance_run, attacks=["pgd"], audit=True)["pgd"]
    Path("cache").rename("old cache")
    Path("cache").touch()  # permissions would not stop root
    assert evaluate(distance_run, attacks=["pgd"], audit=True)["pgd"] == expected


def test_a_damaged_journal_is_passed_over(distance_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "discard", lambda self: None)
        expected = evaluate(distance_run, attacks=["pgd"], audit=True)["pgd"]
    (journal,) = Path("cache").glob("*/evaluations/*")
    journal.write_text("0")
    assert evaluate(distance_run, attacks=["pgd"], audit=True)["pgd"] == expected > 0
