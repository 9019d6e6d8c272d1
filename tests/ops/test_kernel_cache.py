"""The cache of compiled CPU kernels, and running without Numba."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import linf_plugins
from linf_plugins.ops.cpu.compiler import kernel_folder, source_key

PACKAGE = Path(linf_plugins.__file__).parent
ONE_KERNEL = "import torch, linf_plugins; print(linf_plugins.lp_distance(torch.ones(1, 2), torch.zeros(1, 2)).item())"


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.delenv("NUMBA_CACHE_DIR")


def test_the_folder_is_in_the_users_cache_if_that_can_be_written():
    assert kernel_folder.__wrapped__() == Path("cache/linf_plugins/kernels", source_key(PACKAGE / "ops")).resolve()
    shutil.rmtree("cache")
    Path("cache").touch()  # permissions would not stop root
    assert kernel_folder.__wrapped__() is None


@pytest.mark.slow
def test_kernels_are_compiled_once_and_also_run_with_a_damaged_cache_or_none():
    def compiles():
        done = subprocess.run([sys.executable, "-c", ONE_KERNEL], capture_output=True, text=True, check=True)
        assert done.stdout == "1.0\n"
        return "Compiling kernels" in done.stderr

    assert [compiles(), compiles()] == [True, False]
    assert not list(PACKAGE.rglob("*.nbi"))
    for file in Path("cache").rglob("*.nb?"):
        file.write_bytes(file.read_bytes()[:99])
    compiles()
    shutil.rmtree("cache")
    Path("cache").touch()
    assert compiles()
    assert not list(PACKAGE.rglob("*.nbi"))


@pytest.mark.parametrize("name", ["backend.py", "cpu/vectors.py"])
def test_the_key_follows_every_source(name):
    copy = Path(shutil.copytree(PACKAGE / "ops", "ops"))
    assert source_key(copy) == source_key(PACKAGE / "ops")
    (copy / name).write_text("# changed")
    assert source_key(copy) != source_key(PACKAGE / "ops")


@pytest.mark.slow
def test_without_numba_the_reference_trains_with_one_warning(small_data):
    code = "import sys; sys.modules['numba'] = None; from linf_plugins.cli import main; sys.exit(main())"
    flags = ["train", "--epochs", "1", "--model-kwargs", "width=8", "--data-dir", small_data]
    done = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True, check=True)
    assert done.stderr.count("Numba cannot be loaded") == 1
    assert "certified" in done.stdout
