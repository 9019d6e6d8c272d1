import os

import pytest
import torch
from helpers import linf, write_idx
from hypothesis import settings

from linf_plugins.utils.files import cache_folder

# Each test has a cache folder of its own, but all share the user's compiled kernels.
os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder("test-kernels")))
# Tests are tiny, so they run side by side on one thread each. Their idle threads must then not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(os.environ, "XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """Three classes of 8 × 8 images, which a network can learn in a few steps."""
    return write_idx(tmp_path_factory.mktemp("idx"))


@pytest.fixture(scope="session")
def distance_run(tmp_path_factory, small_data):
    output = tmp_path_factory.mktemp("runs")
    assert (
        linf(
            "train --model-kwargs width=64 --epochs 15 -b 16 --data-dir",
            small_data,
            "--output",
            output,
            "--experiment distance",
        )
        == 0
    )
    return output / "distance"


@pytest.fixture(scope="session")
def vit_run(tmp_path_factory, small_data):
    output = tmp_path_factory.mktemp("runs")
    flags = "--img-size 8 --model-kwargs patch_size=4 embed_dim=16 depth=1 "
    flags += "--pyramid-scales 4 2 1 --attack-steps 2 --epochs 4 -b 32 -j 0"
    assert (
        linf(
            "train --preset pyramid-vit-cifar10",
            flags,
            "--data-dir",
            small_data,
            "--output",
            output,
            "--experiment vit",
        )
        == 0
    )
    return output / "vit"
