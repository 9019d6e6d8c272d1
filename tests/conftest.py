import os

import pytest
import torch
from helpers import linf, write_idx
from hypothesis import settings

from linf_plugins.utils.files import cache_folder

# Each test has its own cache folder, but all share the compiled kernels.
os.environ.setdefault("NUMBA_CACHE_DIR", str(cache_folder("test-kernels")))
# Tests are tiny, so they run in parallel with one thread each. Idle threads must then not spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keep the models that shared fixtures train out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Run each test in an empty folder, with a fixed seed and an empty cache."""
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(os.environ, "XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def small_data(tmp_path_factory):
    """Three classes of 8 × 8 images, which a network can learn in a few steps."""
    return write_idx(tmp_path_factory.mktemp("idx"))


def train_shared_run(tmp_path_factory, name, *flags):
    output = tmp_path_factory.mktemp("runs")
    assert linf("train", *flags, "--output", output, "--experiment", name) == 0
    return output / name


@pytest.fixture(scope="session")
def distance_run(tmp_path_factory, small_data):
    """The folder of a finished run of a tiny ℓ∞-dist net. Tests must not change it."""
    flags = "--model-kwargs width=64 --epochs 15 -b 16 --data-dir"
    return train_shared_run(tmp_path_factory, "distance", flags, small_data)


@pytest.fixture(scope="session")
def vit_run(tmp_path_factory, small_data):
    """The folder of a finished run of a tiny ViT with the pyramid adversary. Tests must not change it."""
    model = "--preset pyramid-vit-cifar10 --img-size 8 --model-kwargs patch_size=4 embed_dim=16 depth=1"
    flags = "--pyramid-scales 4 2 1 --attack-steps 2 --epochs 4 -b 32 -j 0 --data-dir"
    return train_shared_run(tmp_path_factory, "vit", model, flags, small_data)
