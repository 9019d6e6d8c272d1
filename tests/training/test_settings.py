"""Every entry point gets its settings from one resolver, and none of them ignores what the user asked for."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import assert_same, error_of, linf, toy_tensors
from safetensors.torch import load_file
from timm.models import generate_default_cfgs

from linf_plugins import CertifiedTask, UsageError, extend, layers, train
from linf_plugins.runs import Run
from linf_plugins.training.settings import resolve
from linf_plugins.training.trainer import Trainer

TINY = {"model_kwargs": {"width": 8}, "epochs": 2, "attacks": [], "workers": 0}


def stop(row):
    raise KeyboardInterrupt


def stopped_run(data, **settings):
    """Return the folder of a run that was interrupted after its first epoch."""
    with pytest.raises(KeyboardInterrupt):
        train(None, data, experiment="stopped", callback=stop, **TINY | settings)
    return Path("runs/stopped")


def net(**kwargs):
    return timm.create_model("linf_dist_tiny", img_size=8, width=8, num_classes=3, **kwargs)


class StockNet(extend.ChainNet):
    def new_block(self, inputs, outputs, first):
        return layers.Sequential(layers.Distance(inputs, outputs), layers.MeanShift(outputs))

    def new_head(self, classes):
        return layers.DistanceHead(self.num_features, classes)


class SlowStockNet(StockNet):
    pass


STOCK = extend.register_family(StockNet)
extend.register_family(SlowStockNet, {"lr": 0.001})
default_cfgs = generate_default_cfgs({"stock_net.untrained": extend.default_cfg((1, 8, 8))})


@STOCK.model
def stock_net(pretrained=False, **kwargs):
    return STOCK.build("stock_net", pretrained, **{"depth": 2, "width": 8, **kwargs})


def tuned_values(settings):
    return {name: value for name, value in settings.as_dict().items() if name != "model"}


def test_a_family_without_defaults_gets_those_of_the_nearest_family():
    expected = tuned_values(resolve(None, {"model": "linf_dist_tiny"}))
    assert expected["lr"] == 0.05
    assert tuned_values(resolve(None, {"model": "stock_net"})) == expected
    assert tuned_values(resolve(None, {}, stock_net())) == expected


def test_a_familys_own_defaults_override_the_nearest_familys():
    settings = resolve(None, {}, SlowStockNet(depth=2, width=8, img_size=8))
    assert settings.config.lr == 0.001
    assert settings.method.p_start == 4


@pytest.mark.parametrize(
    ("name", "alternative"),
    [("lr_base", "lr"), ("train_eps_factor", "train_eps"), ("warmup_fraction", "warmup_epochs")],
)
def test_a_flag_replaces_its_alternative_in_a_preset(name, alternative):
    Path("own.yaml").write_text(f"{alternative}: 0.25")
    values = resolve("own.yaml", {name: 0.5}).as_dict()
    assert values[name] == 0.5
    assert values[alternative] != 0.25


def test_the_default_run_has_the_pooled_stem():
    assert train(dry_run=True)["settings"]["model_kwargs"]["stem"] == "pooled"


@pytest.mark.slow
@pytest.mark.parametrize("stem", ["pixels", "pooled"])
def test_a_checkpoint_keeps_its_stem_in_the_default_run(stem):
    start = train(**TINY | {"model_kwargs": {"width": 8, "stem": stem}}, train_subset=64)
    run = train(**TINY, train_subset=64, initial_checkpoint=start.folder / "model.safetensors")
    assert str(run.model.stem) == str(start.model.stem)


@pytest.mark.slow
def test_pretrained_without_a_model_starts_from_the_packaged_weights():
    run = train(pretrained=True, epochs=1, lr=1e-6, train_subset=256, batch_size=256, attacks=[], workers=0)
    assert run.results["clean"] > 80


@pytest.mark.parametrize("as_file", [False, True])
def test_the_default_model_for_other_data_accepts_tabular_input(as_file):
    rows = torch.rand(64, 4)
    data = (rows, (rows[:, 0] > 0.5).long())
    if as_file:
        np.savez("rows.npz", x=data[0], y=data[1])
    settings = train(None, "rows.npz" if as_file else data, dry_run=True)["settings"]
    assert settings["model_kwargs"].items() >= {"depth": 2, "width": 256, "in_features": 4}.items()


def test_two_alternative_flags_are_refused():
    with pytest.raises(UsageError, match="are alternatives"):
        resolve(None, {"warmup_fraction": 0.5, "warmup_epochs": 1})


def test_the_settings_are_frozen():
    settings = resolve(None, {})
    for config, name in ((settings, "method"), (settings.config, "lr"), (settings.method, "p_start")):
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(config, name, 1)


def test_a_run_records_the_settings_that_its_task_was_built_from(small_data, monkeypatch):
    trainers = []
    fit = Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda self, *args: trainers.append(self) or fit(self, *args))
    run = train(None, small_data, p_start=3, experiment="run", **TINY)
    (trainer,) = trainers
    assert trainer.stepper.task.config is trainer.settings.method
    assert Run(run.folder).args() == trainer.settings.as_dict()
    assert Run(run.folder).args()["p_start"] == 3
    assert Run(run.folder).args()["loss"] == "scaled"


@pytest.mark.parametrize(
    ("started_with", "flags", "message"),
    [
        ({"batch_size": 16}, "-b 32", "--batch-size was 16"),
        ({"batch_size": 16}, "-b 8", "--batch-size was 16"),
        ({"batch_size": 500}, "-b 600", "--batch-size was 128"),
        ({"batch_size": 64, "lr_base": 0.1}, "--lr 0.1", "--lr was 0.05"),
        ({"lr": 0.1}, "--lr-base 0.1", "--lr-base was None"),
        ({}, "--seed 1", "--seed was 42"),
        ({}, "--mixup 0.2", "does not accept --mixup"),
    ],
)
def test_resuming_refuses_a_flag_that_it_would_ignore(started_with, flags, message, small_data, capsys):
    assert message in error_of(capsys, "train --resume", stopped_run(small_data, **started_with), flags)


@pytest.mark.parametrize("settings", [{"batch_size": 500}, {"lr_base": 0.1}], ids=["oversized batch", "lr_base"])
def test_the_command_that_started_a_run_resumes_it(settings, small_data):
    folder = stopped_run(small_data, **settings)
    assert train(None, small_data, experiment="stopped", resume=True, **TINY | settings).folder == folder


def test_a_dry_run_of_a_resumed_run_writes_nothing(small_data, capsys):
    def contents():
        return {path: path.read_bytes() for path in folder.iterdir()}

    folder = stopped_run(small_data)
    before = contents()
    assert linf("train --dry-run --resume", folder) == 0
    assert contents() == before

    train(resume=folder)
    (folder / "report.html").unlink()
    before = contents()
    assert "nothing left to train" in error_of(capsys, "train --dry-run --resume", folder)
    assert contents() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kappa": 0.3}, "--kappa applies only with --loss interval"),
        ({"temperature_end": 9}, "--temperature-end applies only with --relaxation lse"),
        ({"train_eps": 0.2, "train_eps_factor": 2}, "are alternatives"),
        ({"train_eps": 8}, "8/255"),
        ({"loss": "interval"}, "does not suit this model"),
    ],
)
def test_the_task_refuses_what_train_refuses(settings, message):
    with pytest.raises(UsageError, match=message):
        train(net(), toy_tensors(), **settings)
    with pytest.raises(UsageError, match=message):
        CertifiedTask(net(), 0.1, 9, **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"momentum": 0.5}, "does not accept --momentum"),
        ({"decay_rate": 0.5}, "--decay-rate applies only with --sched"),
        ({"opt": "sgd"}, "do not learn under --opt sgd"),
        ({"clip_grad": 1}, "does not accept clip_grad"),
    ],
)
def test_create_optimizer_refuses_a_setting_that_would_have_no_effect(settings, message):
    with pytest.raises(UsageError, match=message):
        CertifiedTask(net(), 0.1, 9).create_optimizer(**settings)


def test_the_task_refuses_a_setting_of_the_loop():
    with pytest.raises(UsageError, match="CertifiedTask: unknown key 'epochs'"):
        CertifiedTask(net(), 0.1, 9, epochs=3)


def test_a_tag_that_names_weights_needs_pretrained():
    name = "linf_dist_tiny.e01_fmnist"
    data = (torch.rand(20, 1, 28, 28), torch.arange(20) % 10)
    with pytest.raises(UsageError, match="pretrained=True"):
        train(name, data)
    assert not resolve(None, {"model": name, "pretrained": False}).config.pretrained
    assert not resolve(None, {"model": "linf_dist_small.untrained"}).config.pretrained

    run = train(name, data, pretrained=True, lr=0, epochs=1, attacks=[])
    assert_same(run.model.head.weight, timm.create_model(name, pretrained=True).head.weight)


def test_quiet_prints_nothing_and_changes_nothing_else(small_data, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")  # progress bars are drawn only on a terminal
    rows = []
    quiet = train(None, small_data, quiet=True, callback=rows.append, **TINY)
    assert capsys.readouterr() == ("", "")
    assert [row["epoch"] for row in rows] == [1, 2]

    loud = train(None, small_data, **TINY)
    assert "epoch 2/2" in capsys.readouterr().err
    assert_same(*(load_file(run.folder / "model.safetensors") for run in (quiet, loud)))
