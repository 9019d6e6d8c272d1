"""What a release promised still holds. `record.py` wrote the folders beside this file, from the released code."""

import csv
import shutil
from pathlib import Path

import pytest
import timm
import torch
from helpers import assert_same, error_of, linf, settings_of, toy_tensors, write_folders
from release import record
from safetensors.torch import load_file

import linf_plugins
from linf_plugins.runs import Run, read_json

HERE = Path(__file__).parent
FINISHED = sorted(path.parent for path in HERE.glob("*/*/results.json"))
MODELS = HERE / "ee60de0/models"


def run_id(run):
    return f"{run.parent.name}-{run.name}"


each_run = pytest.mark.parametrize("run", FINISHED, ids=run_id)


def scores(results):
    return {key: results[key] for key in ("eps", "images", "clean", "certified") if key in results}


def test_the_releases_are_there():
    assert {run.parent.name for run in FINISHED} == {"baa8f7d", "ee60de0", "5799e15"}
    assert len(FINISHED) >= 12


@each_run
def test_a_finished_run_opens_and_scores_the_same(run):
    model = timm.create_model(f"local-dir:{run}", pretrained=True)
    assert_same(dict(model.state_dict()), load_file(run / "model.safetensors"))
    assert linf("eval", run, "--attacks none -j 0 --json out.json") == 0
    saved = Run(run).results()
    assert scores(read_json(Path("out.json"))) == pytest.approx(scores(saved), abs=0.051)  # a tie in one image
    assert [row["epoch"] for row in Run(run).summary()] == [1, 2]
    assert Run(run).checkpoint()["steps"] == 20


@each_run
@pytest.mark.slow
def test_an_unfinished_run_resumes_to_where_the_finished_one_ended(run):
    copy = Path(shutil.copytree(f"{run}-unfinished", "copy"))
    assert linf("train --resume", copy) == 0
    # Other processors round sums differently, so the last five steps need not agree to the bit.
    losses = [[row["train_loss"] for row in Run(folder).summary()] for folder in (copy, run)]
    assert losses[0] == pytest.approx(losses[1], rel=2e-3)
    assert scores(Run(copy).results()) == pytest.approx(scores(Run(run).results()), abs=1)
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (copy, run))
    assert max(float((ours[key] - theirs[key]).abs().median()) for key in theirs) < 5e-3


def test_a_released_runs_arguments_start_a_new_run():
    run = HERE / "baa8f7d/certified"
    assert linf("train --output runs --epochs 1 --attacks none --config", run / "args.yaml") == 0
    assert Run(Path("runs/certified")).results()["eps"] == 8 / 255


def test_a_released_hybrid_run_keeps_one_learning_rate():
    assert settings_of(None, model="linf_sortnet_hybrid_tiny").head_lr == 3
    assert settings_of(HERE / "baa8f7d/sortnet/args.yaml").head_lr == 1


@pytest.mark.parametrize("run", [run for run in FINISHED if run.name != "holdout"], ids=run_id)
def test_every_file_of_weights_brings_the_runs_description(run):
    """The ViTs were trained with a mean of their own, and the certified run with a moving average."""
    saved, settings = Run(run).results(), Run(run).args()
    for name in ("model.safetensors", "last.pth.tar"):
        results = linf_plugins.evaluate(settings["model"], checkpoint=run / name, attacks="none", workers=0)
        assert scores(results) == pytest.approx(scores(saved), abs=0.051)


@pytest.mark.parametrize("folder", sorted(HERE.glob("*/models/*")), ids=lambda path: f"{path.parts[-3]}-{path.name}")
def test_a_saved_model_gives_the_logits_that_it_gave(folder):
    recorded = load_file(folder / "logits.safetensors")
    if folder.name == "own":
        (model := record.own_net()).load_state_dict(load_file(folder / "model.safetensors"))
    else:
        model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    assert_same(model.eval()(recorded["inputs"]), recorded["logits"])


@pytest.mark.parametrize("name", ["named", "ensemble", "packed"])
def test_a_saved_models_classes_and_radius_are_migrated(name):
    data = write_folders(Path("data"), ("cat", "ant", "bee"), count=96)
    for model in (MODELS / name, timm.create_model(f"local-dir:{MODELS / name}", pretrained=True)):
        results = linf_plugins.evaluate(model, data, attacks="none", workers=0)
        assert (results["eps"], list(results["per_class"])) == (0.05, ["ant", "bee", "cat"])
        assert results["clean"] > 90


def test_a_released_run_is_evaluated_on_the_holdout_that_it_had():
    write_folders(Path("data"), ("cat", "ant", "bee"), count=96)
    linf_plugins.evaluate(HERE / "5799e15/models/named", attacks="none", workers=0, per_image="held-out.csv")
    now, then = (
        [Path(row["file"]).name for row in csv.DictReader(path.read_text("utf-8").splitlines())]
        for path in (Path("held-out.csv"), HERE / "5799e15/held-out.csv")
    )
    assert len(then) == 10
    assert sorted(now) == sorted(then)


def test_the_other_models_descriptions_are_migrated(capsys):
    images, labels = toy_tensors()
    rows = linf_plugins.evaluate(MODELS / "rows", (9 * images.flatten(1)[:, :5], labels), attacks="none")
    assert (rows["eps"], rows["settings"]["domain"]) == (0.05, None)
    assert rows["clean"] > 60
    own = linf_plugins.evaluate(record.own_net(), (images, labels), checkpoint=MODELS / "own/model.safetensors")
    assert own["eps"] == 0.05
    assert own["clean"] > 90
    assert "imported without any" in error_of(capsys, "eval", MODELS / "imported")


def test_a_tasks_state_of_format_version_1_loads():
    task = linf_plugins.CertifiedTask(record.own_net(), 0.1, 9)
    state = {key: value for key, value in task.state_dict().items() if "method_state" not in key}
    task.load_state_dict(state | {"_extra_state": {"scale": torch.tensor(3.0), "step": torch.tensor(4)}})
    assert (task.step, task.scale.item()) == (4, 3)
