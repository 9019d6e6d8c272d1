"""Lists of examples are datasets, and `certify` checks the units of its images."""

import pytest
import timm
import torch
from torch.utils.data import DataLoader

from linf_plugins import UsageError, certified_radius, certify, evaluate, load_dataset, load_model, train
from linf_plugins.models import Description
from linf_plugins.models.description import set_description

NAME = "linf_dist_tiny.e01_fmnist"
FORMS = {
    "tensors": lambda images, labels: list(zip(images, labels, strict=True)),
    "arrays": lambda images, labels: list(zip(images[:, 0].numpy(), labels.numpy(), strict=True)),
    "a tuple": lambda images, labels: tuple(zip(images, labels.tolist(), strict=True)),
    "a loader": lambda images, labels: DataLoader(list(zip(images, labels, strict=True)), 4),
    "batches": lambda images, labels: list(zip(images.split(1), labels.split(1), strict=True)),
}


@pytest.fixture(scope="module")
def batch():
    return next(iter(DataLoader(load_dataset(train=False), 30)))


@pytest.mark.parametrize("count", [2, 30])
@pytest.mark.parametrize("form", FORMS)
def test_a_list_of_examples_is_evaluated(batch, form, count):
    images, labels = (values[:count] for values in batch)
    model = load_model(NAME)
    results = evaluate(model, FORMS[form](images, labels), attacks=[], workers=0)
    assert results["images"] == count
    assert results["clean"] == pytest.approx(100 * (model(images).argmax(1) == labels).float().mean().item(), abs=0.01)


def test_a_list_of_examples_is_trained_on_and_keeps_its_holdout():
    rows = torch.rand(40, 3, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(40) % 2
    examples = list(zip(rows, labels, strict=True))
    run = train(None, examples, eps=0.01, epochs=1, model_kwargs={"width": 8}, attacks=[], workers=0)
    assert run.results["images"] == 4
    assert evaluate(run.folder, (rows, labels), attacks=[])["images"] == 4


@pytest.fixture
def wide_model():
    model = timm.create_model("linf_dist_tiny", width=8).eval()
    set_description(model, Description(input_size=(1, 28, 28), domain=(0, 255), eps=12))
    return model


@pytest.mark.parametrize("prove", [certify, certified_radius])
@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy, lambda images: images[:1].requires_grad_()])
def test_unit_images_are_refused_in_a_far_wider_domain(batch, wide_model, prove, convert):
    with pytest.raises(UsageError, match=r"the domain is \[0, 255\], but the images .* lie in \[0, 1\]"):
        prove(wide_model, convert(batch[0]))


def test_dark_images_are_certified_in_a_wide_domain(batch, wide_model):
    image = batch[0][:1]
    for dark in (0 * image, 2 * image):
        assert len(certify(wide_model, dark).radius) == 1
    assert len(certify(wide_model, image, domain=(0, 255)).radius) == 1
