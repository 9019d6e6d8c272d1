"""Fine-tuning an ordinary model: its defaults, and frozen layers."""

import copy
from pathlib import Path

import pytest
import timm
import torch
import yaml
from helpers import assert_same, tiny_resnet, tiny_vit
from timm.models._hub import save_for_hf
from torch import nn

from linf_plugins import UsageError, train

QUICK = {"epochs": 2, "batch_size": 8, "workers": 0, "no_aug": True, "input_size": [3, 8, 8], "seed": 0}


def data(count=16, seed=0):
    return torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(seed)), torch.arange(count) % 5


@pytest.mark.parametrize(
    ("name", "model_kwargs", "lr"),
    [
        ("test_resnet", {}, 1e-3),
        ("vit_tiny_patch16_224", {"depth": 1, "img_size": 8, "patch_size": 4}, 4e-4),
        ("vit_small_patch16_224", {"depth": 1, "img_size": 8, "patch_size": 4}, 2e-4),
    ],
)
def test_the_defaults_for_fine_tuning_follow_the_architecture(name, model_kwargs, lr):
    save_for_hf(timm.create_model(name, **model_kwargs), "start", model_args=model_kwargs, safe_serialization=True)
    results = train("local-dir:start", data(), data(seed=1), adversary="pyramid", **QUICK).results
    assert results["settings"]["lr"] == pytest.approx(lr)
    assert results["settings"]["adversarial_weight"] == 0.1
    assert results["settings"]["attack_fraction"] == (1 if name == "test_resnet" else 0.5)
    assert "pretrained" not in results.get("advice", "")


def test_a_small_dataset_is_fine_tuned_for_a_thousand_updates():
    save_for_hf(tiny_resnet(), "start", safe_serialization=True)

    def stop(*_):
        raise KeyboardInterrupt

    options = {name: value for name, value in QUICK.items() if name not in ("epochs", "batch_size")}
    with pytest.raises(KeyboardInterrupt):
        train("local-dir:start", data(64), data(seed=1), experiment="small", callback=stop, **options)
    settings = yaml.safe_load(Path("runs/small/args.yaml").read_text())
    assert (settings["epochs"], settings["batch_size"]) == (250, 16)


def test_a_large_adversarial_weight_gets_advice_and_a_given_rate_is_kept():
    save_for_hf(tiny_resnet(), "start", safe_serialization=True)
    options = {"adversary": "pyramid", "adversarial_weight": 1, "lr": 0.003, **QUICK}
    results = train("local-dir:start", data(), data(seed=1), **options).results
    assert results["settings"]["lr"] == 0.003
    assert "--adversarial-weight 0.1" in results["advice"]
    assert "Raise --epochs" in results["advice"]


@pytest.mark.parametrize("control", [{"adversarial_weight": 0}, {"attack_strength": 0}])
def test_an_adversary_that_is_switched_off_is_not_blamed(control):
    results = train(tiny_vit(), data(), data(seed=1), adversary="pyramid", lr=0, **control, **QUICK).results
    assert results["train_clean"] < 90
    assert "advice" not in results


def changed_keys(before, after):
    return {name for name, value in before.state_dict().items() if not torch.equal(value, after.state_dict()[name])}


@pytest.mark.parametrize(
    ("create", "count", "trained"),
    [
        (tiny_vit, 2, ("blocks.1", "norm", "head")),
        (tiny_vit, -1, ("head",)),
        (tiny_resnet, 3, ("layer3", "layer4", "fc")),
    ],
)
def test_frozen_layers_keep_their_weights_and_statistics(create, count, trained):
    model = create()
    before = copy.deepcopy(model)
    train(model, data(), data(seed=1), freeze_layers=count, model_ema=True, adversary="pyramid", **QUICK)
    assert changed_keys(before, model) == {name for name in model.state_dict() if name.startswith(trained)}
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.slow
def test_a_run_with_frozen_layers_resumes_exactly():
    save_for_hf(tiny_resnet(), "start", safe_serialization=True)
    options = {"freeze_layers": 2, "model_ema": True, "layer_decay": 0.8, "adversary": "pyramid", **QUICK}
    arguments = ("local-dir:start", data(), data(seed=1))
    whole = train(*arguments, **options)

    def stop(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(*arguments, experiment="stopped", callback=stop, **options)
    resumed = train(None, *arguments[1:], resume="runs/stopped")
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.parametrize(
    ("create", "options", "message"),
    [
        (tiny_vit, {"freeze_layers": 4}, "from -3 to 3"),
        (tiny_vit, {"freeze_layers": -4}, "from -3 to 3"),
        (lambda: "test_resnet", {"freeze_layers": 1}, "would keep random weights"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 5), nn.GELU()), {"freeze_layers": 1}, "group_matcher"),
        (lambda: timm.create_model("linf_dist_tiny", in_chans=3, img_size=8), {"freeze_layers": 1}, "ordinary models"),
    ],
)
def test_layers_that_cannot_be_frozen_are_refused(create, options, message):
    with pytest.raises(UsageError, match=message):
        train(create(), data(), data(seed=1), **QUICK | options)
