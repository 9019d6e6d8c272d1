import ast
import doctest
import inspect
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
import yaml
from helpers import assert_same, settings_of, toy_tensors, words

import linf_plugins
from linf_plugins.cli import main
from linf_plugins.data.readers import SAMPLE, downloads
from linf_plugins.evaluation import ATTACKS
from linf_plugins.packing import needed_weights
from linf_plugins.runs import read_json
from linf_plugins.training.methods import METHODS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = sorted(ROOT.glob("tests/release/*/examples/*.md"))


def blocks(page):
    if page == ROOT / "docs/api.md":  # its examples are run from the docstrings
        return []
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def small_downloads(monkeypatch):
    """A preset's dataset is the packaged sample."""
    monkeypatch.setattr(downloads, "locate", lambda name, data_dir: Path(data_dir or SAMPLE))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES + RELEASED if blocks(page)],
    ids=lambda page: f"{page.parts[-3]}-{page.name}" if page in RELEASED else page.name,
)
@pytest.mark.slow
def test_fenced_examples_run(page, small_downloads):
    """Today's, and those of each release. Commands that need a dataset, a GPU or an installation are indented."""
    names = {}  # a page's examples build on each other
    for language, code in blocks(page):
        (file := Path(f"example.{language}")).write_text(code, "utf-8")
        if language == "python":
            with mock.patch.dict(ATTACKS), mock.patch.dict(METHODS):
                names = runpy.run_path(str(file), names)
        elif language == "pycon":
            run_doctest(code)
        elif language == "yaml":
            assert settings_of(str(file)).epochs == 20
        elif language == "csv":
            assert linf_plugins.compare(published="cifar10", eps=8 / 255, published_csv=file)[-1]["certified"] == 34.5
        else:
            for program, *arguments in map(shlex.split, code.splitlines()):
                assert program == "linf" and main(arguments) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def recipe(monkeypatch, name, *parts):
    monkeypatch.setattr(sys, "argv", [name, *words(*parts)])
    try:
        runpy.run_path(os.fspath(ROOT / "recipes" / name), run_name="__main__")
    except SystemExit as stop:
        assert not stop.code


SMALL_VIT = "--img-size 8 --epochs 1 -j 0 --model-kwargs patch_size=4 embed_dim=24 depth=1"


@pytest.mark.slow
def test_the_training_recipes(monkeypatch, small_data):
    encoder = "vq.safetensors --img-size 8 --patch-size 4 --codes 16 --code-dim 8 --epochs 2 --workers 0 --data-dir"
    recipe(monkeypatch, "train_vq_encoder.py", encoder, small_data)
    discrete = "num_heads=2 codes=16 code_dim=8 vq_encoder=vq.safetensors --experiment discrete --data-dir"
    recipe(monkeypatch, "train_pyramid_vit.py", "pyramid-discrete-vit-b16", SMALL_VIT, discrete, small_data)
    assert read_json(Path("runs/discrete/results.json"))["images"] == 45
    assert "vq.safetensors" not in Path("runs/discrete/config.json").read_text()


@pytest.mark.slow
def test_the_comparing_recipes(monkeypatch, small_data, capsys):
    recipe(
        monkeypatch, "pyramid_ablations.py", "structure --limit 2 --severities 1", SMALL_VIT, "--data-dir", small_data
    )
    recipe(monkeypatch, "compare_baselines.py", "--epochs 1 --width 8 --attacks pgd --data-dir", small_data)
    assert [len(read_json(path)["rows"]) for path in sorted(Path("runs").glob("*/*/comparison.json"))] == [8, 5]
    recipe(monkeypatch, "compare_relaxations.py", "--depth 1 --epochs 1 --seeds 0 --data-dir", small_data)
    assert "lse, 2 epochs: clean" in capsys.readouterr().out
    recipe(monkeypatch, "linf_dist_ablations.py", "--epochs 1 -b 32 --model-kwargs width=64 --data-dir", small_data)
    weights = {path.read_bytes() for path in Path("runs/ablations").glob("*/model.safetensors")}
    assert len(weights) == 7  # every change changes the result


@pytest.mark.slow
def test_the_small_data_recipe(monkeypatch, small_data, capsys):
    flags = SMALL_VIT, "depth=2 --train-subset 64 -b 16 --limit 2 --severities 1 --data-dir", small_data
    for study, seeds in (("strength", "0 1"), ("adversaries", "0")):
        recipe(monkeypatch, "pyramid_small_data.py", study, "--seeds", seeds, *flags)
    recipe(monkeypatch, "pyramid_small_data.py", "randaugment --seeds 0 --only tuned-none tuned-pyramid", *flags)
    assert len(re.findall(r"clean .*, corrupted", capsys.readouterr().out)) == 5 + 6 + 2
    weights = {path.read_bytes() for path in Path("runs/pyramid-small-data").glob("*/model.safetensors")}
    assert len(weights) == 2 * 5 + 4 + 2 and Path("runs/pyramid-small-data/strength.png").exists()


@pytest.mark.slow
def test_the_export_recipe(monkeypatch, distance_run, small_data, capsys):
    recipe(monkeypatch, "check_export.py", f"local-dir:{distance_run} --data-dir", small_data)
    assert "0 of 135 logits differ" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("joined", [False, True])
def test_packed_weights_are_smaller_and_act_alike(monkeypatch, distance_run, small_data, joined):
    folder = Path("both") if joined else distance_run
    if joined:
        linf_plugins.ensemble([distance_run, distance_run], folder)
    name = f"local-dir:{folder}"
    recipe(monkeypatch, "pack_weights.py", name, "packed.safetensors --data-dir", small_data)
    shutil.copy(folder / "config.json", ".")
    packed = Path("packed.safetensors").rename("model.safetensors")
    assert packed.stat().st_size < 0.45 * (folder / "model.safetensors").stat().st_size
    ours, whole = (timm.create_model(each, pretrained=True).eval() for each in ("local-dir:.", name))
    images, _ = toy_tensors()
    assert_same(ours(images), whole(images), rtol=0, atol=0.02)


def test_packing_keeps_a_weight_that_decides_or_whose_stand_in_would():
    inputs, weight = torch.tensor([[0.0, 4.0, 0.5]]), torch.tensor([[1.0, 4.0, 0.5], [9.0, 4.0, 0.5]])
    assert needed_weights(weight, inputs, fill=torch.zeros(3)).tolist() == [[True, True, False], [True, False, False]]


PUBLIC = {module.__name__: module for module in (linf_plugins, linf_plugins.layers, linf_plugins.extend)}
DOCUMENTED = {name: getattr(module, name) for module in PUBLIC.values() for name in module.__all__}
CALLABLE = [name for name, thing in DOCUMENTED.items() if callable(thing)]


@pytest.mark.parametrize("name", CALLABLE)
def test_every_public_name_explains_its_arguments_and_has_an_example_that_runs(name):
    thing = DOCUMENTED[name]
    text = inspect.getdoc(thing)
    arguments = api_page()["parameters_of"](thing)
    undocumented = [p.name for p in arguments if not re.search(rf"^    \**{p.name}: ", text, re.MULTILINE)]
    assert set(undocumented) <= {"drop_rate", "drop_path_rate", "global_pool", "kwargs", "args"}
    run_doctest(text)


def run_doctest(text):
    names = {"timm": timm, "torch": torch, "linf_plugins": linf_plugins, "__name__": "example", **DOCUMENTED}
    example = doctest.DocTestParser().get_doctest(text, names, "example", None, None)
    with mock.patch.dict(ATTACKS), mock.patch.dict(METHODS):
        assert example.examples and not doctest.DocTestRunner().run(example).failed


def api_page():
    return runpy.run_path(os.fspath(ROOT / "docs/make_api.py"))


def test_the_api_reference_is_up_to_date():
    assert (ROOT / "docs/api.md").read_text("utf-8") == api_page()["page"](), "run python docs/make_api.py"


def test_recipes_and_examples_use_only_public_names():
    sources = [path.read_text("utf-8") for path in (*ROOT.glob("recipes/*.py"), ROOT / "tests/api/outside_package.py")]
    sources += [code for page in PAGES for language, code in blocks(page) if language == "python"]
    for node in (node for source in sources for node in ast.walk(ast.parse(source))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("linf_plugins"):
            assert {alias.name for alias in node.names} <= set(PUBLIC[node.module].__all__)
        elif isinstance(node, ast.Import):
            assert all(alias.name in PUBLIC for alias in node.names if alias.name.startswith("linf_plugins"))
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "linf_plugins":
            assert node.attr in linf_plugins.__all__


def test_the_citation_has_the_packages_version():
    assert yaml.safe_load((ROOT / "CITATION.cff").read_bytes())["version"] == linf_plugins.__version__


def test_ci_runs_the_readmes_commands_as_they_stand():
    commands = re.findall(r"^    (pip install .*)$", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert len(commands) == 2
    assert re.search(".*".join(map(re.escape, commands)), (ROOT / ".ci/run").read_text(), re.DOTALL)
