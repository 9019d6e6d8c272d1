"""The GPU kernels, compiled with no GPU."""

import math
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

triton = pytest.importorskip("triton")

import machine_code  # noqa: E402
import machine_code_reader  # noqa: E402
from machine_code_reader import compile_launches, count_thread  # noqa: E402

from linf_plugins.ops import cuda, first_use  # noqa: E402
from linf_plugins.ops.back_end import Wanted  # noqa: E402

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


@pytest.fixture(autouse=True)
def shared_triton_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))


def test_a_loop_counts_once_for_each_turn():
    assert count_thread(ASSEMBLY, turns=10) == (3 + 3 * 10, 1 + 10)
    with pytest.raises(ValueError, match="found 2"):
        count_thread(ASSEMBLY.replace("EXIT", "BRA `(.L_x_1)"), turns=10)


def test_estimates_by_hand():
    names = ["∞, with the place", "p = 8, sum of powers", "p = 8, inputs' gradient", "p = 8, weights' gradient"]
    rows = [{"operation": name, "target": "sm_90", "instructions a pair": n + 1} for n, name in enumerate(names)]
    first, later = 512 * 3072 * 5120, 512 * 5120 * (4 * 5120 + 10)
    times = [(first + later) / 3e10, (7 * first + 10 * later) / 3e10]
    assert machine_code.estimate_steps(rows) == [
        {"step": step, "GPU": "H100", "estimated ms, not measured": pytest.approx(time)}
        for step, time in zip(("p = ∞", "p = 8"), times, strict=True)
    ]


@pytest.mark.slow
def test_sm_90_keeps_within_its_limits():
    limits = {"∞": 4, "bounds": 7, "SortNet": 30, "p = 8": 8, "p = 897": 18, "any other p": 18}
    rows = machine_code.inspect_kernels(90)
    assert not any(row["spilled bytes"] for row in rows)
    counted = [row for row in rows if row["instructions a pair"] is not None]
    assert {row["operation"].partition(",")[0] for row in counted} == set(limits)
    for row in counted:  # no pair can take less than a subtraction and one instruction more
        assert 2 < row["instructions a pair"] <= limits[row["operation"].partition(",")[0]], row
        assert 0 < row["loads a pair"] <= 0.4, row


@pytest.mark.slow
def test_sm_80_compiles_without_spills():
    rows = machine_code.inspect_kernels(80, quick=True)
    assert [row["spilled bytes"] for row in rows] == [0] * 4
    assert [row["GPU"] for row in machine_code.estimate_steps(rows)] == ["A100"] * 2


FOR_AMD = """
import torch
torch.version.hip = "6.4"
import machine_code
for work in (machine_code.pair_operations(quick=False) | machine_code.other_operations()).values():
    for tile in range(len(machine_code.TILES)):
        with machine_code.forced_tile(tile):
            for launch in machine_code.compile_launches(work, "gfx942"):
                assert launch.compiled.asm["hsaco"]
                print(launch.compiled.name)
"""


@pytest.mark.slow
def test_every_kernel_compiles_for_amd():
    done = subprocess.run([sys.executable, "-c", FOR_AMD], cwd=Path(machine_code.__file__).parent, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    assert len(set(done.stdout.split())) == 10


def exact_kernels(x, weight):
    with cuda.launching.forced_tile(0):
        cuda.ranking.largest(x, weight, None)
        cuda.ranking.largest(x, weight, x > 0)
        cuda.ranking.ranked(x, x, weight, x.new_empty(10))
        cuda.intervals.bounds(x, x, weight)


def meta(*shapes):
    return [torch.empty(shape, device="meta") for shape in shapes]


@pytest.mark.slow
def test_what_proofs_rest_on_is_one_machine_code_for_all_shapes_and_keeps_denormals():
    """So the first-use check runs the very code that a proof will."""
    shapes = [(1, 1, 16), (67, 70, 403), (512, 5120, 5120), (1 << 20, 96, 27)]
    operands = [meta((rows, inputs), (outputs, inputs)) for rows, outputs, inputs in shapes]
    launches = [compile_launches(partial(exact_kernels, *pair), 90) for pair in operands]
    assert len({tuple(launch.compiled.hash for launch in each) for each in launches}) == 1
    assert len(launches[0]) == 7 and not any(".ftz" in launch.compiled.asm["ptx"] for launch in launches[0])


@pytest.mark.slow
@pytest.mark.parametrize("inputs", [1, 27, 5120])
def test_log_sum_exp_is_tried_at_a_width_that_compiles_alike(inputs):
    def work(rows, width):
        (x,) = meta((rows, width))
        factors, _ = cuda.elementwise.exponentials(x, 8.0, torch.bfloat16)
        cuda.elementwise.contract(factors, factors, x.sum())

    rows, _, width = cuda._factor_case(torch.empty(0), inputs, torch.bfloat16).shape
    real, tried = (compile_launches(partial(work, *shape), 90) for shape in ((512, inputs), (rows, width)))
    assert [launch.compiled.hash for launch in real] == [launch.compiled.hash for launch in tried] != []


@pytest.mark.slow
def test_the_autotuner_times_once_for_all_batches_and_keeps_its_choices_on_disk(monkeypatch):
    timer = mock.Mock(side_effect=lambda launch, quantiles: [1 / timer.call_count] * 3)  # the later tile wins
    monkeypatch.setattr(machine_code_reader._AbsentDevice, "get_benchmarker", lambda _: timer, raising=False)
    monkeypatch.setattr(first_use, "_passes", lambda *_: True)

    def step(batch):
        x, weight = meta((batch, 4096), (4096, 4096))
        distance, saved = cuda.forward(x, weight, None, 8.5)
        cuda.backward(distance, x, weight, None, 8.5, saved, Wanted(x=True, weight=True))

    tuned = [cuda.ranking._sweep_for_one, cuda.finite._powers, *(cuda.finite._slopes(x, False) for x in (True, False))]
    with first_use.no_fallback():
        compile_launches(partial(step, 1), 90)
        assert not timer.called  # so small a batch stands for no other
        for batch in (512, 100, 17):
            compile_launches(partial(step, batch), 90)
        assert timer.call_count == len(tuned) * len(cuda.launching.TILES)
        for kernel in tuned:
            kernel.tuner.cache.clear()  # as in a new process
        launches = compile_launches(partial(step, 64), 90)
    assert timer.call_count == len(tuned) * len(cuda.launching.TILES)
    assert [launch.arguments["THREADS"] for launch in launches if "THREADS" in launch.arguments] == [256] * 4
    for kernel in tuned:
        kernel.tuner.cache.clear()


def test_a_convolutions_weight_gradient_is_split_to_fill_the_device():
    walk = cuda.launching.plan_walk(rows=96, columns=864, depth=512 * 32 * 32)
    assert 400 < walk.parts * math.ceil(96 / 64) * math.ceil(864 / 64) <= 512
    assert (walk.parts - 1) * walk.span < walk.groups <= walk.parts * walk.span
    assert cuda.launching.plan_walk(512, 5120, 5120).parts == 1
