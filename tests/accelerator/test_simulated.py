import subprocess
import sys
from pathlib import Path

import pytest
import torch

from linf_plugins import UsageError
from linf_plugins.training.distributed import fast_arithmetic


@pytest.mark.slow
def test_everything_runs_on_a_simulated_accelerator(pytestconfig):
    checks = Path(__file__).with_name("on_the_simulator.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_tf32_and_benchmark_mode_end_with_the_training():
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark

    with pytest.raises(UsageError), fast_arithmetic(True):
        assert switches() == (True, True)
        raise UsageError
    with fast_arithmetic(False):
        assert switches() == (False, False)
