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

TINY = "train --model-kwargs width=8 --epochs 1 --attacks none -j 0 --experiment a --data-dir"


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("eval run --json", "results.json"),
        ("eval run --per-image", "summary.csv"),
        ("export run --onnx", "model.safetensors"),
        ("compare run --markdown", "README.md"),
        ("bench proofs --json", "config.json"),
    ],
)
def test_no_output_overwrites_a_runs_file(command, name, link, distance_run, capsys):
    file = Path(shutil.copytree(distance_run, "run")) / name
    if link is os.link:  # outputs are renamed into place, so a hard link only parts from the file
        link(file, "link")
        assert linf("eval run --attacks none --json link") == 0
    else:
        output = link(file, "link") or "link" if link else file
        assert "never overwritten" in error_of(capsys, command, Path(output))
    assert file.read_bytes() == (distance_run / name).read_bytes()


def test_no_output_overwrites_an_input_or_another_output(distance_run, capsys):
    data = write_folders(Path("data"), "012")
    shutil.copy(distance_run / "model.safetensors", "own.safetensors")
    Path("own.csv").write_text("method,dataset,eps,certified,source\nTheirs,toy,0.1,12.5,A paper")
    for command in (
        "eval --checkpoint own.safetensors --json own.safetensors",
        f"plot radius --data-dir {data} -o {data}/0/0.png --",
        "compare --published toy --published-csv own.csv --csv own.csv",
    ):
        assert "is an input" in error_of(capsys, command, distance_run)
    assert "two outputs" in error_of(capsys, "eval --json out --per-image out", distance_run)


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
    assert process.returncode == 130 and 5 <= Run(Path("runs/a")).checkpoint()["record"]["step"] < 1350
