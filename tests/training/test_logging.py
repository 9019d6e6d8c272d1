import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import error_of, linf, tiny_vit, toy_tensors, write_folders

import linf_plugins
from linf_plugins.runs import Run
from linf_plugins.training.logging import Logger, TimeLeft

TINY = "train --epochs 4 -b 32 --model-kwargs width=64 -j 0 --attacks none --experiment a --data-dir"
RUN = Run(Path("runs/a"))


def trained(epochs=4, model=None, **settings):
    """Train a ViT, with four updates in each epoch."""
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


def test_a_quiet_logger_prints_nothing_but_calls_the_callback(capsys):
    rows = []
    row = {"epoch": 1, "train_loss": 0.5, "seconds": 2.0}
    Logger(quiet=True, callback=rows.append).log_epoch(row, epochs=1, step=4)
    assert rows == [row]
    assert capsys.readouterr() == ("", "")


def test_the_time_left_leaves_out_the_first_step(monkeypatch):
    clock = iter([100, 130, 132, 134])
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    left = TimeLeft(steps=50, steps_done=10)
    assert [left.after(step) for step in (11, 12, 13)] == [30 * 39, 2 * 38, 2 * 37]


@pytest.mark.parametrize(
    ("names", "listed"),
    [
        (["ant", "bee", "cat"], "3 classes (ant, bee, cat);"),
        (list("abcdefghijklmn"), "14 classes (a, b, c, d, e, f, g, h, i, j, k, l, …);"),
    ],
)
def test_the_data_line_lists_the_classes(names, listed, capsys):
    assert linf(TINY, write_folders(Path("data"), names, count=70), "--epochs 1") == 0
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Data:")]
    assert listed in line
