"""A run folder belongs to one process, is never overwritten, and holds a model that can be shared."""

import json
import os
import shutil
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import timm
import torch
from helpers import error_of, linf, words, write_folders, write_idx

import linf_plugins
from linf_plugins import UsageError, evaluate
from linf_plugins.runs import Record, Run, claim, lock_run

TINY = "--model-kwargs width=8 --epochs 1 --attacks none -j 0"
RELEASED = Path(__file__).parent.parent / "release/baa8f7d"


def at_once(count, call):
    barrier = threading.Barrier(count)
    with ThreadPoolExecutor(count) as pool:
        return [pool.submit(lambda: (barrier.wait(), call())[1]) for _ in range(count)]


def claimed(experiment):
    with claim(Path("runs"), experiment, "net") as run:
        run.write_args({}, Record())
    return run


def test_runs_without_a_name_never_share_a_folder():
    claims = at_once(8, lambda: claimed(None))
    assert len({future.result().folder for future in claims}) == 8


@pytest.mark.parametrize("exists", [False, True])
def test_only_one_of_several_runs_gets_a_name(exists):
    if exists:
        Path("runs/one").mkdir(parents=True)
    errors = [future.exception() for future in at_once(4, lambda: claimed("one"))]
    assert sorted(type(error).__name__ for error in errors) == ["NoneType", *["UsageError"] * 3]


@pytest.mark.slow
@pytest.mark.parametrize(("named", "statuses"), [("", [0, 0, 0]), ("--experiment one", [0, 2, 2])])
def test_three_commands_at_once(small_data, named, statuses):
    command = [sys.executable, *words("-m linf_plugins train", TINY, named, "--data-dir", small_data, "--seed")]
    processes = [subprocess.Popen([*command, seed]) for seed in "123"]
    assert sorted(process.wait() for process in processes) == statuses
    assert len({Run(folder).results()["settings"]["seed"] for folder in Path("runs").iterdir()}) == statuses.count(0)


def test_a_run_in_progress_cannot_be_resumed(capsys):
    run = Run(Path(shutil.copytree(RELEASED / "certified-unfinished", "going")))
    with lock_run(run):
        assert "another process is training" in error_of(capsys, "train --resume going")


def test_bad_held_out_data_is_found_before_training(capsys):
    write_folders(Path("data/train"))
    (write_folders(Path("data/val")) / "cat/11.png").write_text("not an image")
    assert "11.png cannot be read" in error_of(capsys, "train", TINY, "--data-dir data")
    labels = write_idx(Path("idx")) / "t10k-labels-idx1-ubyte"
    labels.write_bytes(labels.read_bytes()[:-1] + b"\x07")
    assert "t10k-labels-idx1-ubyte range over 0 to 7" in error_of(capsys, "train", TINY, "--data-dir idx")
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("flags", "named"),
    [("--model-kwargs diagonal=1e999", "diagonal"), (f"--experiment {os.fsdecode(bytes([233]))}", "UTF-8")],
)
def test_what_could_not_be_saved_is_refused_before_training(flags, named, capsys):
    assert named in error_of(capsys, "train", flags)
    assert not Path("runs").exists()


@pytest.mark.parametrize(("limit", "file"), [(8_000, "model_best.pth.tar"), (1_000, "args.yaml")])
def test_a_full_disk_gets_one_line_with_the_files_name(small_data, limit, file, capsys):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        status = linf("train --experiment full", TINY, "--data-dir", small_data)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert status == 2
    assert f"cannot write runs/full/{file}" in capsys.readouterr().err.splitlines()[-1]
    assert not list(Path("runs/full").glob("*.partial"))


def test_every_file_has_the_umasks_mode(distance_run):
    (own := Path("own")).touch()
    assert {stat.S_IMODE(path.stat().st_mode) for path in distance_run.iterdir()} == {stat.S_IMODE(own.stat().st_mode)}


def shared(run):
    (folder := Path("shared")).mkdir()
    for name in ("config.json", "model.safetensors"):
        shutil.copy(run / name, folder)
    return folder


def test_a_shared_model_carries_its_radius_and_versions_and_no_tag(small_data):
    assert linf("train --experiment run --eps 8/255", TINY, "--data-dir", small_data) == 0
    config = json.loads((shared(Path("runs/run")) / "config.json").read_text())
    assert "tag" not in config["pretrained_cfg"]
    versions = {"linf_plugins": linf_plugins.__version__, "torch": torch.__version__, "timm": timm.__version__}
    assert config["linf_plugins"]["versions"] == versions
    for model in ("shared", "local-dir:shared", timm.create_model("local-dir:shared", pretrained=True)):
        assert evaluate(model, small_data, attacks=[])["eps"] == 8 / 255


def test_other_weights_do_not_inherit_a_tags_radius():
    assert evaluate(shared(RELEASED / "certified"), [(torch.rand(2, 1, 12, 12), [0, 1])])["eps"] is None
    torch.save(timm.create_model("linf_dist_tiny", width=8).state_dict(), "own.pth")
    assert (
        evaluate("linf_dist_tiny", (torch.rand(2, 1, 28, 28), [0, 1]), checkpoint="own.pth", model_kwargs={"width": 8})[
            "eps"
        ]
        is None
    )


def test_missing_weights_are_named_and_never_replaced_by_the_checkpoint(distance_run, vit_run, capsys):
    for run in (distance_run, vit_run):
        (Path(shutil.copytree(run, run.name)) / "model.safetensors").unlink()
        assert "model.safetensors is missing" in error_of(capsys, "eval", run.name)
        assert "model.safetensors is missing" in error_of(capsys, f"train --pretrained --model local-dir:{run.name}")
    with pytest.raises(UsageError, match=r"model\.safetensors is missing"):
        timm.create_model("local-dir:distance", pretrained=True)
