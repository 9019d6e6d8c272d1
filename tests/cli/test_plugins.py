import sys
from pathlib import Path
from unittest import mock

import pytest
from helpers import error_of, linf

from linf_plugins import cli, parse_flags
from linf_plugins.evaluation import ATTACKS
from linf_plugins.runs import read_json

ATTACK = """
from linf_plugins.extend import register_attack

register_attack("identity", lambda model, images, labels, eps, **_: images)
"""


@pytest.fixture
def write_plugin():
    """Write modules to the working directory, which is not on sys.path, and forget them afterwards."""
    names = []

    def write(name, code=""):
        Path(f"{name}.py").write_text(code)
        names.append(name)

    with mock.patch.dict(ATTACKS):
        yield write
    for name in names:
        sys.modules.pop(name, None)


def test_a_plugin_is_imported_before_the_flags_that_need_it(write_plugin, distance_run, capsys):
    write_plugin("my_attack", ATTACK)
    command = ("eval", distance_run, "--attacks identity --json out.json")
    assert "identity" in error_of(capsys, *command)
    search_path = list(sys.path)
    assert linf(*command, "--plugin my_attack") == 0
    results = read_json(Path("out.json"))
    assert results["identity"] == results["clean"]
    assert sys.path == search_path


@pytest.mark.parametrize("command", ["train", *cli.evaluation.COMMANDS, *cli.models.COMMANDS, *cli.info.COMMANDS])
def test_every_command_accepts_plugins(command, write_plugin, capsys):
    write_plugin("first")
    write_plugin("second")
    with pytest.raises(SystemExit, match="0"):
        linf(command, "--plugin first --plugin=second --help")
    assert "--plugin MODULE" in capsys.readouterr().out
    assert {"first", "second"} <= sys.modules.keys()


def test_only_train_receives_the_plugins_as_a_keyword(write_plugin):
    write_plugin("empty")
    assert parse_flags(["train", "--plugin", "empty"]) == {"plugins": ["empty"]}
    assert parse_flags(["eval", "--plugin", "empty", "run"]) == {"model": "run"}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("presets --plugin absent", "cannot import absent"),
        ("presets --plugin my_plugin.py", "write my_plugin"),
        ("presets --plugin plugins/mine", "not a module name"),
        ("presets --plugin", "expected one argument"),
        ("--plugin absent presets", "comes after the command"),
    ],
)
def test_a_plugin_that_cannot_be_imported_is_named(command, message, capsys):
    assert message in error_of(capsys, command)


def test_a_bug_in_a_plugin_keeps_its_traceback(write_plugin):
    write_plugin("broken", "1 / 0")
    with pytest.raises(ZeroDivisionError):
        linf("presets --plugin broken")
