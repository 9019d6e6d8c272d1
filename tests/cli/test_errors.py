"""A user's mistake is reported in one line, and a bug in the package keeps its traceback."""

import re
from pathlib import Path

import pytest
from helpers import error_of, linf

from linf_plugins.evaluation import Evaluation
from linf_plugins.layers import Distance
from linf_plugins.training.trainer import Trainer

VIT = "--model vit_tiny_patch16_224 --img-size 8 --model-kwargs patch_size=4 embed_dim=12 depth=1"
NET = "--model linf_dist_tiny --model-kwargs width=8"


def refusal_of(capsys, *parts):
    """Return the error of a command whose flags all exist. The error for an unknown flag would name it too."""
    line = error_of(capsys, *parts)
    assert "unknown argument" not in line
    return line


def test_an_unknown_flag_is_named_with_a_suggestion(capsys):
    line = error_of(capsys, "train --epocs 3")
    assert "unknown argument --epocs" in line
    assert "--epochs" in line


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
def test_a_flag_that_the_run_would_ignore_is_refused(model, flags, small_data, without_training, capsys):
    for flag in re.split(r" (?=--)", flags):
        assert flag.split()[0] in refusal_of(capsys, "train -j 0", model, flag, "--data-dir", small_data)
    assert not Path("runs").exists()


def test_flags_that_have_an_effect_or_turn_a_feature_off_are_accepted(small_data, without_training):
    flags = "--relaxation lse --temperature-end 9 --ce-end 0.1 --crop-pad 1 --pad-mode zeros --adversary none --mixup 0"
    assert linf("train", NET, flags, "--data-dir", small_data) == 130
    assert linf("train --preset pyramid-vit-cifar10 --adversary none --data-dir", small_data) == 130


def test_a_setting_in_the_users_file_is_checked_like_a_flag(small_data, capsys):
    Path("own.yaml").write_text("base: fashion-mnist-sample\nkappa: 0.3")
    assert "--kappa" in refusal_of(capsys, "train --config own.yaml --data-dir", small_data)


@pytest.mark.parametrize("flag", ["--mean 0.5", "--severities 1", "--pgd-steps 3"])
def test_a_flag_that_eval_would_ignore_is_refused(flag, distance_run, capsys):
    assert flag.split()[0] in refusal_of(capsys, "eval", distance_run, "--attacks none", flag)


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
    assert named in refusal_of(capsys, "train", flags)


@pytest.mark.parametrize("kind", [RuntimeError, TypeError, ValueError, AssertionError])
@pytest.mark.parametrize(
    ("owner", "name"), [(Distance, "reset_parameters"), (Distance, "distances"), (Evaluation, "accuracy")]
)
def test_a_bug_in_the_package_keeps_its_traceback(kind, owner, name, small_data, monkeypatch):
    def bug(*_):
        raise kind("an internal error")

    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(kind, match="^an internal error$"):
        linf("train --epochs 1", NET, "--data-dir", small_data)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--attacks pdg", "pdg"),
        ("--json no/out.json", "no does not exist"),
        ("--attacks pgd", "--eps"),
        ("--eps 0.1 --audit", "has none"),
        ("--eps 0.1 --attacks relaxed", "relaxed"),
    ],
)
def test_eval_names_the_cause_of_a_mistake(vit_run, flags, named, capsys):
    assert named in refusal_of(capsys, "eval", vit_run, flags)


def test_a_mistyped_run_is_named(capsys):
    assert "runs/fashoin is neither" in refusal_of(capsys, "eval runs/fashoin")
