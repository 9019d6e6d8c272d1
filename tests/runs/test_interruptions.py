"""A run that is interrupted, killed or short of disk space loses no work, and can be continued."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import error_of, linf, words, write_folders

from linf_plugins.runs import Run
from linf_plugins.training.trainer import Trainer

TINY = "train --model-kwargs width=8 --epochs 1 --attacks none -j 0 --experiment a --data-dir"


def test_a_folder_whose_first_write_failed_can_be_used_again(small_data, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert linf(TINY, small_data) == 2
    assert linf(TINY, small_data) == 0


def test_the_next_write_removes_what_a_killed_one_left(small_data):
    leftovers = [Path("runs/a/.last.pth.tar.1234abcd.partial"), Path(".out.json.1234abcd.partial")]
    Path("runs/a").mkdir(parents=True)
    for file in leftovers:
        file.touch()
    assert linf(TINY, small_data) == linf("eval runs/a --attacks none --json out.json") == 0
    assert not any(file.exists() for file in leftovers)


@pytest.mark.slow
def test_sigterm_to_the_process_group_leaves_a_checkpoint():
    write_folders(Path("data"), count=3000)
    flags = "--model test_resnet --img-size 16 --epochs 1 -b 2 -j 2 --log-interval 5 --experiment a --data-dir data"
    command = [sys.executable, *words("-m linf_plugins train", flags)]
    with Path("log").open("w") as log, subprocess.Popen(command, stderr=log, start_new_session=True) as process:
        while "update 5/" not in Path("log").read_text() and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGTERM)
    assert process.returncode == 130
    assert 5 <= Run(Path("runs/a")).checkpoint()["record"]["step"] < 1350


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_during_the_last_validation_stops_the_remaining_seeds(number, small_data, monkeypatch):
    validate = Trainer.validate
    handler = signal.getsignal(number)

    def interrupted(*args):
        signal.raise_signal(number)
        return validate(*args)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "validate", interrupted)
        assert linf(TINY, small_data, "--seed 0 1") == 130
    assert signal.getsignal(number) == handler
    assert [path.name for path in Path("runs").iterdir()] == ["a-0"]

    run = Run(Path("runs/a-0"))
    (row,) = run.summary()
    assert not run.finished
    assert linf("train --resume", run.folder) == 0
    assert run.summary() == [row]
    assert run.results()["clean"] == row["eval_clean"]


def test_a_dry_run_of_a_finished_run_writes_nothing(distance_run, capsys):
    folder = Path(shutil.copytree(distance_run, "run", ignore=shutil.ignore_patterns("report.html")))
    before = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    assert "nothing left to train" in error_of(capsys, "train --dry-run --resume", folder)
    assert {path: path.stat().st_mtime_ns for path in folder.iterdir()} == before
