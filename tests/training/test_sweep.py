"""Several runs from one command: `--seed` with several values, and `--sweep`."""

import csv
import sys
from pathlib import Path
from statistics import fmean

import pytest
from helpers import assert_same, error_of, linf, toy_tensors, write_idx
from safetensors.torch import load_file

from linf_plugins import UsageError, compare, main, train
from linf_plugins.runs import Run

FLAGS = "--epochs 1 --model-kwargs width=8 --attacks none -j 0"
TINY = {"model_kwargs": {"width": 8}, "epochs": 1, "attacks": [], "workers": 0}


@pytest.fixture(autouse=True)
def without_report_pages(monkeypatch):
    """Drawing the figures would take longer than training these runs."""
    monkeypatch.setattr("linf_plugins.training.train.write_run_page", lambda *_: None)


def stop(row):
    raise KeyboardInterrupt


def weights(folder):
    return load_file(Path(folder, "model.safetensors"))


def test_several_seeds_give_a_run_each_and_their_mean(small_data, capsys):
    command = ("train --seed 0 1 --experiment mine --eps 0.01", FLAGS, "--data-dir", small_data)
    assert linf(*command) == 0
    runs = [Run(Path(f"runs/mine-{seed}")) for seed in (0, 1)]
    assert [run.args()["seed"] for run in runs] == [0, 1]
    clean = [run.results()["clean"] for run in runs]
    assert clean[0] != clean[1]
    assert f"{fmean(clean):.2f}" in capsys.readouterr().out
    assert "never overwritten" in error_of(capsys, *command)


def test_a_stop_ends_all_seeds_and_resuming_gives_them_the_saved_settings(small_data, capsys):
    settings = TINY | {"epochs": 2, "lr": 0.02, "p_start": 3}
    with pytest.raises(KeyboardInterrupt):
        train(None, small_data, seed=[0, 1], experiment="e", callback=stop, **settings)
    assert not Path("runs/e-1").exists()
    hint = capsys.readouterr().err.partition("To continue: linf")[2]
    assert linf(hint) == 0
    first, second = (Run(Path(f"runs/e-{seed}")).args() for seed in (0, 1))
    assert second == first | {"seed": 1, "experiment": "e-1"}
    assert_same(weights("runs/e-1"), weights(train(None, small_data, seed=1, **settings).folder))


def test_seeds_that_differ_in_their_settings_or_data_are_not_averaged(small_data, capsys):
    for seed, lr in ((0, 0.02), (1, 0.03)):
        train(None, small_data, seed=seed, lr=lr, experiment=f"e-{seed}", **TINY)
    assert "--lr is 0.02 and 0.03" in error_of(capsys, "train --resume --experiment e --seed 0 1")
    assert "--lr was 0.02" in error_of(capsys, "train --resume --experiment e --seed 2 3 --lr 0.5")
    other = write_idx(Path("other"), classes=2)
    assert "other data" in error_of(capsys, "train --resume --experiment e --seed 2 3 --data-dir", other)


def test_a_sweep_trains_every_point_and_seed_and_ends_with_a_ranked_table(small_data, capsys):
    grid = "--sweep lr=0,0.05 --seed 0 1 --experiment grid --model-kwargs width=32 --epochs 4 -b 16 --eps 0.01"
    assert linf("train --attacks none -j 0", grid, "--data-dir", small_data) == 0
    runs = {(lr, seed): Run(Path(f"runs/grid/lr={lr},seed={seed}")) for lr in (0, 0.05) for seed in (0, 1)}
    for point, run in runs.items():
        assert (run.args()["lr"], run.args()["seed"]) == point
        assert run.results()["split"] == "holdout"  # the data has only a test set

    rows = list(csv.DictReader(Path("runs/grid/comparison.csv").read_text("utf-8").splitlines()))
    assert [row["model"] for row in rows] == ["lr=0.05", "lr=0"]
    assert float(rows[0]["certified"]) == pytest.approx(fmean(runs[0.05, n].results()["certified"] for n in (0, 1)))
    assert "Best by certified accuracy on validation data: lr=0.05" in capsys.readouterr().out


def test_a_sweep_over_model_arguments_returns_keywords_for_train():
    data = (toy_tensors(), toy_tensors(45, seed=1))
    sweep = train(None, *data, sweep={"model_kwargs.depth": [2, 3]}, **TINY)
    assert {point["model_kwargs.depth"] for point in sweep.points} == {2, 3}
    assert [runs.results["images"] for runs in sweep] == [45, 45]
    assert sweep[0].results["certified"] >= sweep[1].results["certified"]
    assert_same(weights(train(None, *data, **TINY | sweep.best).folder), weights(sweep[0][0].folder))


def test_a_sweep_resumes_from_its_folder_and_accepts_more_values(small_data, capsys):
    settings = TINY | {"epochs": 2, "p_start": 3}
    with pytest.raises(KeyboardInterrupt):
        train(None, small_data, sweep={"lr": [0.01, 0.02]}, experiment="grid", callback=stop, **settings)
    assert "linf train --resume runs/grid" in capsys.readouterr().err
    assert "add --resume" in error_of(capsys, "train --experiment grid --sweep lr=0.01,0.02")
    assert "--epochs was 2" in error_of(capsys, "train --resume runs/grid --epochs 3")
    assert "is a sweep over lr" in error_of(capsys, "train --resume runs/grid --sweep p-end=10,20")

    sweep = train(resume="runs/grid", sweep={"lr": [0.03]})
    assert sorted(point["lr"] for point in sweep.points) == [0.01, 0.02, 0.03]
    alone = train(None, small_data, lr=0.02, holdout=0.1, **settings)
    assert_same(weights("runs/grid/lr=0.02,seed=42"), weights(alone.folder))


def test_a_point_that_diverges_does_not_end_the_sweep(small_data, capsys):
    assert linf("train --sweep lr=1e38,0.05 -b 16 --experiment grid", FLAGS, "--data-dir", small_data) == 0
    output = capsys.readouterr().out
    assert "Diverged: lr=1e+38" in output
    assert "validation data: lr=0.05" in output


def test_points_with_the_same_weights_have_no_best(small_data):
    sweep = train(None, small_data, sweep={"checkpoint_hist": [0, 1]}, **TINY)
    assert "--checkpoint-hist had no effect" in (sweep.folder / "comparison.md").read_text("utf-8")
    assert sweep.conclusion().startswith("No point is best")
    with pytest.raises(UsageError, match="no best point"):
        _ = sweep.best


def test_a_flag_with_no_effect_leaves_the_other_flags_ranked(small_data):
    sweep = train(None, small_data, sweep={"lr": [0.01, 0.05], "checkpoint_hist": [0, 1]}, **TINY)
    assert [row.get("no_effect") for row in sweep.table.rows] == [None, "--checkpoint-hist"] * 2
    best = f"lr={sweep.best['lr']}"
    assert sweep.conclusion().endswith(f"between {best} checkpoint-hist=0 and {best} checkpoint-hist=1")


def test_the_seeds_of_a_point_are_named_after_it(small_data):
    (runs,) = train(None, small_data, sweep={"lr": [0.05]}, seed=[0, 1], **TINY)
    (row,) = compare([run.folder for run in runs], group_seeds=True, attacks=[], workers=0)
    assert row["model"] == "lr=0.05"


def test_points_that_are_measured_differently_are_not_ranked(small_data):
    sweep = train(None, small_data, sweep={"eps": [0.2, 0.01]}, **TINY)
    assert sweep.points == [{"eps": 0.2}, {"eps": 0.01}]
    with pytest.raises(UsageError, match="not ranked"):
        _ = sweep.best


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep rl=1,2", "unknown setting 'rl'"),
        ("--sweep lr", "needs a list of values"),
        ("--sweep lr=0.1,fast", "lr is 'fast'"),
        ("--sweep lr=0.1,1/10", "has the point lr=0.1 twice"),
        ("--sweep lr=0.1 --sweep lr=0.2", "has lr twice"),
        ("--sweep lr=0.1,0.2 --lr 0.3", "--lr is both set and swept"),
        ("--sweep lr-base=0.1,0.2 --lr 0.3", "would be the same run"),
        ("--sweep seed=0,1", "--seed instead"),
        ("--sweep loss=scaled,interval", "--loss interval does not suit"),
        ("--sweep kappa=0.1,0.2", "--kappa applies only"),
        ("--sweep warmup-lr=0.001,0.01", "--warmup-lr has no effect without a warm-up"),
        ("--sweep crop-prob=0.2,1", "--crop-prob has no effect without --crop-pad"),
        ("--sweep model-ema-decay=0.1,0.99 --model-ema -b 16", "--model-ema-decay 0.99 has no effect"),
        ("--sweep train-interpolation=bilinear,bicubic", "--train-interpolation has no effect"),
        ("--sweep grayscale-prob=0,0.5", "--grayscale-prob has no effect on images with one channel"),
        ("--sweep lr=0.1,0.2 --val-split test", "must not evaluate them on a test set"),
        ("--sweep lr=0.1,0.2 --val-split train", "must not evaluate them on a train set"),
        ("--sweep lr=0.1,0.2 --resume", "no sweep to resume"),
        ("--sweep " + " ".join(f"{name}=1,2,3,4,5,6" for name in ("lr", "p-start", "p-end", "decay-p")), "1,296 runs"),
    ],
)
def test_a_mistake_at_any_point_is_refused_before_the_first_run(flags, message, small_data, capsys):
    assert message in error_of(capsys, "train", FLAGS, flags, "--data-dir", small_data)
    assert not Path("runs").exists()


def test_a_sweep_accepts_lists_switches_presets_and_unset_values(small_data):
    Path("own.yaml").write_text("p-end: 50")
    words = ["preset=own.yaml", "opt-betas=0.8 0.9", "model-ema=true", "clip-grad=none,1", "aa=none"]
    assert main(["train", *FLAGS.split(), "--data-dir", str(small_data), "--experiment", "g", "--sweep", *words]) == 0
    sweep = train(resume="runs/g")
    saved = [runs.results["settings"] for runs in sweep]
    assert {each["clip_grad"] for each in saved} == {None, 1}
    for each in saved:
        assert (each["p_end"], each["opt_betas"], each["model_ema"], each["aa"]) == (50, [0.8, 0.9], True, None)


def test_a_dry_run_of_a_sweep_writes_nothing(small_data):
    estimate = train(None, small_data, sweep={"lr": [0.01, 0.02]}, seed=[0, 1], dry_run=True, **TINY)
    assert estimate["time"].startswith("4 runs")
    assert not Path("runs").exists()


def test_a_sweep_and_its_runs_record_their_plugins(small_data, monkeypatch, capsys):
    Path("swept_plugin.py").touch()
    with pytest.raises(KeyboardInterrupt):
        train(None, small_data, sweep={"lr": [0.01]}, plugins=["swept_plugin"], experiment="g", callback=stop, **TINY)
    assert "--plugin swept_plugin" in capsys.readouterr().err
    monkeypatch.delitem(sys.modules, "swept_plugin")
    for folder in ("runs/g", "runs/g/lr=0.01,seed=42"):
        assert "add --plugin swept_plugin" in error_of(capsys, "train --resume", folder)
    assert linf("train --resume runs/g --plugin swept_plugin") == 0
