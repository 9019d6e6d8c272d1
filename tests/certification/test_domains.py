"""Users' own networks: rows, other domains, a radius for each feature, and pooling."""

import itertools

import pytest
import timm
import torch
from helpers import CONNECTED, assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models import save_for_hf
from torch import nn

from linf_plugins import UsageError, certified_radius, certify
from linf_plugins.certification import Interval, propagate
from linf_plugins.layers import Dense, Distance, DistanceConv, DistanceHead, MeanShift, Sequential

SIGNS = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=4)))


@torch.no_grad()
def nearest_centre(*centres):
    net = Sequential(DistanceHead(len(centres[0]), len(centres))).eval()
    net[0].weight.copy_(torch.tensor(centres))
    return net


@given(name=st.sampled_from(CONNECTED), size=st.sampled_from([1e-3, 1, 50, 1e6]), seed=st.integers(0, 999))
@settings(max_examples=30)
@torch.no_grad()
def test_rows_of_any_size_hold_at_the_edge_of_their_radius(name, size, seed):
    torch.manual_seed(seed)
    model = timm.create_model(name, in_features=4, width=8, num_classes=3, mean=3 * size, std=size).eval()
    row = size * (3 + torch.randn(1, 4))
    label = model(row).argmax(1)
    proof = certify(model, row, label, 0.01 * size, domain=None)
    for radius in (proof.radius, certified_radius(model, row, 1e-5, domain=None)):
        assert (model(row + radius * SIGNS).argmax(1) == label).all()


@pytest.mark.parametrize("offset", [0.0, -300.0, 1e5])
def test_without_a_domain_the_radius_is_the_true_one_and_may_pass_one(offset):
    net, rows = nearest_centre([offset], [offset + 40]), offset + 21 + 18 * torch.rand(500, 1)
    for radius in (certify(net, rows, [1] * 500, 0, domain=None).radius, certified_radius(net, rows, domain=None)):
        assert (net(rows - radius[:, None]).argmax(1) == 1).all()
        assert (radius > rows[:, 0] - offset - 20 - 0.05).all()


def test_the_domain_clips_the_box():
    net, row = nearest_centre([-2.0], [-8.0]), torch.tensor([[-4.0]])
    assert not certify(net, row, [0], 1.5, domain=None).certified
    assert certify(net, row, [0], 1.5, domain=(-4.5, 0)).certified
    assert certify(net, row, [0], 1.5, domain=(-4.5, torch.inf)).certified


def test_each_feature_has_its_own_radius_and_domain():
    net, row = nearest_centre([0.0, 0.0], [10.0, 0.0]), torch.tensor([[1.0, 0.0]])
    radii = [(3.9, 0), (4.1, 0), (0, 8.9), (0, 9.1), (2, 6.9), (2, 7.1)]
    assert [bool(certify(net, row, [0], eps, domain=None).certified) for eps in radii] == [True, False] * 3
    assert certify(net, row, [0], (5, 8), domain=([0, -1], [2, 1])).radius == 5


def test_each_channel_has_its_own_radius():
    model, images = timm.create_model("linf_dist_tiny", in_chans=3, img_size=3, width=8).eval(), torch.rand(40, 3, 3, 3)
    labels = model(images).argmax(1)
    eps = float(certified_radius(model, images).median())
    counts = [
        certify(model, images, labels, e).certified.sum() for e in (eps, torch.tensor([eps, 0, 0])[:, None, None])
    ]
    assert counts[0] < counts[1]
    with pytest.raises(UsageError, match=r"shape of one input, \(3, 3, 3\)"):
        certify(model, images, labels, [eps, 0, 0])  # channels, or columns?


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        ([[2.0]], {"domain": (0, 1)}, "domain=None"),
        ([[torch.nan]], {"domain": None}, "finite"),
        ([[2.0]], {"domain": (3, 1)}, "lowest and then the highest"),
        ([[2.0]], {"domain": 3}, "domain must be"),
        ([[2.0]], {"domain": None, "eps": -1}, "not negative"),
        ([[2.0]], {"domain": None, "eps": [1, 2]}, "shape of one input"),
        ([2.0], {"domain": None}, "batch, features"),
    ],
)
def test_bad_rows_are_refused(rows, keywords, message):
    with pytest.raises(UsageError, match=message):
        certify(nearest_centre([0.0], [1.0]), torch.tensor(rows), [0], **{"eps": 0.1} | keywords)


def test_a_refusal_names_the_layer_to_use():
    with pytest.raises(UsageError, match=r"Linear.*use linf_plugins\.layers\.Dense"):
        certify(Sequential(nn.Linear(2, 2)).eval(), torch.rand(1, 2), [0], 0.1)


@pytest.mark.parametrize("pool", [nn.MaxPool2d(2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1)], ids=str)
@given(seed=st.integers(0, 999), head=st.sampled_from([Dense, DistanceHead]))
@settings(max_examples=12)
@torch.no_grad()
def test_a_net_with_pooling_and_dropout_holds_at_its_radius(pool, seed, head):
    torch.manual_seed(seed)
    layers = DistanceConv(1, 5, 3, padding=1, diagonal=0), MeanShift(5), pool, nn.Flatten(), nn.Dropout(), head(5, 3)
    net, image = Sequential(*layers).eval(), torch.rand(1, 1, 2, 2)
    label, radius = net(image).argmax(1), certified_radius(net, image, 1e-7)
    assert radius > 0 and (net((image + radius * SIGNS.view(16, 1, 2, 2)).clamp(0, 1)).argmax(1) == label).all()


@given(seed=st.integers(0, 999))
def test_an_averages_bound_covers_cancellation(seed):
    torch.manual_seed(seed)
    half = 1e6 * torch.randn(4, 3, 7, 7)
    x, pool = torch.cat([half, torch.randn_like(half) - half], 3), nn.AdaptiveAvgPool2d(1).eval()
    lower, upper = propagate(pool, Interval(x, x))
    for computed in (pool(x), pool(x.flip(3)), pool(x.contiguous(memory_format=torch.channels_last))):
        assert ((lower <= computed) & (computed <= upper)).all()


def test_sequential_relaxes_every_layer_that_it_can():
    first, head, rows = Distance(4, 6), DistanceHead(6, 2), torch.rand(3, 4)
    expected = head(first(rows, p=4).relu(), p=4)
    assert_same(Sequential(nn.Sequential(first, nn.ReLU()), Sequential(head))(rows, p=4), expected)
    assert not torch.equal(Sequential(first, nn.ReLU(), head)(rows), expected)


def test_a_model_of_rows_is_saved_and_loaded(tmp_path):
    model, rows = timm.create_model("linf_dist_tiny", in_features=3, width=8, mean=[1, 2, 3]).eval(), torch.randn(5, 3)
    save_for_hf(model, tmp_path, safe_serialization=True)
    assert_same(timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()(rows), model(rows))
    with pytest.raises(UsageError, match="fully connected"):
        timm.create_model("linf_dist_conv_tiny", in_features=3)
