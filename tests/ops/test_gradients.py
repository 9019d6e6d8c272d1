"""Every operator against float64, on data far from the origin and on shapes that fit no tile."""

import math
from functools import partial

import oracles
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from linf_plugins import lp_distance, lse_distance
from linf_plugins.ops import sorted_distance

pytestmark = pytest.mark.usefixtures("each_device")


@st.composite
def problems(draw):
    """Draw a cluster of inputs and weights that may be tight and far from 0, a mask, and a gradient of any size."""
    batch = draw(st.integers(1, 19))
    outputs = draw(st.integers(1, 37))
    inputs = draw(st.sampled_from(WIDTHS))
    centre = draw(st.sampled_from([0, 0.85, -30, 1e3, 1e6]))
    spread = draw(st.sampled_from([1e-4, 0.05, 1, 300]))
    generator = torch.Generator(torch.get_default_device()).manual_seed(draw(st.integers(0, 999)))
    spread = max(spread, 1e-4 * abs(centre))
    x, weight = (centre + spread * torch.randn(rows, inputs, generator=generator) for rows in (batch, outputs))
    mask = torch.rand(x.shape, generator=generator) < 0.7
    mask[:, 0] = True
    grad = draw(st.sampled_from([1e-20, 1, 1e20])) * torch.randn(batch, outputs, generator=generator)
    return x, weight, mask if draw(st.booleans()) else None, grad, spread


WIDTHS = [1, 2, 3, 7, 16, 17, 33, 48, 100]


def gradients(layer, x, weight, grad):
    operands = x.clone().requires_grad_(), weight.clone().requires_grad_()
    result = layer(*operands)
    return result.detach().double(), *(g.double() for g in torch.autograd.grad(result, operands, grad.to(result)))


def assert_close(layer, x, weight, grad, tolerance, oracle=None, floor=0.0):
    """Compare with the oracle, or else with the layer in float64, which unlike the formula handles a distance of 0."""
    ours = gradients(layer, x, weight, grad)
    exact = gradients(oracle or layer, x.double(), weight.double(), grad)
    torch.testing.assert_close(ours[0], exact[0], rtol=1e-5, atol=floor)
    for mine, true in zip(ours[1:], exact[1:], strict=True):
        torch.testing.assert_close(mine, true, rtol=0, atol=tolerance * float(grad.abs().max()))


def has_ties(x, weight, mask=None):
    """Return True if float32 cannot order the largest terms, so that any of them may receive the gradient."""
    terms = oracles.differences(x, weight, mask).float().abs().sort(descending=True).values[..., :4]
    return bool(((terms[..., 1:] == terms[..., :-1]) & (terms[..., 1:] > 0)).any())


@pytest.mark.parametrize(("weight", "p"), [(0.8, 32), (0.8999, 8), (0.8999, 48)])
def test_the_gradient_of_one_difference_is_one(weight, p):
    _, grad_x, grad_weight = gradients(
        partial(lp_distance, p=p), torch.tensor([[0.9]]), torch.tensor([[weight]]), torch.ones(1, 1)
    )
    assert (float(grad_x), float(grad_weight)) == pytest.approx((1, -1), abs=1e-5)


@pytest.mark.parametrize("p", [1, 2, 3, 8, 13, 32, 48, 49, 100, 1000, 1.5, 77.7])
@given(problem=problems())
@settings(max_examples=30)
def test_lp(p, problem):
    x, weight, mask, grad, _ = problem
    assert_close(partial(lp_distance, p=p, mask=mask), x, weight, grad, 1e-4 + 1e-6 * p)


@given(problem=problems())
def test_infinity_and_sortnet(problem):
    x, weight, mask, grad, _ = problem
    options = {"coefficients": [0.6, 0.3, 0.1][: x.shape[1]]}
    cases = [
        (partial(lp_distance, mask=mask), partial(oracles.lp, p=math.inf, mask=mask), mask),
        (partial(sorted_distance, **options), partial(oracles.ranked, **options), None),
    ]
    for layer, oracle, masked in cases:
        if has_ties(x, weight, masked):  # whichever term wins, the gradients of x and of the weights cancel
            _, grad_x, grad_weight = gradients(layer, x, weight, grad)
            assert float((grad_x.sum(0) + grad_weight.sum(0)).abs().max()) <= 1e-4 * float(grad.abs().max())
        else:
            assert_close(layer, x, weight, grad, 1e-5, oracle)


@pytest.mark.parametrize("sharpness", [0.5, 4, 60])
@given(problem=problems())
def test_log_sum_exp(sharpness, problem):
    x, weight, mask, grad, spread = problem
    t = sharpness / spread
    layer = partial(lse_distance, temperature=t, bfloat16=False, mask=mask)
    assert_close(layer, x, weight, grad, 1e-3, partial(oracles.lse, t=t, mask=mask), floor=1e-4 / t)
