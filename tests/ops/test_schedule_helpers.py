"""What training calls beside the distances: the direction of ℓp decay, and the rounding of p."""

import itertools
import math

import oracles
import pytest
import torch
from helpers import assert_same

from linf_plugins.ops import fast_order, lp_decay_direction, reference
from linf_plugins.ops.orders import is_unrolled


@pytest.mark.usefixtures("each_device")
@pytest.mark.parametrize("direction", [lp_decay_direction, reference.decay_direction])
class TestDecay:
    @pytest.mark.parametrize("p", [1, 1.5, 2, 8, 100, 1000])
    def test_follows_the_formula(self, direction, p):
        weight = torch.randn(5, 40)
        weight[0], weight[1, 3] = 0, 0
        assert_same(direction(weight, p).double(), oracles.decay_direction(weight, p), rtol=3e-4, atol=1e-5)

    def test_at_infinity_keeps_one_largest_weight(self, direction):
        result = direction(torch.tensor([[1.0, -3, 2], [2, 2, 2], [0, 0, 0]]), math.inf)
        assert result[0].tolist() == [0, -3, 0] and result.sum(1).tolist() == [-3, 2, 0]


def test_a_cpu_takes_every_whole_order():
    assert [fast_order(p, "cpu") for p in (1, 8.4, 37.6, 999.9, math.inf)] == [1, 8, 38, 1000, math.inf]


def test_a_gpu_takes_near_orders_that_have_kernels_of_their_own():
    wanted = [2 * 500 ** (n / 5000) for n in range(5001)]
    orders = [fast_order(p, torch.device("cuda", 1)) for p in wanted]
    assert all(map(is_unrolled, orders)) and orders == sorted(orders) and len(set(orders)) == 48
    assert all(
        abs(order - p) <= max(0.5, (0.06 if p <= 65 else 0.12) * p) for order, p in zip(orders, wanted, strict=True)
    )
    assert all(high / low <= 9 / 8 for low, high in itertools.pairwise(orders) if 8 <= low < 65)
    assert [fast_order(p, "cuda") for p in (1, 5000.2, math.inf)] == [1, 5000, math.inf]
    assert not any(map(is_unrolled, (1, 8.5, 38, 2049)))
