"""The GPU kernels, compiled without a GPU."""

import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

import machine_code  # noqa: E402
from machine_code import compile_launches, count_thread  # noqa: E402

from linf_plugins.ops import cuda  # noqa: E402
from linf_plugins.ops.backend import NeedsGrad  # noqa: E402

ASSEMBLY = """
        /*0000*/                   LDG.E R0, desc[UR4][R2.64] ;
        /*0010*/               @P0 BRA `(.L_x_0) ;
.L_x_1:
        /*0020*/                   LDG.E.128 R4, desc[UR4][R2.64] ;
        /*0030*/                   FADD R0, R0, -R4 ;
        /*0040*/              @!P1 BRA `(.L_x_1) ;
.L_x_0:
        /*0050*/                   EXIT ;
.L_x_2:
        /*0060*/                   BRA `(.L_x_2);
        /*0070*/                   NOP;
"""
MAX_INSTRUCTIONS = {"ℓ∞ forward": 4, "interval bounds": 7, "SortNet": 30, "ℓp forward": 20, "ℓp backward": 18}
SHAPES = [(1, 1, 16), (67, 70, 403), (512, 5120, 5120), (1 << 20, 96, 27)]


@pytest.fixture(autouse=True)
def shared_triton_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


def test_a_loop_is_counted_once_per_iteration():
    assert count_thread(ASSEMBLY, iterations=10) == (3 + 3 * 10, 1 + 10)


def test_a_kernel_with_two_loops_is_not_counted():
    with pytest.raises(ValueError, match="found 2"):
        count_thread(ASSEMBLY.replace("EXIT", "BRA `(.L_x_1)"), iterations=10)


@pytest.mark.slow
@pytest.mark.parametrize("target", [80, 90])
def test_kernels_do_not_spill_and_stay_within_their_instruction_limits(target):
    rows = machine_code.inspect_kernels(target)
    assert not any(row["spilled bytes"] for row in rows)
    counted = [row for row in rows if row["instructions per term"] is not None]
    assert {row["operation"].partition(",")[0] for row in counted} == set(MAX_INSTRUCTIONS)
    for row in counted:  # every term needs at least a subtraction and one more instruction
        assert 2 < row["instructions per term"] <= MAX_INSTRUCTIONS[row["operation"].partition(",")[0]], row
        assert 0 < row["loads per term"] <= 0.5, row


COMPILE_FOR_AMD = """
import torch
torch.version.hip = "6.4"
import machine_code
for workload in (machine_code.pairwise_operations() | machine_code.other_operations()).values():
    for launch in machine_code.compile_launches(workload, "gfx942"):
        assert launch.compiled.asm["hsaco"]
        print(launch.compiled.name)
"""


@pytest.mark.slow
def test_every_kernel_compiles_for_amd():
    folder = Path(machine_code.__file__).parent
    done = subprocess.run([sys.executable, "-c", COMPILE_FOR_AMD], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert len(set(done.stdout.split())) == 12


def meta(*shape):
    return torch.empty(shape, device="meta")


def hashes(launches):
    return tuple(launch.compiled.hash for launch in launches)


def run_exact_kernels(rows, outputs, inputs):
    x = meta(rows, inputs)
    weight = meta(outputs, inputs)
    cuda.linf_forward(x, weight, None)
    cuda.linf_forward(x, weight, x > 0)
    cuda.sorted_forward(x, x, weight, x.new_empty(10))
    cuda.linf_bounds(x, x, weight)


@pytest.mark.slow
def test_exact_kernels_have_the_same_code_for_all_shapes():
    """The first-use check must run the same machine code that a certificate depends on."""
    assert len({hashes(compile_launches(partial(run_exact_kernels, *shape), 90)) for shape in SHAPES}) == 1


@pytest.mark.slow
def test_exact_kernels_keep_denormals():
    launches = compile_launches(partial(run_exact_kernels, *SHAPES[1]), 90)
    assert len(launches) == 7
    assert not any(".ftz" in launch.compiled.asm["ptx"] for launch in launches)


@pytest.mark.slow
@pytest.mark.parametrize("exponents", [(1.0, 8.0, 8.5, 23.9), (24.0, 38.5, 100.0, 1000.0)])
def test_lp_kernels_have_the_same_code_for_all_shapes_and_for_the_checked_p(exponents):
    def step(p, rows, outputs, inputs):
        x = meta(rows, inputs)
        weight = meta(outputs, inputs)
        distance, saved = cuda.lp_forward(x, weight, None, p)
        cuda.lp_backward(distance, x, weight, None, p, saved, NeedsGrad(x=True, weight=True))

    steps = [partial(step, p, *shape) for p, shape in zip(exponents, SHAPES, strict=True)]
    assert len({hashes(compile_launches(each, 90)) for each in steps}) == 1


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [1, 27, 5120])
def test_log_sum_exp_is_checked_at_a_width_that_compiles_to_the_same_code(inputs):
    def step(rows, width):
        x = meta(rows, width)
        factors, _ = cuda.lse_factors(x, 8.0, torch.bfloat16)
        cuda.lse_contract(factors, factors, x.sum())

    rows, _, width = cuda.log_sum_exp._elementwise_case(torch.device("meta"), inputs, torch.bfloat16).shape
    real = hashes(compile_launches(partial(step, 512, inputs), 90))
    assert len(real) == 2
    assert hashes(compile_launches(partial(step, rows, width), 90)) == real


def test_a_convolutions_weight_gradient_is_split_to_fill_the_device():
    plan = cuda.tiles.make_plan(rows=96, columns=864, depth=512 * 32 * 32)
    assert 400 < plan.parts * math.ceil(96 / 64) * math.ceil(864 / 64) <= 512
    assert (plan.parts - 1) * plan.groups_per_part < plan.groups <= plan.parts * plan.groups_per_part


def test_a_large_layer_is_not_split():
    assert cuda.tiles.make_plan(512, 5120, 5120).parts == 1
