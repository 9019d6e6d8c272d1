"""Loading a backend, checking it as a whole, and the backends that need a process of their own."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from linf_plugins import ops
from linf_plugins.ops import cpu, load_backend, operands, reference
from linf_plugins.ops.first_use import check_kernels

HERE = Path(__file__).parent
CPU = torch.device("cpu")
GPU = torch.device("cuda")


def run_in_subprocess(check, **variables):
    paths = filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), **variables}
    command = [sys.executable, HERE / "subprocess_checks.py", check]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_avx512_tile_sizes(tmp_path):
    run_in_subprocess("avx512_tiles", NUMBA_NUM_THREADS="3", OMP_NUM_THREADS="3", NUMBA_CACHE_DIR=str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["linf", "sortnet", "lp", "log_sum_exp", "first_use"])
def test_triton_kernels_in_the_interpreter(kernels):
    pytest.importorskip("triton")
    run_in_subprocess(f"triton_{kernels}", TRITON_INTERPRET="1")


@pytest.fixture
def unloaded_gpu_backend():
    operands._gpu_backend.cache_clear()
    yield
    operands._gpu_backend.cache_clear()


def assert_gpu_uses_the_reference(message):
    with pytest.warns(UserWarning, match=message) as caught:
        assert load_backend(GPU) is reference
        assert load_backend(GPU) is reference
    assert len(caught) == 1


def test_without_triton_the_reference_runs_with_one_warning(unloaded_gpu_backend, monkeypatch):
    monkeypatch.setitem(sys.modules, "linf_plugins.ops.cuda", None)
    monkeypatch.delattr(ops, "cuda", raising=False)
    assert_gpu_uses_the_reference("Triton cannot be loaded")


def test_without_a_c_compiler_one_warning_names_the_fix(unloaded_gpu_backend, monkeypatch):
    triton = pytest.importorskip("triton")
    missing = mock.PropertyMock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr(type(triton.runtime.driver), "active", missing)
    assert_gpu_uses_the_reference("needs a C compiler and Python.h.*Failed to find C compiler")


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_check_kernels_passes_on_a_gpu():
    assert check_kernels(GPU) == "Triton"


@pytest.mark.slow
def test_check_kernels_passes_on_the_cpu():
    assert check_kernels(CPU) == "Numba"


def test_check_kernels_checks_a_device_without_kernels(monkeypatch):
    """Apple's GPUs, for example, run the reference. That must be right there too."""
    wrong = mock.Mock(wraps=reference)
    wrong.linf_forward = lambda x, weight, mask: reference.linf_forward(x.half().float(), weight, mask)
    monkeypatch.setattr(operands, "_cpu_backend", lambda: wrong)
    with pytest.raises(FloatingPointError, match="linf_forward failed on cpu: the distance is off by"):
        check_kernels(CPU)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["cutoff", "ranks", "mask"])
def test_check_kernels_catches_a_wrong_kernel(fault, monkeypatch):
    sorted_forward = cpu.sorted_forward
    to_masked_rows = cpu.log_sum_exp.to_masked_rows
    module, name, wrong, message = {
        "cutoff": (cpu.any_p, "cutoff_for", lambda p, inputs: 0.9, "lp_forward"),
        "ranks": (cpu, "sorted_forward", lambda *args: sorted_forward(*args[:3], args[3].flip(0)), "10 ranks"),
        "mask": (cpu.log_sum_exp, "to_masked_rows", lambda x, mask: to_masked_rows(x, None), "masked"),
    }[fault]
    monkeypatch.setattr(module, name, wrong)
    with pytest.raises(FloatingPointError, match=f"{message}.*is off by"):
        check_kernels(CPU)
