import sys
import warnings

import pytest
import torch

from linf_plugins import bench, ops
from linf_plugins.ops import operands, reference


def assert_succeeds(process):
    _, errors = process.communicate()
    assert process.returncode == 0, errors


def test_avx512_tile_sizes(side_checks):
    assert_succeeds(side_checks["test_avx512_tile_sizes"])


def test_triton_kernels_in_the_interpreter(side_checks):
    pytest.importorskip("triton")
    assert_succeeds(side_checks["test_triton_kernels_in_the_interpreter"])


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    "name", ["largest", "bounds", "ranked", "sum_powers", "sum_slopes", "exponentials", "contract"]
)
def test_triton_kernels_compile_ahead_of_time(name, capability, tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from linf_plugins.ops import cuda

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(cuda.kernels, name)
    tuned = isinstance(kernel, triton.runtime.Autotuner)
    function, config = (kernel.fn, kernel.configs[0]) if tuned else (kernel, triton.Config(cuda.ELEMENTWISE_TILE))
    types = dict.fromkeys(("rows", "columns", "depth", "terms", "whole", "top_bit"), "i32") | dict.fromkeys(
        ("exponent", "t", "ceiling", "floor"), "fp32"
    )
    types |= {"places": "*i32", "factors": "*bf16", "products": "*bf16"}
    variants = {"WHOLE": True, "mask": None, "mask_t": None}, {"WHOLE": False}
    for variant in variants if {"WHOLE", "mask_t"} & set(function.arg_names) else ({},):
        constants = config.kwargs | {arg: value for arg, value in variant.items() if arg in function.arg_names}
        signature = {arg: "constexpr" if arg in constants else types.get(arg, "*fp32") for arg in function.arg_names}
        source = triton.compiler.ASTSource(function, signature, constants)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": config.num_warps})
        assert compiled.asm["cubin"] and f"sm_{capability}" in compiled.asm["ptx"]
        if name in ("largest", "bounds", "ranked"):
            assert ".ftz" not in compiled.asm["ptx"]  # flushing denormals would break bit-exactness


def test_without_triton_the_reference_runs_with_one_warning(monkeypatch):
    monkeypatch.setitem(sys.modules, "linf_plugins.ops.cuda", None)
    monkeypatch.delattr(ops, "cuda", raising=False)
    operands._gpu_back_end.cache_clear()
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert operands._gpu_back_end() is operands._gpu_back_end() is reference
    operands._gpu_back_end.cache_clear()
    assert [str(warning.message)[:17] for warning in caught] == ["Triton is missing"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_kernels_on_a_gpu():
    bench.check_kernels(torch.device("cuda"))


def test_the_benchmarks_check_catches_a_wrong_kernel(monkeypatch):
    from linf_plugins.ops import cpu

    monkeypatch.setattr(cpu, "_cutoff", lambda p, inputs: 0.9)
    with pytest.raises(FloatingPointError, match="is off by"):
        bench.check_kernels(torch.device("cpu"))


@pytest.mark.parametrize("kernel", ["ranked", "masked_rows"])
def test_the_benchmarks_check_covers_sortnet_and_masks(kernel, monkeypatch):
    from linf_plugins.ops import cpu

    right = getattr(cpu, kernel)
    wrong = {
        "ranked": lambda high, low, weight, shares: right(high, low, weight, shares.flip(0)),
        "masked_rows": lambda x, mask, *sizes: right(x, None, *sizes),
    }
    monkeypatch.setattr(cpu, kernel, wrong[kernel])
    with pytest.raises(FloatingPointError, match="SortNet|masked"):
        bench.check_kernels(torch.device("cpu"))
