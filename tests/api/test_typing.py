"""Editors and type checkers know the settings of the public functions."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from training import write_keywords

ROOT = Path(__file__).parents[2]
PROGRAM = """
from pathlib import Path
from typing import Any, assert_type

import torch

import linf_plugins
from linf_plugins import CertifiedTask, PyramidTask, TrainedRun, compare, evaluate, train

net = torch.nn.Linear(4, 2)
assert_type(train(net, eps=8 / 255, opt_betas=(0.9, 0.99), data_dir=Path("data"), quiet=True), TrainedRun)
assert_type(train(seed=[0, 1])[0], TrainedRun)
assert_type(train(sweep={"lr": [0.1, 0.2]}, seed=range(2))[0][0], TrainedRun)
assert_type(train(dry_run=True), dict[str, Any])
evaluate(net, eps=[0.1, 0.2], attacks=["pgd"])
compare([net], limit=10)
task = CertifiedTask(net, 0.1, 9, relaxation="lse", domain=None)
task.create_optimizer(lr=0.1)

train(epohcs=3)  # error
train(epochs="three")  # error
evaluate(net, limti=3)  # error
evaluate(net, limit=0.5)  # error
compare([net], limti=3)  # error
CertifiedTask(net, 0.1, 9, p_strat=3)  # error
task.create_optimizer(clip_grad=1)  # error
PyramidTask(net, stepz=3)  # error
linf_plugins.trian()  # error
"""


def test_the_generated_keywords_match_the_config_classes():
    assert write_keywords.PATH.read_text("utf-8") == write_keywords.source(), "run tests/training/write_keywords.py"


@pytest.mark.slow
def test_mypy_rejects_exactly_the_misspelled_and_mistyped_settings(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", str(program)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    rejected = {int(line) for line in re.findall(r"program\.py:(\d+): error", output)}
    expected = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# error")}
    assert rejected == expected, output
