"""A run that starts from trained weights takes its defaults from their description."""

import shutil
from pathlib import Path

import pytest
import timm
import torch
from helpers import assert_same, toy_tensors, write_folders

from linf_plugins import CertifiedTask, certify, train
from linf_plugins.runs import Run

QUICK = {"epochs": 1, "attacks": [], "workers": 0}
SMALL = {"model_kwargs": {"width": 8}, **QUICK}
NAMES = ("ant", "bee", "cat")


@pytest.fixture(scope="module")
def named_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("named")
    return train(None, write_folders(folder / "data", NAMES, count=30), output=folder, eps=0.02, **SMALL)


@pytest.mark.parametrize("dropped", ["ant", "cat"])
@pytest.mark.parametrize("route", ["folder", "checkpoint"])
def test_fine_tuning_on_some_of_the_classes_keeps_the_head(named_run, dropped, route):
    data = write_folders(Path("data"), NAMES, count=30, seed=1)
    shutil.rmtree(data / dropped)
    if route == "folder":
        run = train(named_run.folder, data, lr=0, **QUICK)
    else:
        run = train("linf_dist_tiny", data, initial_checkpoint=named_run.folder / "model.safetensors", lr=0, **QUICK)
    assert_same(run.model.head.weight, named_run.model.head.weight)
    assert list(run.model.pretrained_cfg["label_names"]) == list(NAMES)
    assert set(run.results["per_class"]) == set(NAMES) - {dropped}
    assert run.results["eps"] == 0.02
    assert train(None, data, resume=run.folder).results == run.results


def test_labels_without_names_keep_the_head_unless_num_classes_is_given(distance_run):
    images, labels = toy_tensors(30, seed=5)
    data = (images[labels < 2], labels[labels < 2])
    before = timm.create_model(f"local-dir:{distance_run}", pretrained=True)
    assert_same(train(distance_run, data, lr=0, **QUICK).model.head.weight, before.head.weight)
    assert train(distance_run, data, num_classes=2, **QUICK).model.num_classes == 2


def test_new_classes_get_a_head_of_their_size(named_run):
    run = train(named_run.folder, write_folders(Path("data"), ("dog", "elk"), count=20, seed=1), **QUICK)
    assert list(run.model.pretrained_cfg["label_names"]) == ["dog", "elk"]
    assert run.model.num_classes == 2


def test_the_radius_domain_and_pixel_scale_carry_over():
    def data(seed):
        pixels = torch.randint(4096, (30, 1, 4, 4), generator=torch.Generator().manual_seed(seed))
        return pixels.to(torch.int32), torch.arange(30) % 2

    unbounded = train(None, (data(0)[0].float(), data(0)[1]), eps=8, domain=None, no_aug=True, **SMALL)
    assert Run(train(unbounded.folder, (data(1)[0].float(), data(1)[1]), **QUICK).folder).args()["domain"] is None
    first = train(None, data(0), eps=0.03, pixel_max=4095, **SMALL)
    for model in (first.folder, first.model):
        saved = Run(train(model, data(1), **QUICK).folder).args()
        assert (saved["eps"], saved["pixel_max"]) == (0.03, 4095)
    assert train(first.folder, data(1), eps=0.01, **QUICK).results["eps"] == 0.01


def test_the_task_records_the_domain_at_once_and_a_later_task_reads_it():
    model = timm.create_model("linf_dist_tiny", in_features=4, width=8, num_classes=2)
    CertifiedTask(model, 0.1, 9, domain=None)
    rows = 10 * torch.randn(8, 4)
    assert certify(model.eval(), rows).radius.shape == (8,)
    assert CertifiedTask(model, 0.1, 9)(rows, torch.arange(8) % 2)["loss"].isfinite()
