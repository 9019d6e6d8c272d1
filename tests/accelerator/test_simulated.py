"""Run tests on the simulated accelerator, each group in a separate process."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_pytest(config, *arguments):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
    done = subprocess.run(command, cwd=config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_everything_runs_on_a_simulated_accelerator(pytestconfig):
    run_pytest(pytestconfig, Path(__file__).with_name("on_the_simulator.py"))


def test_proofs_and_training_run_without_float64(pytestconfig, monkeypatch):
    monkeypatch.setenv("SIMULATE_APPLE", "1")
    selection = "proofs or pixels or folders or relaxation or hybrid"
    run_pytest(pytestconfig, Path(__file__).with_name("on_the_simulator.py"), "-k", selection)


def test_the_examples_and_the_api_work_when_an_accelerator_is_the_default_device(pytestconfig):
    files = ["tests/test_docs.py", "tests/api/test_train_and_evaluate.py", "tests/api/test_extend.py"]
    releases = " or ".join(path.name for path in pytestconfig.rootpath.glob("tests/release/*/") if path.name[0] != "_")
    selection = f"not ({releases} or (outside_the_unit_range and not family))"  # One of those slow cases is enough.
    run_pytest(pytestconfig, "-p", "accelerator.as_default_device", "-m", "", "-k", selection, *files)
