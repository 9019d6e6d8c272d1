import pytest
from helpers import linf


@pytest.fixture(scope="session")
def seed_runs(tmp_path_factory, small_data):
    """Return three seeds of one experiment, followed by one run with another learning rate."""
    output = tmp_path_factory.mktemp("seeds")
    for name, flags in {"net-s0": "--seed 0", "net-s1": "--seed 1", "net-s2": "--seed 2", "slow": "--lr 0.01"}.items():
        tiny = "train --epochs 2 -b 32 --model-kwargs width=16 -j 0 --attacks none --data-dir"
        assert linf(tiny, small_data, flags, "--output", output, "--experiment", name) == 0
    return sorted(output.iterdir())
