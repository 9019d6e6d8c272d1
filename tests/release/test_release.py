"""What a release promised still holds. `record.py` wrote the folders beside this file, from the released code."""

import json
import shutil
from pathlib import Path

import pytest
import timm
from helpers import assert_same, linf
from release import record
from safetensors.torch import load_file

from linf_plugins.runs import Run, read_json
from linf_plugins.training import resolve

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
FINISHED = [path.parent for release in RELEASES for path in sorted(release.glob("*/results.json"))]
each_run = pytest.mark.parametrize("run", FINISHED, ids=lambda run: f"{run.parent.name}-{run.name}")


def scores(results):
    return {key: results[key] for key in ("eps", "images", "clean", "certified") if key in results}


def test_the_releases_are_there():
    assert "baa8f7d" in [release.name for release in RELEASES] and len(FINISHED) >= 4


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_name_remains(release):
    then, now = json.loads((release / "surface.json").read_text()), record.surface()
    for name, arguments in then["calls"].items():
        assert now["calls"][name][: len(arguments)] == arguments
        assert all("=" in added for added in now["calls"][name][len(arguments) :])
    for kind in ("models", "presets"):
        assert set(then[kind]) <= set(now[kind])
    for kind in ("rooms", "flags"):
        for place, names in then[kind].items():
            assert set(names) <= set(now[kind][place])


@each_run
def test_a_finished_run_opens_and_scores_the_same(run):
    model = timm.create_model(f"local-dir:{run}", pretrained=True)
    assert_same(dict(model.state_dict()), load_file(run / "model.safetensors"))
    assert linf("eval", run, "--attacks none -j 0 --json out.json") == 0
    saved = Run(run).results()
    assert scores(read_json(Path("out.json"))) == pytest.approx(scores(saved), abs=0.051)  # a tie in one image
    assert [row["epoch"] for row in Run(run).summary()] == [1, 2] and Run(run).checkpoint()["steps"] == 20


@each_run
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
    run = RELEASES[0] / "certified"
    assert linf("train --output runs --epochs 1 --attacks none --config", run / "args.yaml") == 0
    assert Run(Path("runs/certified")).results()["eps"] == 8 / 255


def test_a_released_hybrid_run_keeps_one_learning_rate():
    assert resolve(None, {"model": "linf_sortnet_hybrid_tiny"}).head_lr == 3
    assert resolve(RELEASES[0] / "sortnet" / "args.yaml", {}).head_lr == 1
