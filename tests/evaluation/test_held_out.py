"""No route into an evaluation scores the examples that the model was trained on."""

import csv
import shutil
from pathlib import Path

import pytest
import torch
from helpers import toy_tensors, write_folders
from torch.utils.data import TensorDataset

from linf_plugins import compare, evaluate, train

SMALL = {"model_kwargs": {"width": 64}, "epochs": 8, "batch_size": 16, "workers": 0, "attacks": []}


def scored_files(model, data=None, **settings):
    evaluate(model, data, attacks=[], workers=0, per_image="images.csv", **settings)
    return {Path(row["file"]).name for row in csv.DictReader(Path("images.csv").read_text().splitlines())}


@pytest.fixture
def run():
    return train(None, write_folders(Path("data"), count=90), holdout=0.2, **SMALL)


def test_every_route_gives_the_holdout(run):
    holdout = scored_files(run.folder)
    assert len(holdout) == run.results["images"] == 18
    copy = shutil.copytree("data", "copy")
    for model, data in ((run.folder, "data"), (run.folder, copy), (run.folder / "model_best.pth.tar", copy)):
        assert scored_files(model, data) == holdout
    assert scored_files(run.model, "data") == holdout
    row = compare([run.folder], test_sets={"mine": copy}, workers=0, output="out")[0]
    assert row["test_sets"]["mine"]["images"] == 18


def test_removing_an_image_moves_no_other_into_the_holdout(run):
    holdout = scored_files(run.folder)
    min(Path("data/ant").iterdir()).unlink()
    assert scored_files(run.folder) <= holdout


def test_training_examples_are_scored_only_on_request(run):
    trained_on = scored_files(run.folder, split="train")
    assert len(trained_on) == 72
    assert not trained_on & scored_files(run.folder)
    assert len(scored_files(run.folder, write_folders(Path("fresh"), count=30, seed=1))) == 30


@pytest.mark.parametrize("data", [None, "data"])
def test_a_runs_class_names_outlive_its_class_map(data):
    Path("map.txt").write_text("cat\nant\nbee")
    run = train(None, write_folders(Path("data"), count=90), class_map="map.txt", **SMALL)
    Path("map.txt").write_text("ant\nbee\ncat")
    assert evaluate(run.folder, data, attacks=[], workers=0)["clean"] == run.results["clean"] > 80


def test_a_limit_samples_every_class_of_a_sorted_dataset():
    images, labels = toy_tensors(300)
    order = labels.argsort(stable=True)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 3))
    results = evaluate(model, TensorDataset(images[order], labels[order]), limit=30, workers=0, check_class_order=False)
    assert [row["images"] for row in results["per_class"].values()] == [10, 10, 10]
