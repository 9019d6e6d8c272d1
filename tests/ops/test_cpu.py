"""What only the CPU back end has to get right."""

import math
import os
import subprocess
import sys
from functools import partial

import numba
import oracles
import pytest
import torch
from helpers import assert_same

from linf_plugins import lp_distance, lse_distance
from linf_plugins.ops import cpu, lp_decay_direction, reference
from linf_plugins.ops.back_end import Route


def test_kernels_leave_denormals_switched_on():
    x = torch.randn(64, 64, requires_grad=True)
    (lp_distance(x, x + 1, 8) + lse_distance(x, x + 1, 3)).sum().backward()
    assert (torch.full((1 << 20,), 1e-30) * 1e-10).view(torch.int32).all()  # large enough for every thread


def test_a_trained_layer_takes_the_live_inputs_and_an_untrained_one_takes_all():
    x, weight = torch.randn(64, 256), torch.randn(64, 256)
    trained = weight * (1 + 20 * (torch.rand_like(weight) < 0.05))
    assert cpu.forward(x, weight, None, 20.0)[1].route is Route.SHARED_UNIT
    assert cpu.forward(x, trained, None, 20.0)[1].route is Route.OWN_PEAK
    assert 0.01 < cpu.any_p.live_share(x, trained, None, 20.0, cpu.largest(x, trained, None)[0]) < 0.1


def test_bfloat16_factors_are_rounded_as_torch_rounds():
    x = torch.randn(200, 512)
    full, half = (cpu.exponentials(x, 20.0, dtype)[0] for dtype in (torch.float32, torch.bfloat16))
    assert torch.equal(half, full.bfloat16())


@pytest.mark.parametrize("size", [1e-38, 1e-20, 1, 1e30])
@pytest.mark.parametrize("p", [1, 2, 8, 1000, 1e6, 1e7, 1e8])
def test_decay_holds_at_any_size_and_order(p, size):
    weight = size * torch.randn(50, 37)
    right = reference.decay_direction(weight.double(), p)
    assert_same(lp_decay_direction(weight, p).double(), right, rtol=3e-4, atol=1e-5 * size)


@pytest.mark.parametrize("p", [8, 100, math.inf])
def test_decay_is_the_gradient_that_the_kernels_give(p):
    weight = torch.randn(50, 40, requires_grad=True)
    (lp_distance(weight.new_zeros(1, 40), weight, p).square() / 2).sum().backward()
    with torch.no_grad():
        assert_same(lp_decay_direction(weight, p), weight.grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_obeys_the_thread_count(threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for p in (8, 200, math.inf):
            oracles.assert_matches(
                partial(lp_distance, p=p),
                partial(oracles.lp, p=p),
                torch.randn(33, 64),
                torch.randn(97, 64),
                2e-6,
                1e-4,
            )
        assert torch.get_num_threads() == threads
        if (usable := min(threads, numba.config.NUMBA_NUM_THREADS)) > 1:  # one thread needs no pool
            assert numba.get_num_threads() == usable
    finally:
        torch.set_num_threads(before)


@pytest.mark.slow
def test_import_compiles_nothing_and_first_use_keeps_the_thread_count():
    code = """
import sys, torch, linf_plugins.cli
assert "numba" not in sys.modules and "linf_plugins.ops.cuda" not in sys.modules
torch.set_num_threads(1)
linf_plugins.lp_distance(torch.ones(1, 2), torch.ones(1, 2))
assert torch.get_num_threads() == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_two_threads_may_run_kernels_under_numbas_workqueue():
    program = """if True:
        import torch, linf_plugins
        from concurrent.futures import ThreadPoolExecutor
        x = torch.rand(256, 256)
        right = linf_plugins.lp_distance(x, x)
        assert all(ThreadPoolExecutor(2).map(lambda _: linf_plugins.lp_distance(x, x).equal(right), range(400)))"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"}, check=True)
