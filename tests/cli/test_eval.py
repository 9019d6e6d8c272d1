import argparse
import time
from pathlib import Path

import torch
import yaml
from helpers import error_of, linf, tiny_vit, write_folders

from linf_plugins import evaluate
from linf_plugins.evaluation import cost
from linf_plugins.evaluation.attacks import Journal
from linf_plugins.runs import Run, read_json


def test_eval_repeats_a_runs_own_results(distance_run, capsys):
    assert linf("eval", distance_run, "--json out.json") == 0
    ours, saved = read_json(Path("out.json")), Run(distance_run).results()
    assert all(ours[key] == saved[key] for key in ("format_version", "eps", "images", "clean", "certified"))
    assert ours["certified"] <= ours["worst_case"] <= ours["pgd"] <= ours["clean"]
    assert "relaxed PGD" in capsys.readouterr().out


def test_eval_names_the_attack_that_autoattack_skipped(distance_run, capsys):
    assert linf("eval", distance_run, "--attacks autoattack --eps 204/255 --limit 5 --json out.json") == 0
    results = read_json(Path("out.json"))
    assert (results["images"], results["eps"], results["autoattack"]) == (5, 0.8, 0)
    assert "skipped apgd-t" in capsys.readouterr().out


def test_eval_of_an_unsplit_folder_leaves_the_training_images_out():
    data = write_folders(Path("data"), count=30)
    assert linf("train --experiment run --num-classes 5 --epochs 1 --model-kwargs width=8 -j 0 --data-dir", data) == 0
    assert linf("eval runs/run --attacks none --json out.json --data-dir", data) == 0
    assert read_json(Path("out.json"))["images"] == 3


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


def test_the_time_of_a_proof_excludes_its_first_call(distance_run, monkeypatch):
    """The clock is simulated: the first proof takes as long as compiling would, and later ones a second."""
    prove = cost.prove
    now = [0.0]

    def slow_at_first(*args):
        now[0] += 1 if now[0] else 30
        return prove(*args)

    monkeypatch.setattr(cost, "prove", slow_at_first)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    assert evaluate(distance_run, attacks=[])["proof_seconds_per_image"] == 1 / 45


def test_an_evaluation_works_without_a_writable_cache(distance_run, capsys):
    expected = evaluate(distance_run, attacks=["pgd"], audit=True)["pgd"]
    Path("cache").rename("old cache")
    Path("cache").touch()  # A file in place of the folder, because permissions would not stop root.
    assert evaluate(distance_run, attacks=["pgd"], audit=True)["pgd"] == expected


def test_a_damaged_journal_is_ignored(distance_run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "discard", lambda self: None)
        expected = evaluate(distance_run, attacks=["pgd"], audit=True)["pgd"]
    (journal,) = Path("cache").glob("*/evaluations/*")
    journal.write_text("0")
    assert evaluate(distance_run, attacks=["pgd"], audit=True)["pgd"] == expected > 0
