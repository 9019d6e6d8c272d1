import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

import linf_plugins
from linf_plugins.ops.cpu import kernel_cache
from linf_plugins.ops.cpu.kernel_cache import KernelCache, source_key

PACKAGE = Path(linf_plugins.__file__).parent


@pytest.fixture(autouse=True)
def own_cache(monkeypatch):
    monkeypatch.setattr(kernel_cache, "_folder", kernel_cache._folder.__wrapped__)
    monkeypatch.delenv("NUMBA_CACHE_DIR")


def double(n):
    return 2 * n


def hits_of_a_new_kernel():
    kernel = numba.njit(double)
    kernel._cache = KernelCache("double")
    assert kernel(21) == 42
    return sum(kernel._cache_hits.values())


def test_kernels_are_kept_in_the_users_cache_and_not_in_the_install():
    assert [hits_of_a_new_kernel() for _ in range(2)] == [0, 1]
    (file,) = Path("cache/linf_plugins/kernels", source_key(PACKAGE / "ops")).iterdir()
    assert file.name.startswith("double-")


def test_every_kernel_uses_that_cache():
    from linf_plugins.ops import cpu

    modules = [module for name, module in sys.modules.items() if name.startswith(cpu.__name__)]
    compiled = [
        f for module in modules for f in vars(module).values() if isinstance(f, numba.core.dispatcher.Dispatcher)
    ]
    assert {type(f._cache) for f in compiled} == {KernelCache, numba.core.caching.NullCache}


@pytest.mark.parametrize("damage", [lambda b: b[:99], lambda b: b"", lambda b: b[:-50] + bytes([b[-50] ^ 1]) + b[-49:]])
def test_a_damaged_file_is_named_and_replaced(damage):
    hits_of_a_new_kernel()
    (file,) = Path("cache").rglob("double-*")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.warns(UserWarning, match=f"{file.name} in the kernel cache"):
        assert hits_of_a_new_kernel() == 0
    assert hits_of_a_new_kernel() == 1


def test_kernels_run_with_nowhere_to_write(monkeypatch):
    Path("cache").touch()  # permissions would not stop root
    assert [hits_of_a_new_kernel() for _ in range(2)] == [0, 0]
    monkeypatch.delenv("XDG_CACHE_HOME")
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert hits_of_a_new_kernel() == 0 and not Path("~").exists()


@pytest.mark.parametrize("name", ["reference.py", "cpu/vectors.py"])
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
    assert done.stderr.count("Numba cannot load") == 1 and "certified" in done.stdout
