"""A model's description is found by every route, and travels inside every weights file."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import timm
import torch
from helpers import Returning, assert_same, scrambled, tiny_vit
from safetensors.torch import load_file, save_file
from torch import nn

import linf_plugins
from linf_plugins import UsageError, load_model
from linf_plugins.layers import Distance, DistanceHead, Ensemble, MeanShift, Sequential
from linf_plugins.loading import read_description
from linf_plugins.models import Description, get_description
from linf_plugins.models.description import set_description
from linf_plugins.models.input_statistics import fit_normalization
from linf_plugins.runs.saved_model import write_model

RECORD = {"source": "a"}
UNBOUNDED = Description(
    input_size=(1, 2, 2), eps=0.5, domain=None, label_names=["a", "b", "c"], training_data=[RECORD], is_recorded=True
)


def fresh_net():
    return timm.create_model("linf_dist_tiny", in_chans=1, img_size=2, width=8, num_classes=3)


def save(folder, model, description):
    Path(folder).mkdir()
    write_model(Path(folder), model, description)
    return Path(folder)


@pytest.fixture
def unbounded():
    """A model that was trained with `domain=None`. It is also saved in the folder `saved`."""
    model = scrambled("linf_dist_tiny")
    set_description(model, UNBOUNDED)
    save("saved", model, UNBOUNDED)
    return model


def through_state_dict(model):
    torch.save(model.state_dict(), "bare.pth")
    other = fresh_net()
    other.load_state_dict(torch.load("bare.pth"))
    return other


def through_bare_checkpoint(model):
    torch.save(model.state_dict(), "bare.pth")
    return load_model(fresh_net(), checkpoint="bare.pth")


ROUTES = {
    "folder": lambda _: load_model("saved"),
    "timm": lambda _: timm.create_model("local-dir:saved", pretrained=True),
    "file": lambda _: load_model(shutil.copy("saved/model.safetensors", "renamed.bin")),
    "checkpoint": lambda _: load_model(
        "linf_dist_tiny", checkpoint=shutil.copy("saved/model.safetensors", "x.safetensors")
    ),
    "state dict": through_state_dict,
    "bare checkpoint": through_bare_checkpoint,
    "copy": copy.deepcopy,
    "DataParallel": nn.DataParallel,
    "compile": lambda model: torch.compile(model, backend="eager"),
    "Sequential": lambda model: nn.Sequential(model, nn.Identity()),
    "Ensemble": lambda model: Ensemble([model, model]),
    "ensemble": lambda model: linf_plugins.ensemble([model, "saved"]),
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_description_survives_every_route(unbounded, route):
    description = get_description(ROUTES[route](unbounded))
    assert description.domain is None
    assert description.eps == 0.5
    assert description.training_data == [RECORD]


def test_a_wrapper_that_may_transform_its_input_inherits_no_bounds_and_no_radius():
    model = scrambled("linf_dist_tiny")
    set_description(model, Description(input_size=(1, 2, 2), eps=8, domain=(0, 255), training_data=[RECORD]))
    description = get_description(Returning(model, "tuple"))
    assert description.domain is None
    assert description.eps is None
    assert description.training_data == [RECORD]


def test_tabular_weights_without_a_description_are_not_assumed_to_be_bounded():
    assert get_description(timm.create_model("linf_dist_tiny", in_features=3, width=4)).domain is None
    assert get_description(fresh_net()).domain == [0, 1]


@pytest.mark.parametrize("source", ["saved", "local-dir:saved", "saved/model.safetensors"])
def test_the_description_is_read_without_building_the_model(unbounded, source, monkeypatch):
    monkeypatch.setattr(timm, "create_model", None)
    assert read_description(source) == UNBOUNDED


def test_a_new_head_keeps_the_training_record_and_loses_the_class_names(unbounded):
    unbounded.reset_classifier(5)
    description = get_description(unbounded)
    assert description.label_names is None
    assert description.training_data == [RECORD]


@pytest.fixture
def vit():
    """A ViT with its own normalisation, saved in the folder `vit`."""
    model = tiny_vit().eval()
    save("vit", model, Description(input_size=(3, 8, 8), mean=[0.1] * 3, std=[2.0] * 3))
    return linf_plugins.with_normalization(model, [0.1] * 3, [2.0] * 3)


def test_a_renamed_weights_file_keeps_its_normalisation(vit):
    shutil.move("vit/model.safetensors", "final.safetensors")
    shutil.rmtree("vit")
    images = torch.rand(2, 3, 8, 8)
    assert_same(load_model("vit_tiny_patch16_224", checkpoint="final.safetensors")(images), vit(images))


@pytest.mark.parametrize("rename", [shutil.move, shutil.copy])
def test_an_old_weights_file_that_is_renamed_inside_its_folder_keeps_its_normalisation(vit, rename):
    save_file(load_file("vit/model.safetensors"), "vit/model.safetensors")  # without the metadata
    rename("vit/model.safetensors", "vit/final.safetensors")
    images = torch.rand(2, 3, 8, 8)
    assert_same(load_model("vit_tiny_patch16_224", checkpoint="vit/final.safetensors")(images), vit(images))


def test_weights_beside_another_models_config_are_refused(unbounded):
    other = save("other", unbounded, Description(input_size=(1, 2, 2), eps=0.5))
    shutil.copy("saved/model.safetensors", other)
    with pytest.raises(UsageError, match="does not describe the weights beside it: they differ in domain"):
        load_model(other)


def test_classes_may_be_renamed_in_the_config(unbounded):
    path = Path("saved/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"label_names": ["x", "y", "z"]}))
    assert get_description(load_model("saved")).label_names == ["x", "y", "z"]


def is_fitted(model):
    fit_normalization(model, 0.9 + 0.01 * torch.rand(8, 1, 2, 2), 0.1, (0, 1))
    return model.normalize.mean.item() != 0.5


@pytest.mark.parametrize("prepare", [lambda model: model, copy.deepcopy])
def test_only_an_untrained_model_takes_its_normalisation_from_the_data(prepare):
    untrained, trained, loaded = (prepare(fresh_net()) for _ in range(3))
    untrained(torch.rand(2, 1, 2, 2))  # a forward pass alone is not training
    trained(torch.rand(2, 1, 2, 2)).sum().backward()
    loaded.load_state_dict(loaded.state_dict())  # no value changes, so comparing weights would miss it
    assert is_fitted(untrained)
    assert not is_fitted(trained)
    assert not is_fitted(loaded)


def test_training_a_copy_leaves_the_original_untrained():
    model = fresh_net()
    copy.deepcopy(model)(torch.rand(2, 1, 2, 2)).sum().backward()
    assert is_fitted(model)


def test_a_users_tabular_module_is_normalised_feature_by_feature():
    rows = torch.randn(40, 2)
    net = Sequential(Distance(2, 4), MeanShift(4), DistanceHead(4, 2))
    settings = {"domain": None, "epochs": 1, "attacks": "none", "workers": 0}
    run = linf_plugins.train(net, (rows, rows[:, 0] > 0), mean=[1, 2], std=[2, 4], **settings)
    expected = net((rows - torch.tensor([1, 2])) / torch.tensor([2, 4]))
    assert_same(run.model(rows), expected)
    assert_same(load_model(net, checkpoint=run.folder / "model.safetensors")(rows), expected)
    assert get_description(run.model).domain is None
