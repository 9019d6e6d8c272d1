import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from linf_plugins import UsageError
from linf_plugins.training.distributed import fast_arithmetic


@pytest.mark.slow
@pytest.mark.parametrize("without_float64", ["", "1"], ids=["NVIDIA's", "Apple's"])
def test_everything_runs_on_a_simulated_accelerator(without_float64, pytestconfig, monkeypatch):
    monkeypatch.setenv("SIMULATE_APPLE", without_float64)
    checks = Path(__file__).with_name("on_the_simulator.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks]
    command += ["-k", "proofs or pixels or folders or relaxation or hybrid"] if without_float64 else []
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_tf32_and_benchmark_mode_end_with_the_training(request):
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "ieee"  # reading the older switches may then raise

    def switches():
        return torch.backends.cuda.matmul.fp32_precision == "tf32", torch.backends.cudnn.benchmark

    with pytest.raises(UsageError), fast_arithmetic(True):
        assert switches() == (True, True)
        raise UsageError
    with fast_arithmetic(False):
        assert switches() == (False, False)
