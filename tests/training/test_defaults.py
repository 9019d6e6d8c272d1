"""Training under its defaults gives a working net, or says why it cannot."""

import copy
from pathlib import Path

import pytest
import timm
import torch
from helpers import assert_same, error_of, linf, settings_of, tiny_vit, toy_tensors, write_folders
from sklearn.datasets import load_wine
from torch import nn

from linf_plugins import CertifiedTask, PyramidTask, UsageError, certify, evaluate, train
from linf_plugins.layers import Distance, DistanceHead, MeanShift, Sequential, SortedDistance, recompute_means
from linf_plugins.runs import Run

TRAIN, TEST = toy_tensors(), toy_tensors(45, seed=1)
SMALL = {"model_kwargs": {"width": 64}, "attacks": []}


@pytest.mark.parametrize("held_out", ["test", "val"])
def test_only_validation_images_choose_an_epoch(held_out, capsys):
    write_folders(Path("data/train"), count=48), write_folders(Path("data", held_out), seed=1)
    run = Run(train(None, "data", epochs=8, val_interval=1, workers=0, eps=0.01, **SMALL).folder)
    first_best = max(run.summary(), key=lambda row: row["eval_certified"])["epoch"]
    assert first_best < 8
    assert torch.load(run.best_path)["epoch"] == (8 if held_out == "test" else first_best)
    if held_out == "test":
        assert "--holdout" in error_of(capsys, "train --data-dir data --checkpoint-hist 2")


@pytest.mark.slow
def test_a_moving_average_certifies_about_as_much_as_the_plain_run():
    plain, averaged = (train(None, TRAIN, TEST, eps=0.1, model_ema=ema, **SMALL).results for ema in (False, True))
    assert averaged["certified"] >= plain["certified"] - 3 > 80


@pytest.mark.slow
def test_a_moving_average_ends_within_a_point_of_the_default_run():
    plain, averaged = (train(model_ema=ema, attacks=[]).results for ema in (False, True))
    assert abs(averaged["certified"] - plain["certified"]) < 1
    assert abs(averaged["clean"] - plain["clean"]) < 1


def test_few_rows_in_different_units_train_and_the_radius_stays_in_those_units():
    rows, labels = load_wine(return_X_y=True)
    run = train(None, (rows[::2], labels[::2]), (rows[1::2], labels[1::2]), eps=0.05, domain=None)
    assert run.results["clean"] >= 90
    assert run.results["certified"] > 50
    rows = torch.tensor(rows, dtype=torch.float32)
    proof = certify(run.model, rows, labels, 0.05, domain=None)
    for _ in range(20):
        corner = rows + proof.radius[:, None] * torch.randn_like(rows).sign()
        assert torch.equal(run.model(corner).argmax(1), proof.prediction)
    assert run.model.normalize.scale[0] > 100 * run.model.normalize.scale[-1]  # alcohol, and proline


@pytest.mark.parametrize("model", [lambda: tiny_vit(depth=1), lambda: "linf_dist_tiny"], ids=["timm", "certified"])
def test_the_default_length_and_batch_make_enough_updates(model):
    settings = train(model(), toy_tensors(64), TEST, dry_run=True, workers=0)["settings"]
    assert settings["epochs"] * (64 // settings["batch_size"]) >= 300


def test_the_default_loss_learns_a_rare_class(capsys):
    labels = (torch.arange(2000) % 20 == 0).long()
    rows = (0.4 + 0.1 * torch.randn(2000, 4) + 0.12 * labels[:, None]).clamp(0, 1)
    rare = [
        train(None, (rows, labels), (rows, labels), eps=0.01, **SMALL, **flags).results["per_class"]["1"]["clean"]
        for flags in ({}, {"balance_classes": False})
    ]
    assert rare[0] > 60
    assert rare[0] > rare[1] + 20


def test_balanced_accuracy_is_shown_for_uneven_classes(distance_run, capsys):
    data = write_folders(Path("data"), "012", count=30, seed=5)
    for file in list(data.glob("1/*"))[1:]:
        file.unlink()
    assert linf("eval", distance_run, "--attacks none -j 0 --data-dir", data) == 0
    assert "balanced" in capsys.readouterr().out


def test_a_learning_rate_that_suits_sgd_requires_opt():
    with pytest.raises(UsageError, match="--opt sgd"):
        train(tiny_vit(), TRAIN, lr=0.4)


def test_the_means_are_the_same_at_any_batch_size():
    nets = [timm.create_model("linf_dist_tiny", img_size=8, width=16)]
    nets.append(copy.deepcopy(nets[0]))
    for net, size in zip(nets, (1, 128), strict=True):
        recompute_means(net, TRAIN[0].split(size))
    assert_same(nets[0].state_dict(), nets[1].state_dict())
    assert nets[0].forward_features(TRAIN[0]).mean(0).abs().max() < 1e-4


def test_a_layer_with_no_rule_is_named():
    net = Sequential(nn.Flatten(), Distance(64, 8), nn.GELU(), DistanceHead(8, 3))
    with pytest.raises(UsageError, match="GELU"):
        train(net, TRAIN)
    with pytest.raises(UsageError, match="Conv2d"):
        train(tiny_vit(), TRAIN, method="certified")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("side", "expected"),
    [(32, ([32, 8, 1], [4, 1.6, 1.6], 3 / 255, 1)), (128, ([32, 16, 1], [20, 10, 1], 0.5 / 255, 5))],
)
def test_the_pyramid_has_one_default_which_follows_the_image(side, expected):
    vit, seen = tiny_vit(img_size=side, patch_size=16, depth=1, num_classes=2), []
    data = torch.rand(8, 3, side, side), torch.arange(8) % 2
    settings = train(vit, data, data, adversary="pyramid", epochs=1, workers=0).results["settings"]
    names = ("pyramid_scales", "pyramid_multipliers", "attack_alpha", "attack_steps")
    assert tuple(settings[name] for name in names) == expected

    vit.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    attacked = []
    for given in ({}, dict(zip(("scales", "multipliers", "alpha", "steps"), expected, strict=True))):
        torch.manual_seed(0)
        PyramidTask(vit, mean=[0.5] * 3, std=[0.5] * 3, **given)(torch.zeros(2, 3, side, side), data[1][:2])
        attacked.append(seen[-1])
    assert attacked[0].any()
    assert_same(*attacked)


def test_on_small_images_the_attacks_steps_reach_its_limit():
    flags = {"adversary": "pyramid", "pyramid_eps": "8/255", "attack_steps": 4, "epochs": 1, "workers": 0}
    data = torch.rand(8, 3, 8, 8), torch.arange(8) % 2
    assert train(tiny_vit(), data, data, **flags).results["settings"]["attack_alpha"] == pytest.approx(2 / 255)


@pytest.mark.parametrize(("lr", "is_advised"), [(0, True), (0.01, False)])
def test_a_run_says_when_its_adversary_had_nothing_to_regularise(lr, is_advised, capsys):
    """Random labels can only be memorised. Mixup keeps the batches' accuracy low, which must not count."""
    train_data, held_out = ((torch.rand(count, 3, 8, 8), torch.arange(count) % 4) for count in (16, 64))
    flags = {"train_crop_mode": "pad", "hflip": 0, "color_jitter": 0, "mixup": 8, "workers": 0}
    run = train(tiny_vit(), train_data, held_out, adversary="pyramid", lr=lr, epochs=80, val_interval=80, **flags)
    assert run.results["train_clean"] == evaluate(run.model, train_data, split="train", attacks=[])["clean"]
    assert ("--attack-strength" in capsys.readouterr().err) == ("advice" in run.results) == is_advised


def test_a_subclass_of_distance_honours_keep():
    class Own(Distance):
        pass

    own, sortnets, rows = Own(6, 3, keep=0.5).eval(), SortedDistance(6, 3, keep=0.5).eval(), torch.rand(4, 6)
    sortnets.load_state_dict(own.state_dict())
    assert_same(own(rows), sortnets(rows))
    assert (own(rows) < (rows[:, None] - own.weight).abs().amax(-1)).all()


def test_overriding_margin_loss_changes_the_loss():
    class SquaredHinge(CertifiedTask):
        def margin_loss(self, margins, least_margins, target):
            return least_margins.amin(1).square()

    net = Sequential(nn.Flatten(), Distance(64, 64, -3), MeanShift(64), DistanceHead(64, 3))
    task = SquaredHinge(net, 0.1, 40, train_eps=0.15)
    result = task(*TRAIN)
    margins = result["output"].gather(1, TRAIN[1][:, None]) - result["output"].scatter(1, TRAIN[1][:, None], -1e9)
    assert result["loss"].item() == pytest.approx((0.3 - margins.amin(1)).relu().square().mean().item())
    optimizer = task.create_optimizer()
    for _ in range(40):
        optimizer.zero_grad()
        task(*TRAIN)["loss"].backward()
        optimizer.step()
    assert evaluate(task.finish([TRAIN]), TEST, eps=0.03, attacks=[])["certified"] > 80


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--opt sgd", "do not learn under --opt sgd"),
        ("--opt lars", "do not learn under --opt lars"),
        ("--batch-size 1", "--batch-size of 2 or more"),
        ("--layer-decay 0.5", "does not accept --layer-decay"),
        ("--gp avg", "does not accept --gp"),
        ("--sched rsqrt", "--warmup-epochs"),
        ("--train-eps-factor 2 --train-eps 0.1", "are alternatives"),
    ],
)
def test_an_option_under_which_a_certified_net_cannot_learn_is_refused(flags, message, small_data, capsys):
    assert message in error_of(capsys, "train --model-kwargs width=8", flags, "--data-dir", small_data)


def test_a_typed_factor_wins_over_a_presets_training_radius():
    assert [settings_of("mnist-long", **flags).train_eps for flags in ({}, {"train_eps_factor": 2})] == [0.45, None]


def test_an_empty_radius_is_refused_rather_than_read_as_0(small_data, capsys):
    Path("own.yaml").write_text("eps:\nepochs: 1")
    assert "give --eps" in error_of(capsys, "train --config own.yaml --data-dir", small_data)
