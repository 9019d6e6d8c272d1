import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import error_of, linf, tiny_vit, toy_tensors
from torch.nn import functional as F

import linf_plugins
from linf_plugins.data import AugmentationConfig, DataConfig, TrainLoader, open_data
from linf_plugins.runs import Run
from linf_plugins.training import trainer

TINY = "train --epochs 4 -b 32 --model-kwargs width=64 -j 0 --attacks none --experiment a --data-dir"
RUN = Run(Path("runs/a"))


def trained(epochs=4, model=None, **settings):
    """A ViT, four updates in an epoch."""
    torch.manual_seed(0)
    data = toy_tensors(), toy_tensors(45, seed=1)
    return linf_plugins.train(model or tiny_vit(depth=1), *data, epochs=epochs, batch_size=32, workers=0, **settings)


def stop_at(epoch):
    def callback(row):
        if row["epoch"] == epoch:
            raise StopIteration

    return callback


def test_the_callback_gets_each_saved_row_and_can_stop_a_run():
    with pytest.raises(StopIteration):
        trained(experiment="a", callback=stop_at(2))
    rows = []
    trained(resume="runs/a", callback=rows.append)
    assert rows == RUN.summary()[2:] and len(rows) == 2


@pytest.mark.parametrize(("metric", "best"), [("certified", max), ("top1", max), ("loss", min)])
def test_the_best_epochs_are_kept(metric, best, small_data, capsys):
    assert (
        linf(TINY, small_data, "--holdout 0.3 --epochs 12 --val-interval 1 --checkpoint-hist 2 --eval-metric", metric)
        == 0
    )
    rows, key = RUN.summary(), "eval_" + metric.replace("top1", "clean")
    first = best(rows, key=lambda row: row[key])
    second = best((row for row in rows if row is not first), key=lambda row: row[key])
    assert set(RUN.folder.glob("checkpoint-*")) == {RUN.epoch_path(int(row["epoch"])) for row in (first, second)}
    assert torch.load(RUN.best_path, weights_only=True)["epoch"] == first["epoch"]
    results = linf_plugins.evaluate(RUN.folder, checkpoint=RUN.best_path, attacks="none")
    assert (results["clean"], results["certified"]) == (first["eval_clean"], first["eval_certified"])
    assert "weights alone" in error_of(capsys, "train --resume", RUN.best_path)


def test_the_held_out_loss_is_cross_entropy():
    run, (images, labels) = trained(2, experiment="a", eval_metric="top5"), toy_tensors(45, seed=1)
    _, row = RUN.summary()
    assert (row["eval_loss"], row["eval_top5"]) == pytest.approx(
        (F.cross_entropy(run.model(images), labels).item(), 100)
    )
    with pytest.raises(linf_plugins.UsageError, match="needs a model that can be proved"):
        trained(eval_metric="certified")


def test_tensorboard_follows_a_resumed_run(capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with pytest.raises(StopIteration):
        trained(experiment="a", log_tensorboard=True, log_interval=3, callback=stop_at(2))
    trained(resume="runs/a")
    events = EventAccumulator("runs/a/tensorboard").Reload()
    assert [event.step for event in events.Scalars("update/loss")] == [3, 6, 9, 12, 15]
    losses = [event.value for event in events.Scalars("train_loss")]
    assert losses == pytest.approx([row["train_loss"] for row in RUN.summary()])
    assert "update 15/16  loss" in capsys.readouterr().err


@pytest.mark.slow
def test_wandb_records_a_run_offline(small_data):
    home = {name: str(Path.cwd()) for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR")}
    offline = os.environ | home | {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    flags = [*TINY.split(), small_data, "--log-wandb", "--wandb-project", "my-project", "--wandb-tags", "my-tag"]
    subprocess.run([sys.executable, "-m", "linf_plugins", *flags], env=offline, check=True)
    (log,) = RUN.folder.glob("wandb/offline-run-*/*.wandb")
    recorded = log.read_bytes()
    assert all(word in recorded for word in (b"my-project", b"my-tag", b"eval_certified", b"final/clean"))
    assert all(repr(row["train_loss"])[:10].encode() in recorded for row in RUN.summary())
    assert (RUN.folder / "wandb-id.txt").read_text() in log.name


@pytest.mark.parametrize(("flag", "module"), [("wandb", "wandb"), ("tensorboard", "torch.utils.tensorboard")])
def test_a_missing_tracker_is_named_before_a_folder_is_made(flag, module, small_data, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    assert f"pip install {flag}" in error_of(capsys, TINY, small_data, f"--log-{flag}")
    assert not RUN.folder.exists()


@pytest.mark.parametrize(
    ("settings", "lr"),
    [
        (dict(opt="sgd"), 0.1 * 64 / 256),
        (dict(opt="adamw"), 0.1 * math.sqrt(64 / 256)),
        (dict(opt="adamw", lr_base_scale="linear", lr_base_size=32), 0.2),
    ],
)
def test_lr_base_scales_as_in_timm(settings, lr):
    trained(1, experiment="a", lr_base=0.1, grad_accum_steps=2, sched="none", **settings)
    assert RUN.summary()[0]["lr"] == pytest.approx(lr)


def test_lr_wins_over_lr_base_but_a_presets_does_not(small_data, capsys):
    assert linf(TINY, small_data, "--epochs 1 --lr-base 1 --lr 0.01") == 0
    assert linf(TINY, small_data, "--epochs 1 --lr-base 0.5 --lr-base-size 128 --experiment b") == 0
    assert (RUN.args()["lr"], Run(Path("runs/b")).args()["lr"]) == (0.01, 0.25)


def test_the_cooldown_adds_epochs_at_the_least_rate():
    trained(2, experiment="a", cooldown_epochs=2, min_lr=1e-5)
    assert [row["lr"] == 1e-5 for row in RUN.summary()] == [False, False, True, True]


def test_mixup_stops_when_it_is_told_to():
    seen, model = [], tiny_vit(depth=1, num_classes=3)
    model.register_forward_pre_hook(lambda net, inputs: seen.append(inputs[0]) if net.training else None)
    trained(3, model, mixup=50, mixup_off_epoch=2, no_aug=True, mean=0, std=1)
    is_mixed = [not torch.allclose(255 * batch, (255 * batch).round(), atol=1e-3) for batch in seen if len(batch) == 32]
    assert is_mixed == [True] * 8 + [False] * 4


def test_aug_repeats_draws_a_third_of_the_images_three_times():
    split, config = (
        open_data((torch.rand(24, 2), torch.arange(24)), DataConfig()).for_evaluation(),
        {"input_size": (2,), "crop_pct": 1.0},
    )
    loader = TrainLoader(split, config, AugmentationConfig(no_aug=True, aug_repeats=3), 6)
    assert np.unique([labels for _, labels in loader.epoch(0)], return_counts=True)[1].tolist() == [3] * 8


@pytest.mark.slow
def test_each_further_flag_of_timms_changes_the_weights(small_data):
    resnet = "train --model test_resnet --img-size 32 --epochs 1 -b 32 -j 0 --bce-loss --data-dir"
    flags = ["", "--aug-repeats 2", "--cutmix-minmax 0.2 0.8", "--bce-target-thresh 0.2"]
    flags += ["--lr-noise 0.1", "--head-init-scale 0.1", "--drop-block 0.5"]
    flags += ["--color-jitter-prob 0.5", "--gaussian-blur-prob 1", "--grayscale-prob 0.5"]
    flags += [f"--model test_efficientnet {flag}" for flag in ("", "--bn-momentum 0.5", "--bn-eps 0.1")]
    for n, flag in enumerate(flags):
        assert linf(resnet, small_data, flag, f"--experiment {n}") == 0
    assert len({path.read_bytes() for path in Path("runs").glob("*/model.safetensors")}) == len(flags)


def test_the_time_left_allows_for_phases_that_differ_in_cost(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(trainer.time, "perf_counter", lambda: now[0])
    left = trainer.TimeLeft(costs=[4, 1], steps=100, first_step=0)
    now[0] += 20
    assert left.at(25) == 20 + 10


@pytest.mark.slow
def test_only_a_first_run_says_that_it_compiles(small_data):
    command = [sys.executable, "-m", "linf_plugins", *TINY.split(), small_data, "--relaxation", "none", "--experiment"]
    cold = os.environ | {"NUMBA_CACHE_DIR": "kernels"}
    logs = [subprocess.run([*command, name], env=cold, check=True, capture_output=True).stderr for name in "ab"]
    assert [log.count(b"Compiling kernels") for log in logs] == [1, 0]


@pytest.mark.slow
def test_a_model_with_no_distance_layer_compiles_nothing(small_data):
    flags = "train --preset pyramid-vit-cifar10 --img-size 8 --model-kwargs patch_size=4 depth=1 --epochs 1 -b 32 -j 0"
    command = [sys.executable, "-m", "linf_plugins", *flags.split(), "--data-dir", small_data]
    done = subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": "kernels"}, check=True, capture_output=True)
    assert b"epoch 1/1" in done.stderr and b"Compiling kernels" not in done.stderr


def test_the_model_card_has_the_results_and_no_path(distance_run, small_data):
    card = (distance_run / "README.md").read_text("utf-8")
    assert yaml.safe_load(card.split("---")[1])["library_name"] == "timm"
    assert f"| Certified | {Run(distance_run).results()['certified']:.2f}% |" in card
    assert small_data.name in card and str(small_data.parent) not in card
