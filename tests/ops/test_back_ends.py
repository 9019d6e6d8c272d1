import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from linf_plugins import bench, ops
from linf_plugins.ops import operands, reference

HERE = Path(__file__).parent


def run_alone(check, **variables):
    paths = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    done = subprocess.run(
        [sys.executable, HERE / "own_process.py", check], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_avx512_tile_sizes(tmp_path):
    run_alone("avx512_tiles", NUMBA_NUM_THREADS="3", OMP_NUM_THREADS="3", NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["infinity", "ranks", "powers", "log_sum_exp", "first_use"])
def test_triton_kernels_in_the_interpreter(kernels):
    pytest.importorskip("triton")
    run_alone(f"triton_{kernels}", TRITON_INTERPRET="1")


def test_without_triton_the_reference_runs_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "linf_plugins.ops.cuda", None)
    monkeypatch.delattr(ops, "cuda", raising=False)
    operands._gpu_back_end.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert operands._gpu_back_end() is operands._gpu_back_end() is reference
    operands._gpu_back_end.cache_clear()
    assert [str(warning.message)[:17] for warning in caught] == ["Triton is missing"]


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_kernels_on_a_gpu():
    bench.kernels.check_kernels(torch.device("cuda"))


def test_the_benchmarks_check_catches_a_wrong_kernel(monkeypatch):
    from linf_plugins.ops import cpu

    monkeypatch.setattr(cpu.any_p, "cutoff", lambda p, inputs: 0.9)
    with pytest.raises(FloatingPointError, match="is off by"):
        bench.kernels.check_kernels(torch.device("cpu"))


@pytest.mark.parametrize("kernel", ["ranked", "masked_rows"])
@pytest.mark.slow
def test_the_benchmarks_check_covers_sortnet_and_masks(kernel, monkeypatch):
    from linf_plugins.ops import cpu

    right = getattr(cpu, kernel)
    wrong = {
        "ranked": lambda high, low, weight, shares: right(high, low, weight, shares.flip(0)),
        "masked_rows": lambda x, mask, *sizes: right(x, None, *sizes),
    }
    monkeypatch.setattr(cpu, kernel, wrong[kernel])
    with pytest.raises(FloatingPointError, match="SortNet|masked"):
        bench.kernels.check_kernels(torch.device("cpu"))


@pytest.mark.slow
def test_the_benchmarks_check_passes_right_kernels():
    bench.kernels.check_kernels(torch.device("cpu"))
