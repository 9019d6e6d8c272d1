"""The log-sum-exp relaxation."""

import math
from functools import partial

import oracles
import pytest
import torch
from helpers import assert_same

from linf_plugins import lp_distance, lse_distance
from linf_plugins.ops import reference

pytestmark = pytest.mark.usefixtures("each_device")


@pytest.mark.parametrize("t", [0.5, 8, 25, 60, 2000])  # from no sum underflowing to all of them
@pytest.mark.parametrize("inputs", [5, 64])
@pytest.mark.parametrize(
    ("dtype", "bfloat16", "tolerance"),
    [(torch.float32, False, 3e-4), (torch.float32, True, 3e-2), (torch.float64, False, 2e-5)],
)
def test_matches_the_formula_at_every_temperature(t, inputs, dtype, bfloat16, tolerance):
    x = torch.randn(21, inputs, dtype=dtype)
    weight = torch.randn(35, inputs, dtype=dtype)
    layer = partial(lse_distance, temperature=t, bfloat16=bfloat16)
    oracles.assert_matches(layer, partial(oracles.lse, t=t), x, weight, tolerance / 10, tolerance)


@pytest.mark.parametrize("t", [0.5, 25, 2000])
@pytest.mark.parametrize("inputs", [21, 64])
def test_masked_differences_count_as_zero(t, inputs):
    x = torch.randn(21, inputs)
    weight = torch.randn(35, inputs)
    mask = torch.rand(21, inputs) < 0.6
    layer = partial(lse_distance, temperature=t, bfloat16=False, mask=mask)
    oracles.assert_matches(layer, partial(oracles.lse, t=t, mask=mask), x, weight, 3e-5, 3e-4)


@pytest.mark.parametrize("t", [0.5, 45, 2000])
@pytest.mark.parametrize("masked", [False, True])
def test_the_reference_repairs_underflowed_entries_in_blocks(t, masked, monkeypatch):
    monkeypatch.setattr(reference, "_block_size", lambda x: 200)
    x = torch.randn(21, 9).double()
    weight = torch.randn(35, 9).double()
    mask = torch.rand(x.shape) < 0.6 if masked else None
    oracles.assert_matches(
        partial(lse_distance, temperature=t, mask=mask), partial(oracles.lse, t=t, mask=mask), x, weight
    )


def test_close_rows_far_from_the_origin_do_not_underflow():
    x = 100 + torch.randn(4, 32)
    weight = 100 + torch.randn(6, 32)
    oracles.assert_matches(partial(lse_distance, temperature=4, bfloat16=False), partial(oracles.lse, t=4), x, weight)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_gradients_of_any_size_keep_their_precision(size):
    x = torch.randn(8, 32, requires_grad=True)
    weight = torch.randn(8, 32)
    plain, scaled = (torch.autograd.grad(s * lse_distance(x, weight, 20, False).sum(), x)[0] / s for s in (1, size))
    assert_same(scaled, plain, rtol=1e-4, atol=1e-5)


def test_is_just_above_the_exact_distance():
    x = torch.randn(8, 32)
    weight = torch.randn(8, 32)
    gap = lse_distance(x, weight, 3, False) - lp_distance(x, weight)
    assert gap.min() > -1e-5
    assert gap.max() < math.log(64) / 3


def test_nan_comes_out_as_nan():
    x = torch.randn(3, 16)
    x[1, 2] = math.nan
    assert lse_distance(x, torch.randn(2, 16), 3).isnan().all(1).tolist() == [False, True, False]


@pytest.mark.slow
def test_autocast_and_compilation_change_nothing():
    x = torch.randn(8, 32)
    weight = torch.randn(8, 32)
    with torch.autocast(x.device.type, torch.float16):
        compiled = torch.compile(lse_distance, backend="aot_eager", fullgraph=True)(
            x, weight, torch.tensor(9.0, device="cpu")
        )
    assert_same(compiled, lse_distance(x, weight, 9))


def test_temperature_must_be_positive():
    with pytest.raises(ValueError, match="temperature"):
        lse_distance(torch.ones(1, 2), torch.ones(1, 2), 0)
