"""A model that was changed after it was built is either refused, or proved as it now runs."""

import itertools

import pytest
import timm
import torch
from helpers import CERTIFIABLE, assert_same, scrambled
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.utils import parametrize, prune

from linf_plugins import UsageError, certified_radius, certify
from linf_plugins.certification import Interval, propagate
from linf_plugins.layers import ClassSubset, Dense, Distance, DistanceHead, MeanShift, Normalize, Sequential
from linf_plugins.models import ChainNet

CORNERS = torch.tensor(list(itertools.product((-1.0, 1.0), repeat=4))).reshape(16, 1, 2, 2)
IMAGE = torch.full((1, 1, 2, 2), 0.5)


def shift(features):
    layer = MeanShift(features)
    layer.running_mean.normal_(std=3)
    return layer


def twice(block):
    """One module in two places, which `children()` would list once."""
    block.append(block[-1])


SOUND = {
    "a shift before the head": lambda m: setattr(m, "pre_logits", Sequential(m.pre_logits, shift(m.head_hidden_size))),
    "a layer after the head": lambda m: setattr(m, "head", nn.Sequential(m.head, shift(3))),
    "a subset of classes": lambda m: setattr(m, "head", Sequential(m.head, ClassSubset([2, 0]))),
    "a layer run twice": lambda m: twice(m.blocks[0]),
    "a bare layer as a block": lambda m: m.blocks.append(shift(m.feature_info[-1]["num_chs"])),
    "torch's container": lambda m: setattr(m, "blocks", nn.Sequential(*(nn.Sequential(*b) for b in m.blocks))),
    "a negative scale": lambda m: m.normalize.scale.mul_(-3),
    "no normalisation": lambda m: setattr(m, "normalize", nn.Identity()),
    "a new head": lambda m: m.reset_classifier(2),
    "dropout and ReLU": lambda m: m.blocks[0].extend([nn.Dropout(), nn.ReLU(inplace=True)]),
    "a flag": lambda m: setattr(m.head, "keep", 0.5),
    "checkpointing": lambda m: m.set_grad_checkpointing(),
}


@pytest.mark.parametrize("change", SOUND)
@given(name=st.sampled_from(CERTIFIABLE), seed=st.integers(0, 9999))
@settings(max_examples=14)
@torch.no_grad()
def test_a_changed_list_of_layers_is_proved_as_it_runs(change, name, seed):
    torch.manual_seed(seed)
    SOUND[change](model := scrambled(name))
    image = torch.rand(1, 1, 2, 2)
    prediction = model.eval()(image).argmax(1)
    proof = certify(model, image, prediction, 0.01)
    assert proof.prediction == prediction
    for radius in (proof.radius, certified_radius(model, image, 1e-3)):
        assert (model((image + radius * CORNERS).clamp(0, 1)).argmax(1) == prediction).all()


def only_away_from_the_image(plain):
    """The logits at the image are right, so comparing them cannot be what refuses this."""
    return lambda x, *args, **kwargs: plain(x, *args, **kwargs) * (1 if len(x) == 1 else -1)


def replaced(owner, name):
    setattr(owner, name, only_away_from_the_image(getattr(owner, name)))


class Quantised(nn.Parameter):
    pass


UNPROVABLE = {
    "forward_features": lambda m: replaced(m, "forward_features"),
    "forward_head": lambda m: replaced(m, "forward_head"),
    "forward": lambda m: replaced(m.blocks[0], "forward"),
    "distances": lambda m: replaced(m.head, "distances"),
    "_call_impl": lambda m: replaced(m.head, "_call_impl"),
    "chain": lambda m: setattr(m, "chain", scrambled("linf_dist_tiny").chain),
    "compiled": lambda m: m.compile(backend="eager"),
    "been compiled": lambda m: m.blocks[1][0].compile(backend="eager"),
    "hooks": lambda m: prune.identity(m.head, "weight"),
    "Parametrized": lambda m: parametrize.register_parametrization(m.head, "weight", nn.Identity()),
    "Quantised": lambda m: setattr(m.head, "weight", Quantised(m.head.weight.data)),
}


@pytest.mark.parametrize("named", UNPROVABLE)
def test_a_changed_way_of_running_is_refused(named):
    UNPROVABLE[named](model := scrambled("linf_dist_tiny"))
    box = Interval.around(IMAGE, 0.1)
    for prove in (
        lambda: certify(model, IMAGE, [0], 0.1),
        lambda: certified_radius(model, IMAGE),
        lambda: propagate(model, box),
    ):
        with pytest.raises(UsageError, match=named):
            prove()


@pytest.mark.parametrize("register", [register_module_forward_hook, register_module_forward_pre_hook])
def test_hooks_on_all_modules_are_refused(register):
    with register(lambda *_: None), pytest.raises(UsageError, match="all modules"):
        certify(scrambled("linf_dist_tiny"), IMAGE, [0], 0.1)


@pytest.mark.parametrize(
    ("kind", "name"),
    [(ChainNet, "forward_features"), (MeanShift, "forward"), (Distance, "distances"), (Sequential, "forward")],
)
def test_a_patched_class_is_refused(kind, name, monkeypatch):
    plain = getattr(kind, name)
    monkeypatch.setattr(kind, name, lambda *args, **kwargs: plain(*args, **kwargs))
    with pytest.raises(UsageError, match=f"{name} has been replaced on its class"):
        certify(scrambled("linf_dist_tiny"), IMAGE, [0], 0.1)


@pytest.mark.parametrize("name", ["linf_dist_tiny", "relu_mlp_tiny"])
def test_logits_that_are_not_the_models_own_are_refused(name, monkeypatch):
    """The change is in a helper function, which no other check looks at."""
    from linf_plugins.models import chain_net

    run = chain_net.run_layers
    monkeypatch.setattr(chain_net, "run_layers", lambda *args: run(*args).nextafter(torch.tensor(9.0)))
    with pytest.raises(UsageError, match="its logits are not those"):
        certify(scrambled(name), torch.rand(8, 1, 2, 2), [0] * 8, 0.1)


def test_a_users_container_is_compared_with_its_layers_on_every_input(monkeypatch):
    from linf_plugins.models import containers

    class NegatesBrightInputs(nn.Sequential):
        def forward(self, x):
            return super().forward(x) * torch.where(x.flatten(1).amin(1, keepdim=True) == 1, -1, 1)

    container = containers.Container(iter, containers.methods_of(NegatesBrightInputs))
    monkeypatch.setitem(containers.CONTAINERS, NegatesBrightInputs, container)
    model = NegatesBrightInputs(scrambled("linf_dist_tiny")).eval()
    images = torch.rand(8, 1, 2, 2)
    certify(model, images, [0] * 8, 0.1)
    images[-1] = 1
    with pytest.raises(UsageError, match="its logits are not those"):
        certify(model, images, [0] * 8, 0.1)


def test_built_in_layers_run_once_on_the_whole_batch(monkeypatch):
    from linf_plugins.layers import distance

    model = scrambled("linf_dist_tiny")
    batch_sizes = []
    lp_distance = distance.lp_distance
    monkeypatch.setattr(
        distance, "lp_distance", lambda x, *a, **k: batch_sizes.append(len(x)) or lp_distance(x, *a, **k)
    )
    certify(model, torch.rand(8, 1, 2, 2), [0] * 8, 0.1)
    assert batch_sizes.count(8) == sum(isinstance(layer, Distance) for layer in model.modules())


@given(std=st.sampled_from([1 / 3e38, 1e-37, 1e-33]), pixel=st.floats(0, 1, width=32), seed=st.integers(0, 99))
@torch.no_grad()
def test_nothing_is_proved_where_values_could_overflow(std, pixel, seed):
    model = timm.create_model("linf_dist_tiny", depth=1, img_size=1, num_classes=2, mean=seed / 99, std=std).eval()
    model.head.weight.copy_(torch.tensor([[3e38], [-3e38]]))
    image = torch.full((1, 1, 1, 1), pixel)
    proof = certify(model, image, model(image).argmax(1), 0.25)
    assert not proof.certified and proof.radius == 0 == certified_radius(model, image, 0.1)


@torch.no_grad()
def test_an_overflow_that_only_a_neighbour_meets_is_allowed_for():
    net = Sequential(Normalize(0, 1e-29, 1, rows=True), DistanceHead(1, 2)).eval()
    net[1].weight.copy_(torch.tensor([[0.0], [8e29]]))
    assert 3.9 < certify(net, torch.zeros(1, 1), [0], 0, domain=None).radius < 4
    net[1].weight[1] = 1.2e30  # the margin grows, but the room below 2^100 shrinks
    assert 0 < certify(net, torch.zeros(1, 1), [0], 0, domain=None).radius < 1


def test_a_first_layer_that_works_in_place_changes_neither_the_rows_nor_the_proof():
    rows, head = torch.randn(20, 4), Dense(4, 3)
    kept, labels = rows.clone(), head(rows.relu()).argmax(1)
    proofs = [certify(Sequential(nn.ReLU(inplace), head).eval(), rows, labels, 0.1, None) for inplace in (True, False)]
    assert_same((rows, proofs[0]), (kept, proofs[1]))
