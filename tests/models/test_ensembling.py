"""`ensemble` keeps what its members know, and its result behaves like any timm model."""

from pathlib import Path

import pandas as pd
import pytest
import timm
import torch
from helpers import assert_same, scrambled
from torch.overrides import TorchFunctionMode

import linf_plugins
from linf_plugins import UsageError, ensemble, ensembling
from linf_plugins.layers import DistanceHead, Ensemble
from linf_plugins.models import Description, get_description
from linf_plugins.models.description import set_description


def member(**fields):
    model = scrambled("linf_dist_tiny")
    set_description(model, Description(input_size=(1, 2, 2), **fields))
    return model


@pytest.mark.parametrize("name", timm.list_pretrained("linf_ensemble*_median"))
def test_members_of_different_widths_have_features(name):
    model = timm.create_model(name, pretrained=True).eval()
    images = torch.rand(2, *model.input_shape)
    features = model.forward_features(images)
    assert features.shape == (2, model.num_features)
    assert_same(model.forward_head(features), model(images))


def test_an_ensemble_without_a_head_returns_features_and_is_not_certified():
    model = ensemble([member(), member()])
    model.reset_classifier(0)
    images = torch.rand(3, 1, 2, 2)
    assert_same(model(images), model.forward_features(images))
    with pytest.raises(UsageError, match="cannot certify"):
        linf_plugins.certify(model, images, eps=1e-6)


def test_training_records_and_plugins_are_merged():
    first = member(training_data=[{"source": "a"}], plugins=["b"])
    second = member(training_data=[{"source": "a"}, {"source": "c"}], plugins=["a"])
    ensemble([first, second], "both")
    description = get_description(linf_plugins.load_model("both"))
    assert description.training_data == [{"source": "a"}, {"source": "c"}]
    assert description.plugins == ["a", "b"]


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"label_names": ["HER2+", "HER2-", "x"]}, {"label_names": ["HER2-", "HER2+", "x"]}, "different classes"),
        ({"label_names": ["one", "two", "zero"]}, {}, "only some of an ensemble's members name"),
        ({"domain": None}, {}, "different inputs: domain"),
    ],
)
def test_members_that_disagree_are_refused(first, second, message):
    with pytest.raises(UsageError, match=message):
        ensemble([member(**first), member(**second)])


def test_a_member_without_names_joins_one_whose_names_are_in_a_standard_order():
    unnamed = timm.create_model("linf_dist_tiny", width=8)
    both = ensemble([unnamed, "linf_dist_tiny.e01_fmnist"])
    assert both.pretrained_cfg["label_names"][1] == "Trouser"


def test_a_median_counts_as_trained_on_the_data_that_centred_it():
    data = torch.rand(60, 1, 2, 2), torch.arange(60) % 3
    median = ensemble([member(), member(), member()], median=True, data=data)
    assert linf_plugins.evaluate(median, data, eps=0.01, attacks=[])["images"] == 6


def test_a_median_matches_a_tables_columns_by_name():
    members = [scrambled("linf_dist_tiny", in_features=2, std=[50, 1]) for _ in range(3)]
    for model in members:
        set_description(model, Description(input_size=(2,), domain=None, feature_names=["age", "dose"]))
    table = pd.DataFrame({"age": 50 * torch.rand(60), "dose": torch.rand(60), "label": torch.arange(60) % 3})
    in_order = ensemble(members, median=True, data=table)
    reordered = ensemble(members, median=True, data=table[["dose", "label", "age"]])
    # A few other rows may be held out. Unmatched columns would move each bias by about 25.
    assert_same(reordered.state_dict(), in_order.state_dict(), rtol=0, atol=0.2)


def test_the_folder_of_a_killed_ensemble_can_be_used_again(monkeypatch):
    def killed(folder, *_):
        (folder / "model.safetensors").write_bytes(b"half")
        (folder / ".config.json.0123abcd.partial").touch()
        raise KeyboardInterrupt

    members = [member(), member()]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ensembling, "write_model", killed)
        ensemble(members, "both")

    model = ensemble(members, "both")

    assert sorted(path.name for path in Path("both").iterdir()) == ["config.json", "model.safetensors"]
    assert_same(linf_plugins.load_model("both").state_dict(), model.state_dict())
    with pytest.raises(UsageError, match="would be overwritten"):
        ensemble(members, "both")


class CallCounter(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


def test_certifying_a_median_takes_about_linear_work_in_its_members():
    calls = {}
    rows = torch.rand(2, 4)
    for size in (35, 280):
        model = Ensemble([DistanceHead(4, 3) for _ in range(size)], median=True).eval()
        with CallCounter() as counter:
            proof = linf_plugins.certify(model, rows, eps=0.1, domain=None)
        calls[size] = counter.count
        logits = torch.stack([net(rows) for net in model.members]).quantile(0.5, 0)
        assert_same(proof.prediction, logits.argmax(1))
    assert calls[280] < 20 * calls[35]  # quadratic work would take 64 times as many
