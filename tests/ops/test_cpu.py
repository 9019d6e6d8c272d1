"""Behaviour that is specific to the CPU backend."""

import math
import os
import subprocess
import sys
from functools import partial
from unittest import mock

import numba
import oracles
import pytest
import torch

from linf_plugins import lp_distance, lse_distance
from linf_plugins.ops import cpu, log_sum_exp
from linf_plugins.ops.backend import Route


def test_kernels_leave_denormals_enabled():
    x = torch.randn(64, 64, requires_grad=True)
    (lp_distance(x, x + 1, 8) + lse_distance(x, x + 1, 3)).sum().backward()
    assert (torch.full((1 << 20,), 1e-30) * 1e-10).view(torch.int32).all()  # large enough to use every thread


def test_terms_are_skipped_in_a_trained_layer_but_not_in_an_untrained_one():
    x = torch.randn(64, 256)
    untrained = torch.randn(64, 256)
    trained = untrained * (1 + 20 * (torch.rand_like(untrained) < 0.05))
    assert cpu.lp_forward(x, untrained, None, 20.0)[1].route is Route.UNIFORM_SCALED
    assert cpu.lp_forward(x, trained, None, 20.0)[1].route is Route.PEAK_SCALED
    assert 0.01 < cpu.any_p.active_fraction(x, trained, None, 20.0, lp_distance(x, trained)) < 0.1


def test_bfloat16_factors_are_rounded_as_torch_rounds():
    x = torch.randn(200, 512)
    full, _ = cpu.lse_factors(x, 20.0, torch.float32)
    half, _ = cpu.lse_factors(x, 20.0, torch.bfloat16)
    assert torch.equal(half, full.bfloat16())


def assert_log_sum_exp_is_right(rows=5, outputs=7, inputs=16, bfloat16=False):
    layer = partial(lse_distance, temperature=2, bfloat16=bfloat16)
    x = torch.randn(rows, inputs)
    weight = torch.randn(outputs, inputs)
    oracles.assert_matches(layer, partial(oracles.lse, t=2), x, weight, 3e-5, 3e-4)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("outputs", [1, 2, 17])
@pytest.mark.parametrize("inputs", [1, 16])
@pytest.mark.parametrize("onednn", sorted({False, hasattr(torch.ops.mkldnn, "_linear_pointwise")}))
def test_both_matrix_products_accept_thin_matrices(rows, outputs, inputs, onednn, monkeypatch):
    monkeypatch.setattr(cpu.log_sum_exp, "_use_onednn", lambda: onednn)
    assert_log_sum_exp_is_right(rows, outputs, inputs)


@pytest.mark.parametrize(
    "operator",
    [mock.Mock(side_effect=AttributeError), mock.Mock(side_effect=RuntimeError), lambda left, right: -left @ right],
    ids=["removed", "new signature", "new meaning"],
)
def test_torchs_matmul_replaces_a_changed_onednn_operator(operator, monkeypatch):
    monkeypatch.setattr(cpu.log_sum_exp, "cpu_info", lambda: "AuthenticAMD")
    monkeypatch.setattr(cpu.log_sum_exp, "_use_onednn", cpu.log_sum_exp._use_onednn.__wrapped__)
    monkeypatch.setattr(cpu.log_sum_exp, "_onednn_matmul", operator)
    assert_log_sum_exp_is_right()


def test_float32_is_used_if_torch_drops_its_private_bfloat16_test(monkeypatch):
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported", raising=False)
    monkeypatch.setattr(log_sum_exp, "_detect_fast_bfloat16", log_sum_exp._detect_fast_bfloat16.__wrapped__)
    assert_log_sum_exp_is_right(bfloat16=None)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_kernels_obey_the_thread_count(threads):
    previous = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        x = torch.randn(33, 64)
        weight = torch.randn(97, 64)
        for p in (8, 200, math.inf):
            oracles.assert_matches(partial(lp_distance, p=p), partial(oracles.lp, p=p), x, weight, 2e-6, 1e-4)
        assert torch.get_num_threads() == threads
        usable = min(threads, numba.config.NUMBA_NUM_THREADS)
        if usable > 1:  # one thread needs no pool
            assert numba.get_num_threads() == usable
    finally:
        torch.set_num_threads(previous)


@pytest.mark.slow
def test_import_compiles_nothing_and_first_use_keeps_the_thread_count():
    code = """
import sys, torch, linf_plugins.cli
assert "numba" not in sys.modules
assert "linf_plugins.ops.cuda" not in sys.modules
torch.set_num_threads(1)
linf_plugins.lp_distance(torch.ones(1, 2), torch.ones(1, 2))
assert torch.get_num_threads() == 1
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_two_threads_may_run_kernels_under_numbas_workqueue():
    code = """
import torch, linf_plugins
from concurrent.futures import ThreadPoolExecutor
x = torch.rand(256, 256)
expected = linf_plugins.lp_distance(x, x)
assert all(ThreadPoolExecutor(2).map(lambda _: linf_plugins.lp_distance(x, x).equal(expected), range(400)))
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"}, check=True)
