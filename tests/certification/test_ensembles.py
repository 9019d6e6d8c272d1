import copy
import itertools
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from helpers import CERTIFIABLE, assert_same, error_of, linf, scrambled
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import linf_plugins
from linf_plugins import UsageError, certified_radius, certify
from linf_plugins.certification import Interval, is_certifiable, propagate
from linf_plugins.certification.margins import margin_bounds
from linf_plugins.layers import DistanceHead, Ensemble, MeanShift, Normalize, Sequential

CORNERS = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=4))).reshape(16, 1, 2, 2)


def within(image, radius):
    return (image + radius * torch.cat([CORNERS, 2 * torch.rand(48, 1, 2, 2) - 1])).clamp(0, 1)


@given(
    seed=st.integers(0, 10_000),
    names=st.lists(st.sampled_from(CERTIFIABLE), min_size=1, max_size=4),
    eps=st.sampled_from([0, 1e-7, 1e-3, 0.1]),
    median=st.booleans(),
)
def test_nothing_reachable_escapes_a_bound_or_a_radius(seed, names, eps, median):
    torch.manual_seed(seed)
    model = Ensemble([scrambled(name, std=0.2 * n) for n, name in enumerate(names, 1)], median).eval()
    image = torch.rand(1, 1, 2, 2)
    box, logits, leader = Interval.around(image, eps), model(within(image, eps)), model(image).argmax(1)
    lower, upper = propagate(model, box)
    assert ((lower <= logits) & (logits <= upper)).all()
    assert (margin_bounds([model], box, leader) <= logits[:, leader].double() - logits.double()).all()
    for radius in (certify(model, image, leader, eps).radius, certified_radius(model, image, 1e-6)):
        assert (model(within(image, radius)).argmax(1) == leader).all()


@torch.no_grad()
def test_the_radius_allows_for_a_sum_that_swallows_a_member():
    """Beside 1e5, logits move in steps of 1/128, so the class changes before half the margin."""
    head, huge, cancelling = DistanceHead(1, 2), MeanShift(2), MeanShift(2)
    head.weight.copy_(torch.tensor([[1.0], [0.0]]))
    huge.running_mean.fill_(1e5)
    cancelling.running_mean.fill_(-1e5)
    model = Ensemble([Sequential(head, huge), head, Sequential(head, cancelling)]).eval()
    rows = torch.linspace(0, 0.5, 201)[:, None]
    for radius in (certify(model, rows, [1] * 201, 0).radius, certified_radius(model, rows, 1e-6)):
        assert radius.max() > 0.1 and torch.equal(model(rows + radius[:, None]).argmax(1), model(rows).argmax(1))


@pytest.mark.parametrize("name", ["linf_dist_tiny", "linf_dist_hybrid_tiny"])
def test_copies_of_one_net_prove_what_it_proves(name):
    net, images = scrambled(name), torch.rand(20, 1, 2, 2)
    alone, together = (certified_radius(model, images, 1e-5) for model in (net, Ensemble([net] * 3).eval()))
    assert alone.max() > 1e-3
    assert_same(together, alone, rtol=0, atol=1e-4)


def test_every_member_must_be_provable():
    net, images = scrambled("linf_dist_tiny"), torch.rand(1, 1, 2, 2)
    assert not is_certifiable(Ensemble([net, nn.Sequential(nn.Flatten(), nn.Linear(4, 3))]))
    model = Ensemble([scrambled("linf_dist_tiny"), net]).eval()
    net.blocks[0].train()
    with pytest.raises(UsageError, match="training mode"):
        certify(model, images, [0], 0.1)
    net.eval().head.register_forward_hook(lambda *_: None)
    with pytest.raises(UsageError, match="hooks"):
        certify(model, images, [0], 0.1)


@pytest.mark.parametrize("shape", [{}, {"in_features": 5}])
def test_it_is_saved_and_loaded_as_a_timm_model(shape):
    nets = [scrambled("linf_dist_tiny", std=0.3, **shape), scrambled("linf_sortnet_hybrid_tiny", keep=0.5, **shape)]
    inputs = torch.rand(4, *nets[0].input_shape)
    made = linf_plugins.ensemble(nets, "both")
    for model in (made, timm.create_model("local-dir:both", pretrained=True).eval()):
        assert_same(model(inputs), (nets[0](inputs) + nets[1](inputs)) / 2)
    assert linf_plugins.evaluate("both", (inputs, made(inputs).argmax(1)), eps=0)["certified"] == 100


def test_it_tells_timm_the_size_of_its_members_images():
    nets = [timm.create_model("linf_dist_tiny", width=8, in_chans=3, img_size=4) for _ in range(2)]
    assert timm.data.resolve_model_data_config(linf_plugins.ensemble(nets))["input_size"] == (3, 4, 4)


def test_the_command_makes_a_model_that_survives_an_audit(distance_run, vit_run, small_data, capsys):
    assert linf("ensemble", distance_run, distance_run, "--output both") == 0
    alone, both = linf_plugins.compare([distance_run, "both"], small_data, attacks=["pgd", "relaxed"], audit=True)
    assert (both["eps"], both["certified"], both["flops"]) == (0.1, alone["certified"], 2 * alone["flops"])
    assert "overwritten" in error_of(capsys, "ensemble", distance_run, distance_run, "--output both")
    assert "certifiable family" in error_of(capsys, "ensemble", distance_run, vit_run, "--output new")
    assert "different inputs" in error_of(capsys, "ensemble", distance_run, "linf_dist_tiny.e01_fmnist --output new")
    assert "cannot train" in error_of(capsys, "train --model local-dir:both --data-dir", small_data)
    assert not Path("new").exists()


def test_an_altered_member_is_not_saved_as_if_it_were_not():
    nets = [scrambled("linf_dist_tiny"), scrambled("linf_dist_tiny")]
    nets[1].pre_logits = nn.ReLU()
    with pytest.raises(UsageError, match="has been changed"):
        linf_plugins.ensemble(nets)


@pytest.mark.parametrize("count", range(1, 8))
def test_the_median_is_each_classs_and_keeps_nan(count):
    heads, rows = [DistanceHead(4, 3) for _ in range(count)], torch.rand(30, 4)
    model = Ensemble(heads, median=True)
    torch.testing.assert_close(model(rows), torch.stack([head(rows) for head in heads]).quantile(0.5, 0))
    heads[-1].bias.detach().fill_(torch.nan)
    assert model(rows).isnan().all()


@torch.no_grad()
def test_a_median_moves_as_fast_as_its_steepest_member():
    """The flat members lie far above and far below, so the steep one decides, and the class changes at 0.5."""
    head, above, below = DistanceHead(1, 2), MeanShift(2), MeanShift(2)
    head.weight.copy_(torch.tensor([[10.0], [0.0]]))
    above.running_mean.fill_(-100)
    below.running_mean.fill_(100)
    members = [Sequential(Normalize(0, 0.1, 1, True), head), Sequential(head, above), Sequential(head, below)]
    rows = torch.linspace(0, 0.4, 9)[:, None]
    radius = certify(Ensemble(members, median=True).eval(), rows, [1] * 9, 0).radius
    assert (radius < 0.5 - rows[:, 0]).all() and (radius > 0.499 - rows[:, 0]).all()


def test_a_majority_outvotes_a_member_whatever_their_levels():
    good, bad, images = scrambled("linf_dist_tiny"), scrambled("linf_dist_tiny"), torch.rand(40, 1, 2, 2)
    shifted = copy.deepcopy(good)
    with torch.no_grad():
        shifted.head.bias += 50
        bad.head.bias += 25  # between the two, where it would always be the median
    before, labels = shifted.head.bias.clone(), good(images).argmax(1)
    assert not torch.equal(bad(images).argmax(1), labels)
    linf_plugins.ensemble([good, bad, shifted], "three", median=True, data=(images, torch.arange(40) % 3))
    model = timm.create_model("local-dir:three", pretrained=True).eval()
    assert_same(certified_radius(model, images, 1e-5), certified_radius(good, images, 1e-5), rtol=0, atol=1e-4)
    assert torch.equal(model(images).argmax(1), labels) and torch.equal(shifted.head.bias, before)


def test_the_command_levels_a_median_on_the_runs_own_data(distance_run, small_data):
    assert linf("ensemble", *[distance_run] * 3, "--median --output three") == 0
    alone, three = linf_plugins.compare([distance_run, "three"], small_data, attacks=["pgd", "relaxed"], audit=True)
    assert three["certified"] == alone["certified"] > 0


@pytest.mark.parametrize(
    ("names", "settings", "cause"),
    [
        (["linf_dist_tiny"] * 2, {"median": True}, "three models or more"),
        (["linf_dist_tiny"] * 3, {"median": True}, "give --data-dir"),
        (["linf_dist_tiny"] * 3, {"data": "folder"}, "only a median needs data"),
        (["linf_dist_tiny"] * 2 + ["linf_dist_hybrid_tiny"], {"median": True}, "end in a distance layer"),
    ],
)
def test_a_median_that_cannot_be_made_is_refused(names, settings, cause):
    with pytest.raises(UsageError, match=cause):
        linf_plugins.ensemble([scrambled(name) for name in names], "new", **settings)
    assert not Path("new").exists()


@pytest.mark.slow
@pytest.mark.parametrize("median", [False, True])
def test_it_is_exported_bit_for_bit(median):
    nets, images = [scrambled("linf_dist_tiny") for _ in range(4)], torch.rand(50, 1, 2, 2)
    model = linf_plugins.ensemble(nets, median=median, data=(images, torch.arange(50) % 3) if median else None)
    assert linf_plugins.export(model, "net.onnx")["bit_exact"]
    (logits,) = onnxruntime.InferenceSession("net.onnx").run(None, {"images": images.numpy()})
    assert_same(torch.from_numpy(logits), model(images))
    assert not linf_plugins.export(Ensemble([model, scrambled("relu_mlp_tiny")]), "net.onnx", input_size=(1, 2, 2))[
        "bit_exact"
    ]
