"""The ℓp distance, SortNet's neuron and their interval bounds, against their formulas."""

import math
from functools import partial

import oracles
import pytest
import torch
from helpers import assert_same
from hypothesis import given
from hypothesis import strategies as st

from linf_plugins import linf_distance_bounds, lp_distance, lse_distance
from linf_plugins.ops import sorted_distance, sorted_distance_bounds

pytestmark = pytest.mark.usefixtures("each_device")

P_VALUES = [1, 1.01, 1.3, 1.5, 2, 3, 8, 11, 38, 38.5, 64.5, 129, 1000, 5000, math.inf]
DISTRIBUTIONS = {
    "normal": torch.randn,
    "uniform": torch.rand,
    "ties": lambda *shape: torch.randint(3, shape).float(),
    "mostly black": lambda *shape: torch.rand(shape) * (torch.rand(shape) < 0.1),
    "offset": lambda *shape: 1000 + torch.randn(shape),
    "wild": lambda *shape: torch.randn(shape) * 10 ** (8 * torch.randn(shape)).clamp(-42, 30),
    "ramp": lambda *shape: (
        torch.linspace(-50, 50, shape[1]) + torch.randn(shape)
    ),  # extremes cancel, so entries need a full scan
}
cases = given(
    st.integers(1, 70),
    st.integers(1, 70),
    st.integers(1, 300),
    *[st.sampled_from(list(DISTRIBUTIONS))] * 2,
    st.integers(0, 99),
)


@pytest.mark.parametrize("p", P_VALUES)
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 3, 17), (37, 70, 200), (9, 18, 1100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_values_and_gradients_match_the_formula(p, shape, dtype):
    batch, outputs, inputs = shape
    x = torch.randn(batch, inputs, dtype=dtype)
    weight = torch.randn(outputs, inputs, dtype=dtype)
    slack = 1e-5 + (p * 2e-7 if p < math.inf else 0)  # a difference's rounding is raised to the power too
    oracles.assert_matches(partial(lp_distance, p=p), partial(oracles.lp, p=p), x, weight, 2e-6, slack)


@pytest.mark.parametrize("p", [1, 2, 7, 48, 50, 200, math.inf])
@pytest.mark.parametrize("shape", [(5, 3, 17), (37, 70, 200)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_masked_differences_count_as_zero(p, shape, dtype):
    batch, outputs, inputs = shape
    x = torch.randn(batch, inputs, dtype=dtype)
    weight = torch.randn(outputs, inputs, dtype=dtype)
    mask = torch.rand(batch, inputs) < 0.6
    layer = partial(lp_distance, p=p, mask=mask)
    oracle = partial(oracles.lp, p=p, mask=mask)
    oracles.assert_matches(layer, oracle, x, weight, 2e-6, 1e-4)
    assert not lp_distance(x, weight, p, mask=torch.zeros_like(mask)).any()


@pytest.mark.parametrize("masked", [False, True])
def test_each_integer_p_matches_the_formula(masked):
    x = torch.randn(9, 50)
    weight = torch.randn(18, 50)
    mask = torch.rand(9, 50) < 0.8 if masked else None
    for p in range(1, 60):
        layer = partial(lp_distance, p=p, mask=mask)
        oracle = partial(oracles.lp, p=p, mask=mask)
        oracles.assert_matches(layer, oracle, x, weight, 2e-6, 3e-5)


@pytest.mark.parametrize("masked", [False, True])
def test_each_integer_p_matches_the_formula_when_terms_are_skipped(masked):
    """As in a trained layer, a few weights of each neuron are large."""
    x = torch.randn(70, 90)
    weight = torch.randn(25, 90) * (1 + 20 * (torch.rand(25, 90) < 0.1))
    mask = torch.rand(70, 90) < 0.8 if masked else None
    for p in range(11, 68):
        layer = partial(lp_distance, p=p, mask=mask)
        oracle = partial(oracles.lp, p=p, mask=mask)
        oracles.assert_matches(layer, oracle, x, weight, 2e-6, 3e-5)


@cases
def test_no_term_that_matters_is_skipped(batch, outputs, inputs, x_kind, weight_kind, seed):
    torch.manual_seed(seed)
    x = DISTRIBUTIONS[x_kind](batch, 2 * inputs)
    weight = DISTRIBUTIONS[weight_kind](outputs, 2 * inputs)
    exact = oracles.lp(x, weight, 12 + seed).nan_to_num(0)  # the formula divides by a distance of 0
    assert_same(lp_distance(x, weight, 12 + seed).double(), exact, rtol=3e-6, atol=2e-38)


@pytest.mark.parametrize("p", [2, 9, 48])
@pytest.mark.parametrize("sizes", [(1e-9, 1e-9), (1e9, 1e9), (1e-3, 1), (1e-20, 1), (1e20, 1)], ids=str)
def test_small_p_keeps_its_precision_where_distances_differ_in_size(p, sizes):
    scales = torch.tensor(sizes).repeat(4)[:, None]
    x = (scales * torch.randn(8, 40)).requires_grad_()
    weight = scales * torch.randn(8, 40)
    ours = lp_distance(x, weight, p)
    exact = oracles.lp(x, weight, p)
    assert_same(ours.double(), exact, rtol=2e-6, atol=0)
    assert_same(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(exact.sum(), x), rtol=0, atol=2e-4)


@pytest.mark.parametrize("terms", [1, 3, 10, 17])
@pytest.mark.parametrize("shape", [(1, 1, 17), (37, 70, 200), (5, 18, 1100)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_sorted_values_and_gradients_match_the_formula(terms, shape, dtype):
    batch, outputs, inputs = shape
    x = torch.randn(batch, inputs, dtype=dtype)
    weight = torch.randn(outputs, inputs, dtype=dtype)
    options = {"coefficients": [0.7**rank for rank in range(terms)]}
    oracles.assert_matches(partial(sorted_distance, **options), partial(oracles.ranked, **options), x, weight, 2e-6)


@cases
def test_each_rank_and_its_bounds_are_bit_exact(batch, outputs, inputs, x_kind, weight_kind, seed):
    torch.manual_seed(seed)
    x = DISTRIBUTIONS[x_kind](batch, inputs)
    weight = DISTRIBUTIONS[weight_kind](outputs, inputs)
    lower = x - seed / 50
    upper = x + seed / 50
    rank = seed % min(10, inputs)
    nearest = (weight.clamp(lower[:, None], upper[:, None]) - weight).abs()
    farthest = (upper[:, None] - weight).abs().maximum((lower[:, None] - weight).abs())
    only = [0.0] * rank + [1.0]
    assert_same(
        [sorted_distance(x, weight, only), *sorted_distance_bounds(lower, upper, weight, only)],
        [terms.topk(rank + 1).values[..., -1] for terms in ((x[:, None] - weight).abs(), nearest, farthest)],
    )


@cases
def test_infinity_is_bit_exact(batch, outputs, inputs, x_kind, weight_kind, seed):
    torch.manual_seed(seed)
    x = DISTRIBUTIONS[x_kind](batch, inputs)
    weight = DISTRIBUTIONS[weight_kind](outputs, inputs)
    assert_same(lp_distance(x, weight), (x[:, None] - weight).abs().amax(-1))


@cases
def test_bounds_are_bit_exact(batch, outputs, inputs, x_kind, weight_kind, seed):
    torch.manual_seed(seed)
    x = DISTRIBUTIONS[x_kind](batch, inputs)
    weight = DISTRIBUTIONS[weight_kind](outputs, inputs)
    lower = x - seed / 20 * torch.rand_like(x)
    upper = x + seed / 20 * torch.rand_like(x)
    assert_same(linf_distance_bounds(lower, upper, weight), oracles.bounds(lower, upper, weight))


@pytest.mark.parametrize("kind", DISTRIBUTIONS)
def test_infinity_is_bit_exact_on_wide_layers(kind):
    x = DISTRIBUTIONS[kind](70, 1040)
    weight = DISTRIBUTIONS[kind](130, 1040)
    assert_same(lp_distance(x, weight), (x[:, None] - weight).abs().amax(-1))
    assert_same(linf_distance_bounds(x - 0.1, x + 0.1, weight), oracles.bounds(x - 0.1, x + 0.1, weight))


def test_reference_bounds_match():
    x = torch.randn(5, 9).double()
    weight = torch.randn(4, 9).double()
    assert_same(linf_distance_bounds(x - 1, x + 1, weight), oracles.bounds(x - 1, x + 1, weight))


@pytest.mark.parametrize("rows", [1, 40])
def test_a_tie_gives_the_gradient_to_one_term(rows):
    x = torch.ones(rows, 48, requires_grad=True)
    lp_distance(x, torch.zeros(rows, 48))[0, 0].backward()
    assert x.grad.sum() == 1
    assert x.grad.count_nonzero() == 1


@pytest.mark.parametrize("p", P_VALUES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_zero_distance_has_zero_gradient(p, dtype):
    x = torch.randn(1, 20, dtype=dtype, requires_grad=True)
    distance = lp_distance(x, x.detach(), p)
    distance.backward()
    assert distance == 0
    assert not x.grad.any()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_large_p_does_not_overflow(size):
    assert lp_distance(torch.full((1, 2), 4 * size), torch.zeros(1, 2), 1000) / size == pytest.approx(4.0028, abs=1e-4)


@pytest.mark.parametrize("p", [1e6, 1.6e7, 1e30])
def test_huge_p_is_nearly_infinity(p):
    x = torch.randn(8, 40, requires_grad=True)
    weight = torch.randn(8, 40)
    relaxed = lp_distance(x, weight, p)
    exact = lp_distance(x, weight)
    assert_same(
        (relaxed, torch.autograd.grad(relaxed.sum(), x)),
        (exact, torch.autograd.grad(exact.sum(), x)),
        rtol=1e-5,
        atol=1e-4,
    )


@pytest.mark.parametrize("p", [1, 8, 38.5, 1000, math.inf])
def test_nan_and_infinity_reach_exactly_their_entries(p):
    x = torch.randn(30, 50)
    weight = torch.randn(30, 50)
    x[3, 7] = math.nan
    weight[5, 49] = math.nan
    x[9, 0] = math.inf
    expected = (torch.arange(30) == 3)[:, None] | (torch.arange(30) == 5)
    for result in (lp_distance(x, weight, p), *linf_distance_bounds(x, x, weight), sorted_distance(x, weight, [1, 1])):
        assert_same(result.isnan(), expected)
        assert result[9, 0] == math.inf


@pytest.mark.parametrize("p", [8, 100, math.inf])
def test_any_strides_and_leading_dimensions(p):
    x = torch.randn(64, 60).T[::2]
    weight = torch.randn(1, 128)[:, ::2].expand(32, 64)
    oracles.assert_matches(partial(lp_distance, p=p), partial(oracles.lp, p=p), x, weight, 2e-6, 1e-4)
    assert_same(lp_distance(x.reshape(5, 6, 64), weight, p), lp_distance(x, weight, p).reshape(5, 6, 32))


@pytest.mark.parametrize("p", [8, math.inf])
@pytest.mark.parametrize(("batch", "outputs"), [(0, 3), (3, 0)])
def test_empty_operands(p, batch, outputs):
    x = torch.randn(batch, 4, requires_grad=True)
    weight = torch.randn(outputs, 4, requires_grad=True)
    distance = lp_distance(x, weight, p)
    distance.sum().backward()
    assert distance.shape == (batch, outputs)
    assert not x.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize("p", [8, math.inf])
def test_the_result_can_be_changed_in_place(p):
    x = torch.randn(32, 16, requires_grad=True)
    weight = torch.randn(32, 16)
    doubled = lp_distance(x, weight, p).mul_(2)
    plain = lp_distance(x, weight, p)
    assert_same(torch.autograd.grad(doubled.sum(), x), torch.autograd.grad(2 * plain.sum(), x))


@pytest.mark.parametrize(
    "layer",
    [lp_distance, *(partial(lp_distance, p=p) for p in (8, 100)), partial(sorted_distance, coefficients=[0.7, 0.3])]
    + [partial(lse_distance, temperature=t, bfloat16=False) for t in (3, 200)],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_gradient_is_the_same_when_only_it_is_needed(layer, dtype):
    operands = [torch.randn(rows, 32, dtype=dtype, requires_grad=True) for rows in (5, 7)]
    both = torch.autograd.grad(layer(*operands).sum(), operands)
    for wanted, expected in zip(operands, both, strict=True):
        distance = layer(*(operand if operand is wanted else operand.detach() for operand in operands))
        assert_same(torch.autograd.grad(distance.sum(), wanted)[0], expected, rtol=1e-5, atol=1e-6)


def test_half_precision_keeps_its_type_and_autocast_changes_nothing():
    x = torch.randn(4, 9)
    weight = torch.randn(3, 9)
    assert lp_distance(x.bfloat16(), weight.bfloat16(), 8).dtype == torch.bfloat16
    with torch.autocast(x.device.type):
        inside = lp_distance(x, weight, 8)
    assert_same(inside, lp_distance(x, weight, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lp_distance(x, x, 0.5), "at least 1"),
        (lambda x: lp_distance(x, x, torch.tensor(math.nan)), "at least 1"),
        (lambda x: lp_distance(x, x[:, :2]), r"\(3, 4\) and \(3, 2\)"),
        (lambda x: lp_distance(x.long(), x), "floating-point"),
        (lambda x: lp_distance(x, x, mask=x), "bool mask"),
        (lambda x: lp_distance(x, x, mask=x[:1] > 0), r"shape \(3, 4\)"),
        (lambda x: sorted_distance(x, x, [0.2] * 5), "1 to 4 coefficients"),
        (lambda x: linf_distance_bounds(x + 1, x, x), "must not exceed"),
    ],
)
def test_bad_operands_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.randn(3, 4))


@pytest.mark.slow
def test_opcheck():
    ops = torch.ops.linf_plugins
    x = torch.randn(5, 20, requires_grad=True)
    weight = torch.randn(7, 20, requires_grad=True)
    torch.library.opcheck(ops.linf_distance, (x, weight, None))
    torch.library.opcheck(ops.sorted_distance, (x.detach(), x.detach(), weight, [0.75, 0.25]))
    torch.library.opcheck(ops.linf_distance_bounds, (x.detach() - 1, x.detach(), weight.detach()))
    torch.library.opcheck(ops.lse_distance, (x, weight, x > 0, torch.tensor(3.0, device="cpu"), torch.float32))
    for p, mask in ((38.0, None), (100.0, x > 0), (math.inf, None)):
        torch.library.opcheck(ops.lp_distance, (x, weight, mask, torch.tensor(p, device="cpu")))


@pytest.mark.slow
def test_compiles_once_for_every_p():
    x = torch.randn(5, 20)
    weight = torch.randn(7, 20)
    compiled = torch.compile(lp_distance, fullgraph=True)
    compiled(x.detach().requires_grad_(), weight.detach().requires_grad_(), torch.tensor(2.0, device="cpu"))
    with torch.compiler.set_stance("fail_on_recompile"):
        for p in (8.0, 38.0, math.inf):
            oracles.assert_matches(
                partial(compiled, p=torch.tensor(p, device="cpu")), partial(oracles.lp, p=p), x, weight
            )
