import itertools
import math

import pytest
import timm
import torch
from helpers import CERTIFIABLE, assert_same, scrambled
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.layers import DropPath
from torch import nn

from linf_plugins import certified_radius, certify, with_normalization
from linf_plugins.certification import Interval, propagate
from linf_plugins.certification.margins import margin_bounds
from linf_plugins.certification.propagation import certifiable_layers
from linf_plugins.certification.rules import RULES
from linf_plugins.extend import check_layer
from linf_plugins.layers import (
    ClassSubset,
    Concat,
    Dense,
    DenseConv,
    Distance,
    DistanceConv,
    DistanceHead,
    Ensemble,
    GroupSort,
    MeanShift,
    Normalize,
    Pool,
    Residual,
    SortedDistance,
    SortedDistanceHead,
    SparseDistance,
    SparseDistanceHead,
    Standardize,
    UnitDense,
)

each_family = pytest.mark.parametrize("name", CERTIFIABLE)
CORNERS = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=4))).reshape(16, 1, 2, 2)
each_device = pytest.mark.parametrize("device", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
seeds = st.integers(0, 10_000)


def within(image, radius):
    """Every corner of the ball, as an attack would round it, and points inside, where |x − w| is smallest."""
    return (image + radius * torch.cat([CORNERS, 2 * torch.rand(48, 1, 2, 2) - 1]).to(image)).clamp(0, 1)


@each_device
@each_family
@given(seed=seeds, eps=st.sampled_from([0, 1e-7, 1e-3, 0.1, 1]))
def test_bounds_contain_every_reachable_logit_and_margin(device, name, seed, eps):
    torch.manual_seed(seed)
    model, image, leader = scrambled(name, mean=0.3, std=0.3), torch.rand(1, 1, 2, 2), torch.tensor([1])
    model, image, leader = model.to(device), image.to(device), leader.to(device)
    box, logits = Interval.around(image, eps), model(within(image, eps))
    lower, upper = propagate(model, box)
    assert ((lower <= logits) & (logits <= upper)).all()
    assert (margin_bounds(certifiable_layers(model), box, leader) <= logits[:, 1:2].double() - logits.double()).all()


@each_family
def test_a_point_has_tight_bounds(name):
    model, images = scrambled(name), torch.rand(5, 1, 2, 2)
    slack = 0 if name in ("linf_dist_tiny", "linf_dist_conv_tiny") else 1e-4
    for bound in propagate(model, Interval.around(images, 0)):
        assert_same(bound, model(images), rtol=0, atol=slack)


LAYERS = [ClassSubset([2, 0]), Dense(4, 3), Distance(4, 1), DistanceHead(4, 1), GroupSort(), MeanShift(4)]
LAYERS += [
    SortedDistance(4, 1, keep=0.6),
    SortedDistanceHead(4, 1, keep=0.6),
    DistanceConv(1, 1, (2, 2)),
    DenseConv(1, 2, (2, 3), padding=1),
    Standardize(4),
]
LAYERS += [Normalize(0.2, 0.3, 1), UnitDense(4, 3), nn.Flatten(), nn.ReLU(), nn.Tanh()]
LAYERS += [nn.Dropout(), nn.Dropout1d(), nn.Dropout2d(), DropPath(0.5), nn.Unflatten(1, (2, 2))]
POOLS = [nn.MaxPool1d(2), nn.AdaptiveMaxPool1d(3), nn.AvgPool1d(3, 1, 1), nn.AdaptiveAvgPool1d(1)]
POOLS += [nn.MaxPool2d(2, padding=1), nn.AdaptiveMaxPool2d(1), nn.AvgPool2d(2, 1, 1), nn.AdaptiveAvgPool2d(1)]
POOLS += [Pool("max", (2, 1), 1), Pool("min", (1, 2), 1), Pool("mean", 2, 2)]
LAYERS += [*POOLS, Ensemble([MeanShift(4), nn.ReLU(), MeanShift(4)])]
LAYERS += [Ensemble([MeanShift(4), nn.ReLU(), MeanShift(4), nn.Tanh()], median=True)]
LAYERS += [SparseDistance(4, 1, terms=2), SparseDistanceHead(4, 1, terms=2)]
LAYERS += [Residual(MeanShift(4)), Concat(nn.ReLU(), MeanShift(4))]


def test_every_rule_is_tested():
    built_in = {kind for kind in RULES if kind.__module__.startswith(("linf_plugins", "torch", "timm"))}
    assert {type(layer) for layer in LAYERS} == built_in - {type(timm.create_model("linf_ensemble", width=2))}


each_layer = pytest.mark.parametrize("layer", LAYERS, ids=lambda layer: type(layer).__name__)


def input_shape(layer):
    name = type(layer).__name__
    if name.endswith(("2d", "Conv", "Normalize", "Pool")):
        return (1, 2, 2)
    return (1, 4) if name.endswith("1d") else (4,)


def scramble(layer):
    for key, tensor in layer.eval().state_dict().items():
        if key == "running_var":
            tensor.uniform_(0.5, 3)
        elif tensor.is_floating_point():
            tensor.normal_()


@each_layer
def test_each_layer_passes_check_layer(layer):
    scramble(layer)
    check_layer(layer, torch.rand(32, *input_shape(layer)))


@each_layer
@torch.no_grad()
def test_each_interval_bound_is_attained(layer):
    scramble(layer)
    centre = torch.randn(1, 4)
    box, points = Interval(centre - 0.3, centre + 0.3), centre + 0.3 * CORNERS.flatten(1)
    if isinstance(layer, Distance):
        points = torch.cat([points, layer.weight.clamp(*box)])
    elif isinstance(layer, SparseDistance):  # with its two terms on different inputs, the bounds lie at corners
        layer.indices.copy_(torch.tensor([0, 2]))
    shape = input_shape(layer)
    box, points = Interval(*(end.reshape(1, *shape) for end in box)), points.reshape(-1, *shape)
    outputs = layer(points).reshape(len(points), -1)
    lower, upper = (bound.flatten() for bound in propagate(layer, box))
    assert (lower <= outputs).all() and (outputs <= upper).all()
    assert_same(
        (lower, upper), tuple(outputs.aminmax(dim=0)), rtol=0, atol=1e-5 if getattr(layer, "keep", 1) < 1 else 3e-6
    )


@each_device
@each_family
@given(seed=seeds)
@settings(max_examples=20)
def test_no_point_at_the_edge_of_a_claimed_radius_changes_the_prediction(device, name, seed):
    torch.manual_seed(seed)
    model, image = scrambled(name, std=0.3).to(device), torch.rand(1, 1, 2, 2).to(device)
    prediction = model(image).argmax(1)
    for radius in (certify(model, image, prediction, 0.01, domain=(0, 1)).radius, certified_radius(model, image, 1e-8)):
        assert (model(within(image, radius)).argmax(1) == prediction).all()


@given(seed=seeds)
def test_a_net_with_batch_norm_is_proved_by_intervals_alone(seed):
    torch.manual_seed(seed)
    model, image = scrambled("linf_dist_tiny", centring="batch-norm"), torch.rand(1, 1, 2, 2)
    prediction = model(image).argmax(1)
    assert certify(model, image, prediction, 0, domain=(0, 1)).radius == 0
    assert (model(within(image, certified_radius(model, image, 1e-8, domain=(0, 1)))).argmax(1) == prediction).all()


def test_sortnet_holds_at_a_radius_that_is_the_true_one():
    """Every feature lies between the two centres, so every term moves with the image, and only rounding is in doubt."""
    model = timm.create_model("linf_sortnet_tiny", depth=2, width=12, img_size=1, num_classes=2, keep=0.3).eval()
    with torch.no_grad():
        model.blocks[0][0].weight.uniform_(-9, -3)
        ends = model.forward_features(torch.tensor([0.0, 1.0]).reshape(2, 1, 1, 1))
        model.head.weight.copy_(ends + torch.tensor([[-1.0], [1.0]]) * torch.rand(12))
    images = 0.55 + 0.4 * torch.rand(2000, 1, 1, 1)
    for radius in (certify(model, images, [1] * 2000, 0, domain=(0, 1)).radius, certified_radius(model, images, 1e-8)):
        assert (model(images - radius.view_as(images)).argmax(1) == 1).all()
        assert (radius > images.flatten() - 0.5 - 1e-4).all()


@torch.no_grad()
def two_centres(first, second, std, bias=0.0):
    """The nearer centre wins, so half the margin is the true radius, and rounding decides what happens at it."""
    model = timm.create_model("linf_dist_tiny", depth=1, img_size=1, num_classes=2, mean=0, std=std).eval()
    model.head.weight.copy_(torch.tensor([[first], [second]]) / std)
    model.head.bias.fill_(bias)
    return model


@each_device
def test_rounding_breaks_half_the_margin_but_not_the_proof(device):
    naive_failures = 0
    for std, bias in itertools.product((0.25, 0.3081, 1.7), (0, 3, 1000)):
        model, images = two_centres(0.0, 1.0, std, bias), 0.55 + 0.4 * torch.rand(2000, 1, 1, 1)
        model, images = model.to(device), images.to(device)
        ones, logits = torch.ones(2000, dtype=torch.long), model(images)
        half_margin = ((logits[:, 1] - logits[:, 0]) / 2 * std).view_as(images)
        naive_failures += (model(images - half_margin).argmax(1) != 1).sum()
        for radius in (certify(model, images, ones, 0, domain=(0, 1)).radius, certified_radius(model, images, 1e-8)):
            assert (model(images - radius.view_as(images)).argmax(1) == 1).all()
            assert (radius > images.flatten() - 0.5 - 1e-3).all()
    assert naive_failures > 1000


def test_certified_at_the_very_edge_is_never_wrong():
    model, eps = two_centres(0.0, 1.0, 0.3081, bias=3), 0.1
    images = (0.6 + 2**-24 * torch.arange(-50, 50)).reshape(-1, 1, 1, 1)
    proof = certify(model, images, torch.ones(100, dtype=torch.long), eps, domain=(0, 1))
    assert 30 < proof.certified.sum() < 50
    assert (model(images - eps).argmax(1)[proof.certified] == 1).all()
    assert (proof.radius[proof.certified].double() >= eps).all()


def test_radius_is_half_the_margin_in_pixel_units():
    model, image = two_centres(0.0, 1.0, std=0.25), torch.full((1, 1, 1, 1), 0.475)  # the margin is 0.2
    proof = certify(model, image, torch.tensor([0]), 0.1, domain=(0, 1))
    assert 0.02499 < proof.radius < 0.025 and not proof.certified


def test_intervals_raise_the_radius_to_eps():
    model, image = two_centres(0.6, -0.8, std=1), torch.full((1, 1, 1, 1), 0.05)  # no pixel lies below 0
    assert certify(model, image, torch.tensor([0]), 0, domain=(0, 1)).radius < 0.15
    assert certify(model, image, torch.tensor([0]), 0.5, domain=(0, 1)).radius == 0.5


def test_wrong_tied_and_nan_predictions_are_not_certified():
    model = two_centres(0.0, 1.0, std=1)
    images = torch.tensor([0.1, 0.1, 0.5]).reshape(3, 1, 1, 1)
    proof = certify(model, images, torch.tensor([0, 1, 0]), 0, domain=(0, 1))
    assert proof.certified.tolist() == [True, False, False] and proof.radius[1] > 0.39 and proof.radius[2] == 0
    model.head.weight.data[1] = math.nan
    for label in (0, 1):
        proof = certify(model, images, torch.full((3,), label), 0, domain=(0, 1))
        assert not proof.certified.any() and not proof.radius.any()


@given(eps=st.floats(0, 1), seed=seeds)
def test_the_box_holds_what_float32_attacks_reach(eps, seed):
    images = torch.rand(50, 1, 1, 1, generator=torch.Generator().manual_seed(seed)) ** 4
    lower, upper = Interval.around(images, eps)
    for reach in (images, images.double()):
        assert (lower <= (reach - eps).clamp(0, 1)).all() and ((reach + eps).clamp(0, 1) <= upper).all()
    assert (upper - lower).max() <= 2 * eps + 1e-6


@each_device
@each_family
def test_autocast_low_precision_products_and_inference_mode_change_no_proof(device, name):
    model, images = scrambled(name).to(device), torch.rand(30, 1, 2, 2, device=device)
    labels = model(images).argmax(1)
    plain = certify(model, images, labels, 0.002, domain=(0, 1))
    assert plain.certified.any()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device), torch.inference_mode():
            assert_same(certify(with_normalization(model), images, labels, 0.002, domain=(0, 1)), plain)
    finally:
        torch.set_float32_matmul_precision("highest")


@each_family
def test_a_subset_of_classes_and_an_empty_batch(name):
    model, images = nn.Sequential(scrambled(name), ClassSubset([2, 1])).eval(), torch.rand(8, 1, 2, 2)
    prediction, radius = model(images).argmax(1), certified_radius(model, images, domain=(0, 1))
    assert radius.all()
    assert all(
        (model(within(*pair)).argmax(1) == label).all() for *pair, label in zip(images, radius, prediction, strict=True)
    )
    assert certify(model, images[:0], prediction[:0], 0.1, domain=(0, 1)).radius.shape == (0,)


class Doubled(MeanShift):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.train(), "training mode"),
        (lambda model: model.blocks[0][1].train(), "training mode"),
        (lambda model: model.blocks[0].append(nn.GELU().eval()), "GELU"),
        (lambda model: model.blocks[0].append(Doubled(8).eval()), "Doubled"),
        (lambda model: setattr(model, "__class__", type("Subclass", (type(model),), {})), "Subclass"),
        (lambda model: model.head.register_forward_hook(lambda *_: None), "hooks"),
        (lambda model: model.blocks[0].register_forward_hook(lambda *_: None), "hooks"),
        (lambda model: model.half(), "float16"),
    ],
)
def test_models_without_a_proof_are_refused(change, message):
    change(model := scrambled("linf_dist_tiny"))
    with pytest.raises(ValueError, match=message):
        certify(model, torch.rand(1, 1, 2, 2), torch.tensor([0]), 0.1, domain=(0, 1))


@pytest.mark.parametrize(
    ("images", "labels", "eps", "message"),
    [
        (4 * CORNERS - 2, [0] * 16, 0.1, r"\[0, 1\]"),
        (255 * CORNERS.abs(), [0] * 16, 0.1, r"\[0, 1\]"),
        (CORNERS.abs().byte(), [0] * 16, 0.1, r"\[0, 1\]"),
        (CORNERS * math.nan, [0] * 16, 0.1, r"\[0, 1\]"),
        (CORNERS.abs().reshape(16, 1, 1, 4), [0] * 16, 0.1, "shape"),
        (CORNERS.abs(), [0], 0.1, "each of 16 images"),
        (CORNERS.abs(), [3] * 16, 0.1, "0 to 2"),
        (CORNERS.abs(), [0] * 16, 8, "8 / 255"),
        (CORNERS.abs(), [0] * 16, math.nan, "eps"),
    ],
)
def test_bad_input_is_refused(images, labels, eps, message):
    with pytest.raises(ValueError, match=message):
        certify(scrambled("linf_dist_tiny"), images, labels, eps, domain=(0, 1))


def test_a_proof_takes_only_so_many_images_at_a_time(monkeypatch):
    model, images = scrambled("linf_dist_conv_tiny", img_size=32, width=1, head_width=2), torch.rand(100, 1, 32, 32)
    sizes, unfold = [], nn.functional.unfold
    monkeypatch.setattr(nn.functional, "unfold", lambda x, *a, **k: sizes.append(len(x)) or unfold(x, *a, **k))
    proof = certify(model, images, [0] * 100, 0.01, domain=(0, 1))
    assert max(sizes) == 32
    assert_same([part[-3:] for part in proof], list(certify(model, images[-3:], [0] * 3, 0.01, domain=(0, 1))))
