"""`certify` takes its defaults from the model, and accepts the same forms of input as `evaluate`."""

from types import MethodType

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import assert_same, scrambled
from torch import nn

from linf_plugins import CertifiedTask, UsageError, certified_radius, certify, evaluate, load_model, train
from linf_plugins.layers import DistanceHead, Sequential
from linf_plugins.layers.branches import median_of

NAME = "linf_dist_tiny.e01_fmnist"


def classifier_with_a_boundary_below_zero(**training):
    """Class 0 holds for every x above -0.4, so from 0.05 a change of 0.5 flips it, but only outside [0, 1]."""
    model = Sequential(DistanceHead(1, 2))
    model[0].weight.data = torch.tensor([[0.6], [-1.4]])
    if training:
        CertifiedTask(model, steps=1, relaxation="none", **training).finish([torch.zeros(2, 1)])
    return model.eval()


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: nn.Sequential(model).eval()])
@pytest.mark.parametrize("training", [{"eps": 0.5, "domain": None}, {"eps": 0.5, "domain": (-2, 2)}, {}])
def test_the_proof_covers_the_domain_of_the_model(wrap, training):
    model = wrap(classifier_with_a_boundary_below_zero(**training))
    inputs = torch.tensor([[0.05]])
    assert model(inputs - 0.5).argmax() == 1
    assert not certify(model, inputs, [0], eps=0.5).certified
    assert certified_radius(model, inputs).item() == pytest.approx(0.45, abs=1e-3)
    assert certify(model, inputs, [0], eps=0.5, domain=(0, 1)).certified


def test_a_model_trained_within_the_unit_range_is_proved_within_it():
    model = classifier_with_a_boundary_below_zero(eps=0.5)
    proof = certify(model, torch.tensor([[0.05]]))
    assert proof.certified
    assert proof.radius == 0.5


def test_without_labels_the_prediction_itself_is_certified():
    model = scrambled("linf_dist_tiny")
    images = torch.rand(50, 1, 2, 2)
    eps = float(certified_radius(model, images).median())
    proof = certify(model, images, eps=eps)
    assert 0 < proof.certified.sum() < 50
    assert_same(proof, certify(model, images, model(images).argmax(1), eps))


def test_a_model_that_records_no_radius_needs_one():
    with pytest.raises(UsageError, match="pass eps"):
        certify(classifier_with_a_boundary_below_zero(), torch.rand(1, 1))


def test_names_arrays_and_reversed_labels_are_accepted():
    model = timm.create_model(NAME, pretrained=True).eval()
    images = torch.rand(4, 1, 28, 28)
    labels = model(images).argmax(1)
    expected = certify(model, images.flip(0), labels.flip(0), eps=0.1)
    assert_same(certify(NAME, images.numpy()[::-1], labels.numpy()[::-1]), expected)


def test_class_names_are_refused_as_labels():
    with pytest.raises(UsageError, match="labels must be numbers"):
        certify(NAME, torch.rand(2, 1, 28, 28), ["Coat", "Bag"])


def test_integer_pixels_are_read_as_in_evaluate():
    pixels = torch.randint(256, (4, 28, 28), dtype=torch.uint8)
    expected = certify(NAME, pixels[:, None] / 255)
    assert_same(certify(NAME, pixels.numpy()), expected)
    assert_same(certify(NAME, pixels.numpy()[..., None]), expected)


def test_the_columns_of_a_table_are_matched_by_name():
    table = pd.DataFrame(
        {"a": np.linspace(0, 9, 64), "b": np.linspace(50, 20, 64), "label": ["no"] * 32 + ["yes"] * 32}
    )
    model = train("linf_dist_tiny", table, domain=None, epochs=1, model_kwargs={"width": 8}, attacks=[]).model
    expected = certify(model, torch.tensor(table[["a", "b"]].to_numpy()))
    assert_same(certify(model, table[["label", "b", "a"]]), expected)
    with pytest.raises(UsageError, match="column named 'b'"):
        certify(model, table[["a"]])

    reordered = table[["b", "a"]]
    expected = certify(model, table, eps=[0.01, 9.0])
    assert not torch.equal(expected.certified, certify(model, table, eps=[9.0, 0.01]).certified)
    assert_same(certify(model, reordered, eps=pd.Series({"b": 9.0, "a": 0.01})), expected)
    for ambiguous in ({"eps": [9.0, 0.01]}, {"domain": ([20, 0], [50, 9])}):
        with pytest.raises(UsageError, match="not in the model's order, a, b"):
            certify(model, reordered, **ambiguous)


def test_the_forward_that_accelerate_leaves_on_the_instance_is_accepted():
    model = scrambled("linf_dist_tiny")
    images = torch.rand(3, 1, 2, 2)
    expected = certify(model, images, eps=0.01)
    model.forward = MethodType(type(model).forward, model)
    assert_same(certify(model, images, eps=0.01), expected)


@pytest.mark.parametrize("count", [*range(1, 20), 280])
def test_the_median_of_any_number_of_members(count):
    values = torch.randn(count, 300)
    values[torch.arange(count), torch.arange(count)] = torch.nan
    assert_same(median_of(list(values)), torch.from_numpy(np.median(values.numpy(), 0)), rtol=0, atol=0, equal_nan=True)


def undescribed_image_classifier():
    return nn.Sequential(nn.Flatten(), *classifier_with_a_boundary_below_zero()).eval()


@pytest.mark.parametrize("route", [lambda model: model, lambda model: load_model(model, input_size=[1, 1, 1])])
def test_no_certificate_relies_on_a_domain_that_was_only_assumed(route):
    model = route(undescribed_image_classifier())
    images = torch.full((2, 1, 1, 1), 0.05)
    settings = {"eps": 0.5, "attacks": "none"}
    with pytest.warns(UserWarning, match="does not record its domain"):
        assert not certify(model, images, eps=0.5).certified.any()
        assert certified_radius(model, images).tolist() == pytest.approx([0.45] * 2, abs=1e-3)
        assert evaluate(model, (images, [0, 0]), **settings)["certified"] == 0
    assert certify(model, images, eps=0.5, domain=(0, 1)).certified.all()
    assert evaluate(model, (images, [0, 0]), domain=(0, 1), **settings)["certified"] == 100


@pytest.mark.filterwarnings("error")
def test_integer_pixels_are_certified_within_their_range():
    pixels = np.array([13, 200], np.uint8).reshape(2, 1, 1)
    model = undescribed_image_classifier()
    assert certify(model, pixels, eps=0.5).certified.all()
    assert evaluate(model, (pixels, [0, 0]), eps=0.5, attacks="none")["certified"] == 100


def test_unknown_weights_do_not_inherit_the_domain_of_the_module_that_they_are_loaded_into():
    model = classifier_with_a_boundary_below_zero(eps=0.5)
    inputs = torch.tensor([[0.05]])
    model.load_state_dict(dict(model.state_dict()))
    assert certify(model, inputs).certified
    model.load_state_dict({key: 1.01 * value for key, value in model.state_dict().items()})
    with pytest.warns(UserWarning, match="does not record its domain"):
        assert not certify(model, inputs).certified
