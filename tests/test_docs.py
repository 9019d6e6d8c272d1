import ast
import doctest
import inspect
import re
import runpy
import shlex
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
import yaml
from helpers import settings_of

import linf_plugins
from linf_plugins.cli import main
from linf_plugins.data.readers import SAMPLE, named
from linf_plugins.evaluation import ATTACKS
from linf_plugins.training.methods.task import METHODS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
RELEASED = sorted(ROOT.glob("tests/release/*/examples/*.md"))


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture
def small_downloads(monkeypatch):
    """A preset's dataset is the packaged sample."""
    monkeypatch.setattr(named, "locate", lambda name, data_dir: Path(data_dir or SAMPLE))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES + RELEASED if blocks(page)],
    ids=lambda page: f"{page.parts[-3]}-{page.name}" if page in RELEASED else page.name,
)
@pytest.mark.slow
def test_fenced_examples_run(page, small_downloads, monkeypatch):
    """Today's, and those of each release. Commands that need a dataset, a GPU or an installation are indented."""
    names = {}  # a page's examples build on each other
    for language, code in blocks(page):
        (file := Path(f"example.{language}")).write_text(code, "utf-8")
        module = re.match(r"# (\w+\.py)\n", code)
        if module:  # a file that the reader is told to save
            Path(module[1]).write_text(code, "utf-8")
            monkeypatch.syspath_prepend(Path.cwd())
        elif language == "python":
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


PUBLIC = {module.__name__: module for module in (linf_plugins, linf_plugins.layers, linf_plugins.extend)}
DOCUMENTED = {name: getattr(module, name) for module in PUBLIC.values() for name in module.__all__}
CALLABLE = [name for name, thing in DOCUMENTED.items() if callable(thing)]


@pytest.mark.parametrize("name", CALLABLE)
def test_every_public_name_explains_its_arguments_and_has_an_example_that_runs(name):
    thing = DOCUMENTED[name]
    text = inspect.getdoc(thing)
    arguments = parameters_of(thing)
    undocumented = [p.name for p in arguments if not re.search(rf"^    \**{p.name}: ", text, re.MULTILINE)]
    assert set(undocumented) <= {"drop_rate", "drop_path_rate", "global_pool", "kwargs", "args"}
    run_doctest(text)


def run_doctest(text):
    names = {"timm": timm, "torch": torch, "linf_plugins": linf_plugins, "__name__": "example", **DOCUMENTED}
    example = doctest.DocTestParser().get_doctest(text, names, "example", None, None)
    with mock.patch.dict(ATTACKS), mock.patch.dict(METHODS):
        assert example.examples and not doctest.DocTestRunner().run(example).failed


def parameters_of(thing):
    if isinstance(thing, type) and issubclass(thing, Exception):
        return []
    function = thing.__init__ if isinstance(thing, type) and not issubclass(thing, tuple) else thing
    return [parameter for parameter in inspect.signature(function).parameters.values() if parameter.name != "self"]


def test_the_api_reference_lists_every_public_name():
    listed = re.findall(r"^::: .*\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(listed) == sorted(CALLABLE)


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
