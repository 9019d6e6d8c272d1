"""The packaged weights are described, never change, and certify."""

import hashlib
from dataclasses import replace
from pathlib import Path

import pytest
import timm
import torch
from helpers import evaluation_split
from PIL import Image, ImageDraw
from torchvision.transforms.functional import to_tensor

from linf_plugins import UsageError, certify, evaluate, load_dataset, train
from linf_plugins.data import eval_batches
from linf_plugins.models import Description
from linf_plugins.models.description import get_description, set_description
from linf_plugins.models.pretrained import read_packaged_record

TINY = "linf_dist_tiny.e01_fmnist"
DIGESTS = {
    "linf_dist_tiny.e01_fmnist": "b1256eda122a2ed8",
    "linf_dist_mini.e01_fmnist_cpu": "65eee433625f986a",
    "linf_dist_mini.e03_mnist": "a10e81fc8ca6383c",
    "linf_dist_little.e8_cifar10": "6033a073ca1a61cb",
    "linf_ensemble_mini.e01_fmnist": "f64a5103ff5f370d",
    "linf_ensemble3_little.e8_cifar10_median": "bc373103509399d0",
    "linf_ensemble5_mini.e01_fmnist_median": "56f6049b4041f50d",
    "linf_ensemble7_mini.e03_mnist_median": "86ebd880ceac3642",
    "linf_ensemble.e03_mnist": "7e6b1028048f28bf",
    "linf_ensemble.e01_fmnist": "fccfc1faf2b488ea",
    "linf_pruned.e1_tinyimagenet": "cd47d7139e7a80d6",
    "linf_ensemble.e8_cifar10": "541d81096e79b033",
}
STROKES = {
    0: [(14, 5), (8, 11), (7, 19), (12, 23), (19, 19), (21, 10), (14, 5)],
    1: [(15, 4), (13, 23)],
    4: [(9, 5), (7, 15), (21, 15), (18, 15), (18, 5), (18, 24)],
    7: [(7, 8), (20, 8), (12, 25)],
}


def drawn(digit):
    image = Image.new("L", (28, 28))
    ImageDraw.Draw(image).line(STROKES[digit], fill=255, width=3)
    return image


@pytest.mark.parametrize("name", timm.list_pretrained("linf_*"))
def test_the_shipped_weights_are_described_and_never_change(name):
    config = timm.get_pretrained_cfg(name)
    description = Description.from_pretrained_cfg(config.to_dict())
    assert description.eps > 0
    assert description.training_data[0]["name"] == description.dataset
    assert all(read_packaged_record(entry["name"])["method"] == "pixels" for entry in description.training_data)
    assert len(description.label_names) == config.num_classes
    assert hashlib.sha256(Path(config.file).read_bytes()).hexdigest().startswith(DIGESTS[name])


def test_a_new_tag_leaves_the_default_one_alone():
    assert timm.get_pretrained_cfg("linf_dist_mini").tag == "e01_fmnist_cpu"


@pytest.mark.parametrize("name", timm.list_pretrained("linf_pruned.*") + timm.list_pretrained("linf_ensemble.*"))
def test_a_pruned_tag_is_built_with_the_sizes_in_its_file(name):
    config = timm.get_pretrained_cfg(name)
    model = timm.create_model(name, pretrained=True).eval()
    assert model(torch.rand(2, *config.input_size)).shape == (2, len(config.label_names))


@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("linf_dist_tiny.e01_fmnist", 0.75),
        ("linf_dist_mini.e01_fmnist_cpu", 0.77),
        ("linf_ensemble_mini.e01_fmnist", 0.78),
        ("linf_ensemble5_mini.e01_fmnist_median", 0.78),
        ("linf_ensemble.e01_fmnist", 0.78),
    ],
)
def test_the_fashion_weights_certify(name, least):
    model = timm.create_model(name, pretrained=True).eval()
    images, labels = next(eval_batches(evaluation_split(), model.pretrained_cfg, 2000))
    assert certify(model, images, labels, 0.1).certified.float().mean() >= least


@pytest.mark.slow
def test_the_packaged_ensemble_supplies_its_radius_and_defaults_to_the_sample():
    results = evaluate("linf_ensemble_mini", attacks=["pgd", "relaxed"], audit=True, limit=20)
    assert results["eps"] == 0.1
    assert results["certified"] >= 60


@pytest.mark.parametrize("change", [{"img_size": (14, 56)}, {"in_chans": 3}, {"num_classes": 3}, {"depth": 3}])
def test_the_packaged_ensemble_refuses_other_shapes(change):
    with pytest.raises(UsageError, match="the weights"):
        timm.create_model("linf_ensemble_mini", pretrained=True, **change)


@pytest.mark.parametrize("name", timm.list_pretrained("linf_*_median"))
def test_the_packaged_medians_are_medians(name):
    model = timm.create_model(name, pretrained=True).eval()
    images = torch.rand(3, *model.pretrained_cfg["input_size"])
    assert torch.equal(model(images), torch.stack([member(images) for member in model.members]).median(0).values)


@pytest.mark.parametrize("name", timm.list_pretrained("linf_*e03_mnist*"))
def test_the_mnist_weights_certify_drawn_digits(name):
    model = timm.create_model(name, pretrained=True).eval()
    images = torch.stack([to_tensor(drawn(digit)) for digit in STROKES])
    assert certify(model, images, list(STROKES), 0.3).certified.all()


def test_the_mnist_weights_supply_their_radius_and_match_some_folders():
    for digit in STROKES:
        (folder := Path("digits", str(digit))).mkdir(parents=True)
        drawn(digit).save(folder / "drawn.png")
    results = evaluate("linf_dist_mini.e03_mnist", "digits", attacks=[], workers=0)
    assert (results["eps"], results["certified"]) == (0.3, 100)


def test_the_mnist_weights_do_not_default_to_the_fashion_sample():
    with pytest.raises(UsageError, match="--data-dir.*was trained on mnist"):
        evaluate("linf_dist_mini.e03_mnist")


@pytest.mark.slow
@pytest.mark.parametrize("name", timm.list_pretrained("linf_*e8_cifar10*"))
def test_the_cifar_weights_supply_their_radius_and_certify_a_drawn_scene(name):
    plane = Image.new("RGB", (32, 32), (150, 190, 240))
    ImageDraw.Draw(plane).line([(3, 17), (28, 15), (16, 16), (11, 21)], fill=(60, 60, 70), width=3)
    ship = Image.new("RGB", (32, 32), (215, 225, 240))
    ImageDraw.Draw(ship).rectangle((0, 21, 31, 31), fill=(30, 70, 120))
    hull = [(4, 16), (12, 16), (12, 11), (21, 11), (21, 16), (28, 16), (25, 22), (6, 22)]
    ImageDraw.Draw(ship).polygon(hull, fill="black")
    for label, scene in {"airplane": plane, "ship": ship}.items():
        (folder := Path("scenes", label)).mkdir(parents=True)
        scene.save(folder / "drawn.png")
    results = evaluate(name, "scenes", attacks=["pgd", "relaxed"], audit=True, workers=0)
    assert results["eps"] == 8 / 255
    assert results["certified"] > 0


def test_missing_packaged_weights_are_named(tmp_path, monkeypatch):
    name = "linf_dist_tiny.e01_fmnist"
    monkeypatch.setattr(timm.models._registry._model_pretrained_cfgs[name], "file", str(tmp_path / "gone.safetensors"))
    with pytest.raises(FileNotFoundError, match=f"the weights file of {name} is missing"):
        evaluate(name, limit=1)


def first_images(count, train):
    dataset = load_dataset(train=train)
    images, labels = zip(*(dataset[n] for n in range(count)), strict=True)
    return torch.stack(images), torch.tensor(labels)


@pytest.mark.parametrize("as_module", [False, True])
def test_the_training_images_of_packaged_weights_are_scored_only_on_request(as_module):
    model = timm.create_model(TINY, pretrained=True) if as_module else TINY
    data = first_images(40, train=True)
    with pytest.raises(UsageError, match="was trained on examples.*--split train"):
        evaluate(model, data, attacks=[])
    results = evaluate(model, data, attacks=[], split="train")
    assert (results["split"], results["images"]) == ("train", 40)
    assert evaluate(model, first_images(40, train=False), attacks=[])["images"] == 40


def test_the_record_of_the_whole_dataset_recognises_the_sample():
    model = timm.create_model(TINY, pretrained=True)
    description = get_description(model)
    set_description(model, replace(description, training_data=description.training_data[:1]))
    with pytest.raises(UsageError, match="was trained on examples"):
        evaluate(model, first_images(40, train=True), attacks=[])


def test_fine_tuning_does_not_validate_on_the_training_images_of_packaged_weights():
    data = first_images(100, train=True)
    settings = {"pretrained": True, "epochs": 1, "attacks": [], "workers": 0}
    with pytest.raises(UsageError, match="may have been trained on 10 of the 10 validation examples"):
        train(TINY, data, **settings)
    assert train(TINY, data, first_images(20, train=False), **settings).results["images"] == 20
