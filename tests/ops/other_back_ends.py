"""Checks that need a process of their own, since they change how kernels are compiled."""

import math
import sys
from functools import partial
from unittest import mock

import oracles
import torch

from linf_plugins import linf_distance_bounds, lp_distance, lse_distance
from linf_plugins.ops import log_sum_exp, lp, ranked, sorted_distance


def check_against_formulas(shape, orders):
    batch, outputs, inputs = shape
    x, weight = torch.randn(inputs, batch).T, torch.randn(outputs, inputs)
    for p in orders:
        oracles.assert_matches(partial(lp_distance, p=p), partial(oracles.lp, p=p), x, weight, 2e-6, 3e-4)
    assert torch.equal(lp_distance(x, weight), (x[:, None] - weight).abs().amax(-1))
    assert all(map(torch.equal, linf_distance_bounds(x - 1, x + 1, weight), oracles.bounds(x - 1, x + 1, weight)))
    shares = {"coefficients": [0.6, 0.3, 0.1]}
    oracles.assert_matches(partial(sorted_distance, **shares), partial(oracles.ranked, **shares), x, weight, 2e-6)
    return x, weight


def avx512_tiles():
    """LLVM splits the wide tiles to fit whatever this processor has."""
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()  # fixes the real processor's features before they are misreported
    with mock.patch("numba.config.CPU_FEATURES", "+avx512f"):
        from linf_plugins.ops.cpu import target

    assert target.PANEL == 64
    check_against_formulas((70, 130, 200), (8, 1000, math.inf))


def triton_interpreter():
    from linf_plugins.ops import cuda

    lp.back_end_for = ranked.back_end_for = log_sum_exp.back_end_for = lambda *_: cuda
    x, weight = check_against_formulas((19, 35, 37), (1, 2, 8, 38, 38.5, 1000, math.inf))
    mask = torch.rand(x.shape) < 0.6
    for p in (8, math.inf):
        oracles.assert_matches(partial(lp_distance, p=p, mask=mask), partial(oracles.lp, p=p, mask=mask), x, weight)
    for t in (3, 60):
        oracles.assert_matches(
            partial(lse_distance, temperature=t, bfloat16=False), partial(oracles.lse, t=t), x, weight, 3e-5, 3e-4
        )
    for p in (1, 8, 8.5, math.inf):
        same = weight[:1].clone().requires_grad_()
        (zero := lp_distance(same, weight[:1], p)).backward()
        assert zero == 0 and not same.grad.any()
    x[2, 5] = math.nan
    for result in (lp_distance(x, weight), lp_distance(x, weight, 8), *linf_distance_bounds(x, x, weight)):
        assert result[2].isnan().all() and result.isnan().sum() == len(weight)


torch.manual_seed(0)
globals()[sys.argv[1]]()
