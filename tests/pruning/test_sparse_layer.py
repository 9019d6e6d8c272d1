import itertools
import math

import pytest
import torch
from helpers import assert_same

import linf_plugins
from linf_plugins.certification import Interval, propagate
from linf_plugins.certification.bounds import Drift
from linf_plugins.certification.propagation import propagate_drift
from linf_plugins.layers import Distance, Sequential, SparseDistance, SparseDistanceHead
from linf_plugins.ops import sparse
from linf_plugins.ops.first_use import no_fallback


@pytest.fixture(autouse=True, scope="module")
def kernels_must_pass_their_checks():
    with no_fallback():
        yield


def random_layer(inputs, outputs, kind=SparseDistance, density=0.3):
    keep = torch.rand(outputs, 2, inputs) < density
    keep[0] = False
    terms = sparse.Terms.from_matrix(torch.randn(outputs, inputs), keep)
    layer = kind(inputs, outputs, len(terms.weight))
    layer.load_state_dict({**terms._asdict(), "bias": torch.randn(outputs)})
    return layer.eval()


def by_definition(layer, x, p=math.inf):
    """Compute the layer one neuron at a time, with autograd."""
    sizes = layer.counts.flatten().tolist()
    differences = (x[:, layer.indices.long()] - layer.weight).split(sizes, 1)
    outputs = []
    for above, below in zip(differences[::2], differences[1::2], strict=True):
        values = torch.cat([above, -below, x.new_zeros(len(x), 1)], 1).relu()
        outputs.append(torch.linalg.vector_norm(values if p == math.inf else values.double(), p, 1).to(x.dtype))
    return torch.stack(outputs, 1) + layer.bias


def test_a_layer_worked_by_hand():
    layer = SparseDistanceHead(3, 2, terms=3)
    state = {"counts": [[1, 1], [0, 1]], "indices": [0, 2, 1], "weight": [1.0, 5.0, -4.0], "bias": [0.5, 2.0]}
    layer.load_state_dict({name: torch.tensor(values) for name, values in state.items()})
    # The neurons are max(0, x0 − 1, 5 − x2) + 0.5 and max(0, −4 − x1) + 2.
    assert layer(torch.tensor([[9.0, 0, 0], [0, -7, 4]])).tolist() == [[-8.5, -2], [-1.5, -5]]


def test_with_all_terms_it_is_the_dense_layer():
    dense = Distance(13, 7)
    layer = SparseDistance(13, 7, terms=2 * 13 * 7)
    layer.load_state_dict({**sparse.Terms.from_matrix(dense.weight)._asdict(), "bias": torch.zeros(7)})
    x = torch.randn(9, 13)
    assert_same(layer(x), dense(x))
    assert_same(layer(x, p=8), dense(x, p=8), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("batch", [0, 1, 5, 6, 64, 77])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 2), (8, 16), (21, 11)])
def test_outputs_are_exact_at_any_shape(batch, inputs, outputs):
    layer = random_layer(inputs, outputs)
    x = torch.randn(inputs, batch).T
    assert_same(layer(x), by_definition(layer, x))
    assert_same(layer.double()(x.double()), by_definition(layer, x.double()))


@pytest.mark.parametrize("p", [1, 2.5, 64, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernel", "reference"])
def test_gradients_match_autograd(p, dtype):
    layer = random_layer(21, 11).to(dtype)
    x = torch.randn(70, 21, dtype=dtype, requires_grad=True)
    grad = torch.randn(70, 11, dtype=dtype)
    actual = layer(x, p=p)
    expected = by_definition(layer, x, p)
    operands = (x, layer.weight, layer.bias)
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(output, operands, grad) for output in (actual, expected)]
    assert_same(*gradients, rtol=1e-3, atol=1e-3)


def test_a_huge_finite_p_is_nearly_exact():
    layer = random_layer(21, 11)
    x = torch.randn(70, 21, requires_grad=True)
    outputs = [layer(x, p=p) for p in (1e7, math.inf)]
    assert_same(*outputs, rtol=1e-5, atol=1e-5)
    assert_same(*(torch.autograd.grad(output.sum(), x) for output in outputs), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("batch", [2, 9])
def test_nan_spreads_over_its_own_row_only(batch):
    x = torch.randn(batch, 40)
    x[1, 39] = math.nan
    is_nan = random_layer(40, 3, density=0.05)(x).isnan()
    assert is_nan[1].all()
    assert is_nan.sum() == 3


@pytest.mark.parametrize("kind", [SparseDistance, SparseDistanceHead])
def test_bounds_hold_and_are_tight(kind):
    layer = random_layer(4, 12, kind)
    lower = torch.randn(1, 4)
    upper = lower + torch.rand(1, 4)
    corners = torch.where(torch.tensor(list(itertools.product([False, True], repeat=4))), upper, lower)
    outputs = layer(torch.cat([corners, lower + (upper - lower) * torch.rand(500, 4)]))
    box = propagate(layer, Interval(lower, upper))
    assert ((box.lower <= outputs) & (outputs <= box.upper)).all()
    if kind is SparseDistance:
        assert_same(box.upper[0], outputs.amax(0))
    assert_same(list(propagate(layer, Interval(lower, lower))), [layer(lower)] * 2)


@pytest.mark.parametrize("kind", [SparseDistance, SparseDistanceHead])
def test_the_rules_cover_rounding_when_the_bias_cancels_a_large_distance(kind):
    layer = random_layer(6, 9, kind, density=0.9)
    x = torch.rand(500, 6)
    linf_plugins.extend.check_layer(layer, x)
    with torch.no_grad():
        layer.weight -= 1e4
        layer.bias[1:] -= 1e4
    drift = propagate_drift([layer], Drift.at(x))
    moved = (layer(x + 1e-4) - layer(x)).abs().amax(1)
    assert (moved > 5e-4).any()
    assert (moved <= drift.slope * 1e-4 + drift.offset).all()


def test_wide_inputs_get_32_bit_indices():
    layer = SparseDistance(40_000, 3)
    layer.indices[-1] = 39_999
    x = torch.randn(7, 40_000)
    assert_same(layer(x), by_definition(layer, x))


def test_weights_are_stored_in_half_precision_only_if_that_is_exact():
    layer = random_layer(6, 5)
    assert layer.state_dict()["weight"].dtype == torch.float32
    layer.weight.data = layer.weight.half().float()
    state = layer.state_dict()
    assert state["weight"].dtype == torch.float16
    copy = SparseDistance(6, 5, len(layer.weight))
    copy.load_state_dict(state, assign=True)
    assert_same(copy.weight, layer.weight)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("indices", lambda indices: indices + 6),
        ("indices", lambda indices: indices - 6),
        ("indices", lambda indices: indices.int() + 2**16),
        ("indices", lambda indices: indices.float()),
        ("counts", lambda counts: counts + 1),
        ("counts", lambda counts: counts + torch.tensor([9, -9])),
        ("weight", lambda weight: weight[1:]),
    ],
)
def test_a_damaged_state_dict_is_refused(name, damage):
    layer = random_layer(6, 5)
    state = layer.state_dict()
    with pytest.raises(linf_plugins.UsageError, match="damaged"):
        layer.load_state_dict(state | {name: damage(state[name])})


def test_an_index_changed_in_place_never_reaches_a_kernel():
    layer = random_layer(6, 5)
    layer.indices[0] = 6
    with pytest.raises(linf_plugins.UsageError, match="outside its 6 inputs"):
        layer(torch.rand(8, 6))


def test_without_kernels_the_proof_is_the_same(monkeypatch):
    net = Sequential(random_layer(6, 20), random_layer(20, 3, SparseDistanceHead)).eval()
    x = torch.randn(50, 6)
    expected = linf_plugins.certify(net, x, eps=0.1)
    monkeypatch.setattr(sparse, "load_kernels", lambda: None)
    monkeypatch.setattr(sparse, "MAX_VALUES_IN_MEMORY", 500)
    assert_same(list(linf_plugins.certify(net, x, eps=0.1)), list(expected))


def test_the_first_use_check_catches_a_kernel_that_is_off_by_one_bit():
    def wrong(corners, terms, bias):
        return [output.nextafter(output + 1) for output in sparse.reference_exact(corners, terms, bias)]

    with pytest.raises(FloatingPointError):
        sparse.check_exact(wrong, sparse.Case(torch.device("cpu"), (8, 19, 29), dtype=torch.int16))
