import csv
import json
import shutil
import sys
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
import pytest
import timm
import torch
from helpers import error_of, linf, toy_tensors, write_folders

import linf_plugins
from linf_plugins import UsageError, compare
from linf_plugins.report.uncertainty import paired_difference

QUICK = dict(epochs=1, batch_size=32, workers=0, attacks=["none"])


def read_csv(path):
    return list(csv.DictReader(Path(path).read_text("utf-8").splitlines()))


def tiny_net(width=8):
    return timm.create_model("linf_dist_tiny", in_chans=1, img_size=8, width=width, num_classes=3)


def test_seeds_are_averaged_at_each_radius(seed_runs, small_data):
    assert linf("compare", *seed_runs, "--group-seeds --eps 0.01 8/255 --attacks pgd --output out") == 0
    rows = read_csv("out/comparison.csv")
    assert [(row["model"], row["seeds"]) for row in rows] == [("net", "3"), ("slow", "")] * 2
    each = [linf_plugins.evaluate(run, eps=8 / 255, attacks="none")["certified"] for run in seed_runs[:3]]
    assert stdev(each) > 0
    assert float(rows[2]["certified"]) == fmean(each)
    assert float(rows[2]["certified_std"]) == stdev(each)
    assert f"${fmean(each):.2f}$" in Path("out/comparison.tex").read_text()
    assert all(small_data.name in path.read_text("utf-8") for path in Path("out").iterdir())


def test_every_output_names_the_split_that_it_shows(capsys):
    arrays = {}
    for seed, split in enumerate(("train", "val", "test")):
        arrays[f"x_{split}"], arrays[f"y_{split}"] = (each.numpy() for each in toy_tensors(40, seed))
    np.savez("v.npz", **arrays)
    run = linf_plugins.train(None, "v.npz", model_kwargs={"width": 8}, **QUICK).folder
    for name in ("README.md", "report.html"):
        assert "v, validation split" in (run / name).read_text("utf-8")
    for flags, label in (("", "validation"), ("--data-dir v.npz", "test"), ("--split test", "test")):
        assert linf("eval", run, "--attacks none -j 0", flags) == 0
        assert f"40 images of v, {label} split, ε" in capsys.readouterr().out
    rows = compare([run], attacks=[], workers=0)
    assert read_csv(rows.folder / "comparison.csv")[0]["split"] == "val"
    for name in ("comparison.md", "comparison.tex", "report.html"):
        assert "Results on v, validation split" in (rows.folder / name).read_text("utf-8")


def test_labels_and_columns_shape_the_table(seed_runs):
    layout = dict(labels=["Our net", "Slower"], columns=["certified", "pgd", "parameters"], dataset_name="Toys")
    rows = compare(seed_runs, group_seeds=True, pgd_steps=3, pgd_restarts=2, intervals=False, **layout)
    header, _, first, second, _, caption = (rows.folder / "comparison.md").read_text("utf-8").splitlines()
    assert header == "| model | certified | PGD-3 × 2 | parameters |"
    assert caption.startswith("Results on Toys, test split, ε = 0.1.")
    assert first.startswith("| Our net ")
    assert "[" not in second
    assert "±" not in first
    assert "autoattack" not in rows[1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--labels a b", "2 labels for 4"),
        ("--columns clean robust", "expected one of clean"),
        ("--columns autoattack --attacks pgd", "--attacks does not"),
        ("--eps 0.1 8", "8/255"),
        ("--baseline nobody", "not among the models"),
    ],
)
def test_a_mistake_is_found_before_any_work(flags, cause, seed_runs, capsys):
    assert cause in error_of(capsys, "compare", *seed_runs, flags)
    assert not Path("runs").exists()


def test_one_seed_does_not_count_twice(seed_runs, capsys):
    copy = shutil.copytree(seed_runs[0], "copy")
    assert "the same seed" in error_of(capsys, "compare", seed_runs[0], copy, "--group-seeds")


def test_modules_of_different_widths_are_not_seeds_of_one_experiment():
    data = toy_tensors()
    runs = [
        linf_plugins.train(tiny_net(width), data, seed=seed, **QUICK).folder for seed, width in enumerate([4, 4, 16])
    ]
    rows = compare(runs, toy_tensors(30, seed=1), group_seeds=True, attacks=["none"])
    assert [(row["model"], row.get("seeds")) for row in rows] == [("width=4", 2), ("width=16", None)]


def test_runs_on_different_datasets_are_not_seeds_of_one_experiment():
    held_out = toy_tensors(30, seed=9)
    runs = []
    images, labels = toy_tensors()
    for seed, inputs in enumerate([images, images, images.flip(-1)]):  # the labels and the statistics are the same
        dataset = torch.utils.data.StackDataset(inputs, labels)
        runs.append(linf_plugins.train(tiny_net(), dataset, held_out, seed=seed, **QUICK).folder)
    rows = compare(runs, held_out, group_seeds=True, attacks=["none"], check_class_order=False)
    assert [row.get("seeds") for row in rows] == [2, None]


def test_differing_settings_are_listed_and_name_the_rows(seed_runs):
    rows = compare(seed_runs, group_seeds=True, attacks=["none"])
    assert rows[1]["differing_settings"] == {"lr": "0.01"}
    for name in ("comparison.md", "comparison.tex", "report.html"):
        text = (rows.folder / name).read_text("utf-8")
        assert "slow (lr=0.01)" in text
        assert "Settings that differ: lr (" in text
    assert read_csv(rows.folder / "comparison.csv")[1]["setting_lr"] == "0.01"


def test_folders_with_the_same_name_are_told_apart(seed_runs):
    copies = [shutil.copytree(run, Path(parent, "run")) for run, parent in zip(seed_runs, "ab", strict=False)]
    assert [row["model"] for row in compare(copies, attacks=["none"])] == ["a/run", "b/run"]


def test_no_file_names_the_absolute_path_of_an_ensemble(seed_runs, small_data, tmp_path):
    assert linf("ensemble", *seed_runs[:3], "--output", tmp_path / "three") == 0
    rows = compare([tmp_path / "three"], small_data, attacks=["none"])
    assert rows[0]["model"] == "three"
    for name in ("comparison.tex", "comparison.md", "comparison.csv"):
        assert tmp_path.name not in (rows.folder / name).read_text("utf-8").replace("\\", "")


def test_the_difference_is_paired_by_image_over_all_seeds(seed_runs):
    rows = compare(seed_runs, group_seeds=True, baseline=seed_runs[1], attacks=["pgd"])
    assert "difference" not in rows[0]
    for measure in ("clean", "pgd", "certified"):
        assert rows[1]["difference"][measure]["mean"] == pytest.approx(rows[1][measure] - rows[0][measure])
    verdicts = []
    for run in seed_runs:
        linf_plugins.evaluate(run, attacks=["none"], per_image="images.csv")
        verdicts.append([float(row["certified"]) for row in read_csv("images.csv")])
    expected = paired_difference(np.array(verdicts[3:]), np.array(verdicts[:3]))
    assert rows[1]["difference"]["certified"] == pytest.approx(expected)


def test_every_format_has_the_difference_and_says_what_it_covers(seed_runs, capsys):
    assert linf("compare", seed_runs[0], seed_runs[3], "--baseline slow --attacks none --output out") == 0
    row = json.loads(Path("out/comparison.json").read_text("utf-8"))["rows"][0]
    difference = row["difference"]["clean"]
    assert row["difference_covers"] == "the sampling of images only"
    record = read_csv("out/comparison.csv")[0]
    assert float(record["clean_difference_low"]) == difference["low"]
    assert record["difference_covers"] == "the sampling of images only"
    texts = [Path("out", name).read_text("utf-8") for name in ("comparison.md", "report.html")]
    texts.append(Path("out/comparison.tex").read_text().partition("\n")[2])  # without the comment
    for text in [*texts, capsys.readouterr().out]:
        assert f"[{difference['low']:+.2f}, {difference['high']:+.2f}]" in text
        assert "cover the sampling of images only" in text


def test_a_stored_corrupted_copy_and_named_test_sets_get_differences(seed_runs):
    images, labels = toy_tensors(30, seed=5)
    Path("toy-c").mkdir()
    pixels = (255 * images[:, 0]).byte().numpy()
    np.save("toy-c/fog.npy", np.concatenate([pixels // severity for severity in range(1, 6)]))
    np.save("toy-c/labels.npy", np.tile(labels.numpy(), 5))
    first, second = compare(seed_runs[2:], "toy-c", baseline=seed_runs[2])
    assert second["difference"]["corrupted"]["mean"] == pytest.approx(second["corrupted"] - first["corrupted"])

    write_folders(Path("other"), ("0", "1", "2"), count=30, seed=5)
    first, second = compare(seed_runs[2:], test_sets={"other": "other"}, baseline=seed_runs[2], workers=0)
    assert second["difference"]["on other"]["mean"] == pytest.approx(second["on other"] - first["on other"])


def test_models_on_different_images_are_not_paired():
    runs = []
    for seed in range(2):
        data = write_folders(Path(f"data{seed}"), count=60, seed=seed)
        runs.append(linf_plugins.train("linf_dist_tiny", data, model_kwargs={"width": 8}, **QUICK).folder)
    with pytest.raises(UsageError, match="--baseline needs the same images"):
        compare(runs, baseline=runs[0], output="out")
    assert not Path("out").exists()


def test_a_model_at_chance_says_so(distance_run, small_data, capsys):
    constant = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    torch.nn.init.zeros_(constant[1].weight)
    rows = compare([distance_run, constant], small_data, attacks=["none"], labels=["good", "constant"])
    assert [row.get("at_chance", False) for row in rows] == [False, True]
    assert "constant (at chance)" in (rows.folder / "comparison.tex").read_text()


def test_the_table_converts_to_pandas(monkeypatch):
    rows = compare(published="mnist", eps=0.1)
    assert rows.to_pandas()["certified"].tolist() == [97.95, 98.14]
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(UsageError, match="pip install pandas"):
        rows.to_pandas()
