"""Runs of another version of a plugin, or with another number of processes, are other experiments."""

import sys
from dataclasses import replace
from pathlib import Path

import pytest
import timm
from helpers import write_folders
from torchvision import transforms
from torchvision.datasets import ImageFolder

import linf_plugins
from linf_plugins import UsageError
from linf_plugins.loading import open_model
from linf_plugins.report.rows import RowConfig, group_models
from linf_plugins.runs import Run

PLUGIN = "edited_plugin"
TINY = {"model_kwargs": {"width": 8}, "epochs": 2, "batch_size": 64, "attacks": "none", "workers": 0, "quiet": True}


def write_plugin(source):
    """Write the plugin, and make the next run import it anew."""
    Path(f"{PLUGIN}.py").write_text(source)
    sys.modules.pop(PLUGIN, None)


@pytest.fixture
def train(small_data):
    def train(seed, **settings):
        settings |= {"seed": seed, "experiment": f"run-{seed}", "plugins": [PLUGIN], "check_class_order": False}
        return Run(linf_plugins.train("linf_dist_tiny", small_data, **TINY, **settings).folder)

    write_plugin("threshold = 1")
    yield train
    sys.modules.pop(PLUGIN, None)


def edit_record(run, **changes):
    run.write_args(run.args(), replace(run.record(), **changes))


def groups(runs):
    return group_models([open_model(run.folder) for run in runs], RowConfig(group_seeds=True))


def test_runs_with_different_transforms_are_different_experiments():
    folder = write_folders(Path("images"), count=60)
    flip = transforms.RandomHorizontalFlip
    runs = []
    for seed, augmentations in enumerate([[], [flip()], [transforms.RandomRotation(90)], [flip()]]):
        data = ImageFolder(folder, transforms.Compose([*augmentations, transforms.ToTensor()]))
        runs.append(linf_plugins.train("linf_dist_tiny", data, seed=seed, check_class_order=False, **TINY))
    assert [row.members for row in groups(runs)] == [[0], [1, 3], [2]]


def test_modules_with_different_drop_rates_are_different_experiments(small_data):
    settings = TINY | {"model_kwargs": None, "check_class_order": False}
    runs = []
    for seed, rate in enumerate([0.0, 0.2, 0.2]):
        model = timm.create_model("test_vit", img_size=8, patch_size=4, depth=1, num_classes=3, drop_rate=rate)
        runs.append(linf_plugins.train(model, small_data, seed=seed, **settings))
    assert [row.members for row in groups(runs)] == [[0], [1, 2]]


def test_only_runs_with_the_same_source_and_processes_are_seeds(train):
    runs = [train(0), train(1)]
    write_plugin("threshold = 20")
    runs.append(train(2))
    assert [(row.members, list(row.settings)) for row in groups(runs)] == [
        ([0, 1], ["plugin_source"]),
        ([2], ["plugin_source"]),
    ]

    edit_record(runs[2], plugin_digests=runs[0].record().plugin_digests, processes=2)
    assert [row.settings for row in groups(runs)] == [{"processes": "1"}, {"processes": "2"}]

    for run in runs:  # as earlier releases wrote them
        edit_record(run, plugin_digests={}, processes=None)
    assert [row.members for row in groups(runs)] == [[0, 1, 2]]


def test_a_run_resumes_only_with_its_own_source_and_processes(train):
    def stop(row):
        raise KeyboardInterrupt

    def resume():
        return linf_plugins.train(resume=run.folder, plugins=[PLUGIN])

    with pytest.raises(KeyboardInterrupt):
        train(0, callback=stop)
    run = Run(Path("runs/run-0"))
    write_plugin("threshold = 20")
    with pytest.raises(UsageError, match=f"source of the plugin {PLUGIN} has changed"):
        resume()

    write_plugin("threshold = 1")
    edit_record(run, processes=2)
    with pytest.raises(UsageError, match="same number of processes"):
        resume()

    edit_record(run, processes=1)
    resume()
    assert run.finished
