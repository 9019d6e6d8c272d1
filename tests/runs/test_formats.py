"""New runs have format version 3, and the settings of versions 1 and 2 are migrated to it."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import assert_same, linf, scrambled
from safetensors.torch import load_file, save_file

import linf_plugins
from linf_plugins import UsageError
from linf_plugins.loading import read_description
from linf_plugins.models import get_description
from linf_plugins.runs import Record, Run
from linf_plugins.runs.formats import migrate_args
from linf_plugins.runs.saved_model import write_model

RELEASES = Path(__file__).parent.parent / "release"


def test_every_file_of_a_new_run_has_version_3(distance_run):
    run = Run(distance_run)
    assert yaml.safe_load((distance_run / "args.yaml").read_text())["format_version"] == 3
    assert json.loads((distance_run / "config.json").read_text())["linf_plugins"]["format_version"] == 3
    assert run.checkpoint()["format_version"] == 3
    assert run.results()["format_version"] == 3


@pytest.mark.parametrize("release", ["baa8f7d", "ee60de0", "5799e15"])
def test_old_settings_are_migrated_and_keep_their_holdout(release):
    args = migrate_args(yaml.safe_load((RELEASES / release / "certified/args.yaml").read_text()))
    assert args["format_version"] == 3
    assert args["holdout_by"] == "position"


def test_a_preset_is_not_migrated():
    assert migrate_args({"epochs": 2}) == {"epochs": 2}


@pytest.mark.parametrize("release", ["ee60de0", "5799e15"])
@pytest.mark.parametrize("file", ["", "model.safetensors", "model_best.pth.tar"])
def test_every_weights_file_of_an_old_run_gets_a_training_record(release, file):
    (record,) = get_description(linf_plugins.load_model(RELEASES / release / "models/named" / file)).training_data
    assert record["method"] == "position"


def test_a_version_2_run_with_a_warp_and_a_stem_loads():
    folder = Path(shutil.copytree(RELEASES / "5799e15/holdout", "run"))
    model = scrambled("linf_dist_tiny", img_size=12, depth=2, width=16, num_classes=10, stem="pooled", downsample=2)
    save_file(model.state_dict(), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["model_args"] |= {"stem": "pooled", "downsample": 2}
    (folder / "config.json").write_text(json.dumps(config))
    with (folder / "args.yaml").open("a") as file:
        file.write("warp: 1.5\n")

    images = torch.rand(2, 1, 12, 12)
    assert_same(linf_plugins.load_model(folder)(images), model(images))
    assert Run(folder).args()["warp"] == 1.5
    assert linf("train --resume run") == 0


@pytest.mark.parametrize("source", ["saved", "saved/model.safetensors"])
def test_a_model_of_a_later_version_is_refused(source, monkeypatch):
    model = scrambled("linf_dist_tiny")
    Path("saved").mkdir()
    monkeypatch.setattr("linf_plugins.runs.saved_model.FORMAT_VERSION", 4)
    write_model(Path("saved"), model, get_description(model))
    with pytest.raises(UsageError, match="format version 4; upgrade"):
        linf_plugins.load_model(source)


def test_a_run_reads_back_a_mean_and_a_std_for_each_of_2000_features():
    mean = torch.randn(2000, dtype=torch.float64).tolist()
    std = (1 + torch.rand(2000, dtype=torch.float64)).tolist()
    data = (torch.randn(40, 2000), torch.arange(40) % 2)
    settings = {"model_kwargs": {"width": 4}, "domain": None, "epochs": 1, "attacks": "none", "workers": 0}

    folder = linf_plugins.train("linf_dist_tiny", data, mean=mean, std=std, **settings).folder

    assert Run(folder).args()["mean"] == mean
    assert_same(load_file(folder / "model.safetensors")["normalize.mean"], torch.tensor(mean))


def test_settings_that_could_not_be_read_back_are_not_written(monkeypatch):
    monkeypatch.setattr("linf_plugins.runs.run.MAX_YAML_BYTES", 1000)
    with pytest.raises(UsageError, match="--mean is too long"):
        Run(Path()).write_args({"epochs": 1, "mean": [0.5] * 1000}, Record())
    assert not Path("args.yaml").exists()


def test_the_checkpoint_of_an_unfinished_version_1_run_is_described_by_its_settings():
    description = read_description(RELEASES / "ee60de0/pyramid-unfinished/last.pth.tar")
    assert description.mean == [0.2] * 3
