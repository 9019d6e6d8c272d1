"""The direction of ℓp weight decay."""

import math

import oracles
import pytest
import torch
from helpers import assert_same

from linf_plugins.ops import lp_decay_direction, lp_distance, reference

pytestmark = pytest.mark.usefixtures("each_device")
each_implementation = pytest.mark.parametrize("direction", [lp_decay_direction, reference.decay_direction])


@each_implementation
@pytest.mark.parametrize("p", [1, 1.5, 2, 8, 100, 1000])
def test_matches_the_formula(direction, p):
    weight = torch.randn(5, 40)
    weight[0] = 0
    weight[1, 3] = 0
    assert_same(direction(weight, p).double(), oracles.decay_direction(weight, p), rtol=3e-4, atol=1e-5)


@each_implementation
def test_keeps_one_largest_weight_at_infinity(direction):
    result = direction(torch.tensor([[1.0, -3, 2], [2, 2, 2], [0, 0, 0]]), math.inf)
    assert result[0].tolist() == [0, -3, 0]
    assert result.sum(1).tolist() == [-3, 2, 0]


@pytest.mark.parametrize("size", [1e-38, 1e-20, 1, 1e30])
@pytest.mark.parametrize("p", [1, 2, 8, 1000, 1e6, 1e7, 1e8])
def test_the_cpu_kernel_is_accurate_at_any_magnitude_and_p(p, size):
    weight = size * torch.randn(50, 37, device="cpu")
    expected = reference.decay_direction(weight.double(), p)
    assert_same(lp_decay_direction(weight, p).double(), expected, rtol=3e-4, atol=1e-5 * size)


@pytest.mark.parametrize("p", [8, 100, math.inf])
def test_is_the_gradient_of_half_the_squared_norm(p):
    weight = torch.randn(50, 40, requires_grad=True)
    (lp_distance(weight.new_zeros(1, 40), weight, p).square() / 2).sum().backward()
    assert_same(lp_decay_direction(weight, p), weight.grad, rtol=1e-4, atol=1e-6)
