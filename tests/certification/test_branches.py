"""`Residual` and `Concat`: proofs, training, tracing and export."""

import itertools

import pytest
import torch
from helpers import assert_same, toy_tensors
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import linf_plugins
from linf_plugins import CertifiedTask, UsageError, certified_radius, certify
from linf_plugins.certification import Interval, propagate
from linf_plugins.layers import (
    Concat,
    Dense,
    Distance,
    DistanceConv,
    DistanceHead,
    MeanShift,
    Normalize,
    Residual,
    Sequential,
    SortedDistance,
)

CORNERS = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=4)))
LEAVES = [
    lambda: Sequential(Distance(4, 4), MeanShift(4)),
    lambda: SortedDistance(4, 4, keep=0.6),
    lambda: Normalize(0.5, 0.1, 4, rows=True),
    lambda: Sequential(Dense(4, 4), nn.Tanh()),
    lambda: nn.ReLU(inplace=True),
    nn.Identity,
]
blocks = st.recursive(
    st.sampled_from(LEAVES).map(lambda make: make()),
    lambda inner: (
        inner.map(Residual)
        | st.tuples(inner, inner).map(lambda pair: Sequential(*pair))
        | st.tuples(inner, inner).map(lambda pair: Sequential(Concat(*pair), Distance(8, 4)))
    ),
    max_leaves=4,
)


def within(row, radius):
    return (row + radius * torch.cat([CORNERS, 2 * torch.rand(48, 4) - 1])).clamp(0, 1)


@given(block=blocks, seed=st.integers(0, 10_000), eps=st.sampled_from([0, 1e-7, 1e-3, 0.1]))
@settings(max_examples=80)
@torch.no_grad()
def test_no_corner_escapes_a_bound_or_a_radius(block, seed, eps):
    torch.manual_seed(seed)
    model, row = Sequential(Residual(block), DistanceHead(4, 3)).eval(), torch.rand(1, 4)
    for key, tensor in model.state_dict().items():
        if not key.endswith("scale"):
            tensor.normal_()
    logits, leader = model(within(row, eps)), model(row.clone()).argmax(1)
    lower, upper = propagate(model, Interval.around(row, eps))
    assert ((lower <= logits) & (logits <= upper)).all()
    for radius in (certify(model, row, leader, eps).radius, certified_radius(model, row, 1e-7)):
        assert (model(within(row, radius)).argmax(1) == leader).all()


@pytest.mark.parametrize(
    ("branches", "centres", "gain"),
    [
        (Residual(Normalize(0, 0.2, 1, rows=True)), [[-1.0], [4.0]], 3),
        (Concat(nn.Identity(), Normalize(0, 0.2, 1, rows=True)), [[0.5, -1.0], [0.5, 6.0]], 5),
    ],
)
@torch.no_grad()
def test_the_radius_is_the_true_one_where_only_rounding_is_in_doubt(branches, centres, gain):
    """The classes meet at 0.5, and every step of the input moves the margin by all that the gain allows."""
    model = Sequential(branches, head := DistanceHead(len(centres[0]), 2)).eval()
    head.weight.copy_(torch.tensor(centres))
    rows = 0.51 + 0.4 * torch.rand(2000, 1)
    radius = certify(model, rows, [1] * 2000, 0).radius[:, None]
    assert (model(rows - radius).argmax(1) == 1).all() and (radius > rows - 0.5 - 1e-5).all()
    assert CertifiedTask(model, 0.1, 1).bounds.gain == pytest.approx(gain)


@torch.no_grad()
def test_the_radius_allows_for_a_block_that_swallows_its_input():
    """Beside 1e5, sums move in steps of 1/128."""
    huge, back, head = MeanShift(1), MeanShift(1), DistanceHead(1, 2)
    huge.running_mean.fill_(-2e5), back.running_mean.fill_(1e5), head.weight.copy_(torch.tensor([[1.0], [0.0]]))
    model, rows = Sequential(Residual(huge), back, head).eval(), torch.linspace(0, 0.5, 201)[:, None]
    for radius in (certify(model, rows, [1] * 201, 0).radius, certified_radius(model, rows, 1e-6)):
        assert radius.max() > 0.1 and torch.equal(model(rows + radius[:, None]).argmax(1), model(rows).argmax(1))


def lipschitz_net():
    stem = Concat(Sequential(DistanceConv(1, 4, 3, padding=1, diagonal=-3), MeanShift(4)), nn.Identity())
    block = Residual(Sequential(Distance(80, 80, -3), MeanShift(80)))
    return Sequential(Normalize(0.5, 0.2, 1), stem, nn.MaxPool2d(2), nn.Flatten(), block, DistanceHead(80, 3))


def relu_net():
    block = Residual(Sequential(Dense(32, 32, 0.1), nn.ReLU()))
    return Sequential(nn.Flatten(), Concat(Dense(64, 16, 0.1), Dense(64, 16, 0.1)), nn.ReLU(), block, Dense(32, 3))


@pytest.mark.parametrize(
    ("net", "options"),
    [(lipschitz_net, {"relaxation": "lp"}), (lipschitz_net, {"relaxation": "lse"}), (relu_net, {"loss": "crown-ibp"})],
)
@pytest.mark.slow
def test_it_trains_and_no_attack_breaks_a_certificate(net, options):
    test = toy_tensors(45, seed=1)
    run = linf_plugins.train(net(), toy_tensors(), test, eps=0.02, epochs=12, batch_size=16, attacks=[], **options)
    assert run.results["certified"] > 80
    edge = float(certified_radius(run.model, test[0]).median())
    assert 30 < linf_plugins.evaluate(run.model, test, eps=edge, audit=True)["certified"] < 70


def test_the_relaxation_reaches_a_branch():
    block, rows = Distance(4, 4), torch.rand(3, 4)
    assert_same(Residual(block)(rows, p=8), (rows + block(rows, p=8)) / 2)
    assert_same(Concat(block, nn.ReLU())(rows, temperature=2), torch.cat([block(rows, temperature=2), rows], 1))


def test_it_is_traced_and_made_plain_bit_for_bit():
    model, images = lipschitz_net().eval(), toy_tensors(5)[0]
    for copy in (linf_plugins.to_plain_torch(model), torch.fx.symbolic_trace(model)):
        assert_same(copy(images), model(images))


@pytest.mark.slow
def test_it_is_exported_bit_for_bit():
    assert linf_plugins.export(lipschitz_net(), "net.onnx", input_size=(1, 8, 8))["bit_exact"]


def test_what_cannot_work_is_named():
    rows = torch.rand(2, 4)
    for call, message in (
        (lambda: Residual(Distance(4, 1))(rows), "agree in shape"),
        (lambda: Concat(nn.Identity(), nn.MaxPool2d(2))(torch.rand(1, 1, 4, 4)), "only in their channels"),
        (lambda: certify(Residual(nn.Linear(4, 4)).eval(), rows, [0, 1], 0.1), "Linear"),
        (lambda: CertifiedTask(Sequential(Residual(Dense(4, 4)), Residual(Distance(4, 4))), 0.1, 1), "a Distance has"),
    ):
        with pytest.raises(UsageError, match=message):
            call()
