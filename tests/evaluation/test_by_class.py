"""Results by class and by image, from text labels and tables."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import linf, write_folders

import linf_plugins
from linf_plugins import UsageError, evaluate
from linf_plugins.layers import DistanceHead

TABLE = pd.DataFrame({"x": [0.1, 0.2, 0.45, 0.9, 0.3], "label": [0, 0, 0, 1, 1]})


@pytest.fixture
def halves():
    """Class 1 lies above 0.5."""
    head = DistanceHead(1, 2)
    head.weight.data = torch.tensor([[0.0], [1.0]])
    return head


def test_by_class_and_by_image_by_hand(halves):
    results = evaluate(halves, TABLE, eps=0.1, attacks="pgd", per_image="images.csv")
    first = {"images": 3, "clean": 100, "pgd": 200 / 3, "worst_case": 200 / 3, "certified": 200 / 3}
    assert results["per_class"] == {"0": first, "1": dict.fromkeys(first, 50) | {"images": 2}}
    assert (results["clean"], results["balanced"]["clean"]) == (80, 75)
    assert results["confusion"] == {"0": {"0": 3}, "1": {"0": 1, "1": 1}}
    rows = pd.read_csv("images.csv")
    assert list(rows) == ["index", "file", "label", "prediction", "radius", "clean", "pgd", "worst_case", "certified"]
    assert rows["radius"].tolist() == pytest.approx([0.4, 0.3, 0.05, 0.4, 0.2], abs=1e-5)
    assert (rows["prediction"].tolist(), rows["certified"].tolist()) == ([0, 0, 0, 1, 0], [1, 1, 0, 1, 0])


def test_the_radius_in_the_csv_of_a_hybrid_does_not_stop_at_eps():
    name = "linf_pruned.e1_tinyimagenet"
    images = torch.rand(6, 3, 1, 1).expand(-1, -1, 64, 64)
    labels = linf_plugins.load_model(name)(images).argmax(1)
    evaluate(name, (images, labels), eps=1e-4, attacks=[], per_image="images.csv")
    largest = linf_plugins.certified_radius(name, images)
    assert largest.max() > 1e-3
    assert pd.read_csv("images.csv")["radius"].tolist() == pytest.approx(largest.tolist(), abs=1e-4)


def test_names_stay_text_in_the_csv_and_the_notebook_and_files_are_named(capsys):
    data = write_folders(Path("data"), ("=1+1", "<b>"), count=60)
    run = linf_plugins.train(None, data, model_kwargs={"width": 64}, epochs=4, workers=0, attacks=[])
    assert linf("eval", run.folder, "--attacks none -j 0 --per-class --per-image images.csv") == 0
    assert "=1+1" in capsys.readouterr().out
    rows = list(csv.DictReader(Path("images.csv").read_text().splitlines()))
    assert {row["label"] for row in rows} == {"'=1+1", "<b>"}
    assert all(Path(row["file"]).parent.name == row["label"].lstrip("'") for row in rows)
    assert "<td>&lt;b&gt;</td>" in run._repr_html_()
    assert len(repr(run)) < 200
    assert "onfusion" in (run.folder / "report.html").read_text("utf-8")


def test_a_table_is_matched_by_its_columns_and_its_labels_names():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"mass": rng.random(200), "noise": rng.random(200)})
    table["kind"] = np.where(table["mass"] > 0.5, "heavy", "light")
    run = linf_plugins.train(None, table, label_column="kind", eps=0.01, model_kwargs={"width": 16}, epochs=5)
    reordered = pd.DataFrame({"kind": "light", "noise": rng.random(100), "mass": 0.4 * rng.random(100)})
    results = evaluate(run.folder, reordered, attacks=[])  # the run knows its label column
    assert list(results["per_class"]) == ["light"]
    assert results["clean"] > 85
    for broken, message in (
        (table.rename(columns={"noise": "hum"}), "column named 'noise'"),
        (table.assign(noise="loud"), "'noise' holds"),
        (table.assign(noise=np.nan), "'noise' has no value"),
        (table.assign(kind="medium"), "'medium'"),
        (table.drop(columns="kind"), "label_column"),
    ):
        with pytest.raises(UsageError, match=message):
            evaluate(run.folder, broken, label_column="kind")
