"""The same weights on the same images give the same figures, by every route."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import assert_same, error_of, evaluation_split, linf, tiny_vit, toy_tensors, write_folders
from PIL import Image
from torch.utils.data import TensorDataset
from torchvision.datasets import ImageFolder

import linf_plugins
from linf_plugins import UsageError, evaluate, train
from linf_plugins.layers import Ensemble
from linf_plugins.loading import open_model
from linf_plugins.runs import Run, read_json
from linf_plugins.runs.saved_model import write_model

NAME = "linf_dist_tiny.e01_fmnist"
CLASSES = ["T-shirt_top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]
SMALL = {"model_kwargs": {"width": 64}, "epochs": 8, "batch_size": 16, "workers": 0, "attacks": []}
VIT = "--model vit_tiny_patch16_224 --img-size 8 --model-kwargs patch_size=4 embed_dim=12 depth=1 -j 0 --no-aug"


def figures(model, data=None, **settings):
    results = evaluate(model, data, **{"attacks": [], "workers": 0} | settings)
    return results["images"], results["clean"], results.get("certified"), results["eps"]


@pytest.fixture(scope="module")
def fashion(tmp_path_factory):
    """The sample's first 60 test images in every form, the packaged weights as a folder, and the true figures."""
    root, sample = tmp_path_factory.mktemp("fashion"), evaluation_split().items
    pixels, labels = sample.inputs[:60, 0].numpy(), sample.labels[:60]
    for n, (image, label) in enumerate(zip(pixels, labels, strict=True)):
        for folder in (root / "named" / CLASSES[label], root / "numbered" / str(label)):
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{n}.png")
    np.savez(root / "data.npz", x_test=pixels, y_test=labels)
    loaded, images = open_model(NAME), torch.from_numpy(pixels)[:, None] / 255
    (root / "model").mkdir()
    write_model(root / "model", loaded.model, loaded.description)
    proof = linf_plugins.certify(loaded.model.eval(), images, labels, 0.1)
    right, certified = int((proof.prediction.numpy() == labels).sum()), int(proof.certified.sum())
    forms = {
        "arrays": (pixels, labels),
        "text labels": (pixels, [CLASSES[label] for label in labels]),
        "npz": root / "data.npz",
        "named folders": root / "named",
        "numbered folders": root / "numbered",
        "Dataset": TensorDataset(images, torch.from_numpy(labels)),
        "ImageFolder": ImageFolder(root / "named"),
    }
    return root / "model", forms, (60, 100 * right / 60, 100 * certified / 60, 0.1)


def module():
    return timm.create_model(NAME, pretrained=True)


MODELS = {
    "name": lambda folder: {"model": NAME},
    "folder": lambda folder: {"model": folder},
    "checkpoint": lambda folder: {"model": "linf_dist_tiny", "checkpoint": folder / "model.safetensors"},
    "module": lambda folder: {"model": module()},
    "timm's module of a folder": lambda folder: {"model": timm.create_model(f"local-dir:{folder}", pretrained=True)},
    "ensemble": lambda folder: {"model": linf_plugins.ensemble([NAME, folder])},
    "Ensemble": lambda folder: {"model": Ensemble([module(), module()])},
}


@pytest.mark.parametrize("way", MODELS)
def test_every_way_to_give_a_model_is_evaluated_on_every_form_of_data(way, fashion):
    folder, forms, expected = fashion
    given = MODELS[way](folder)
    assert {form: figures(data=data, **given) for form, data in forms.items()} == dict.fromkeys(forms, expected)
    assert expected[1] > expected[2] > 60


def test_a_checkpoint_brings_its_runs_normalisation():
    write_folders(Path("data/train"), count=96), write_folders(Path("data/val"), count=30, seed=1)
    flags = "--mean 0.5 0.5 0.5 --std 0.02 0.02 0.02 --epochs 10 -b 16 --lr 0.003 --experiment a --data-dir data"
    assert linf("train", VIT, flags) == 0
    expected = Run(Path("runs/a")).results()["clean"]
    for name in ("model_best.pth.tar", "last.pth.tar"):
        moved = shutil.copy(f"runs/a/{name}", "moved.pth.tar")
        assert figures("vit_tiny_patch16_224", "data", checkpoint=moved)[1] == expected > 90
    assert figures("runs/a", mean=[0] * 3, std=[1] * 3)[1] < 70


def test_an_ensemble_of_runs_whose_classes_differ_in_order_is_refused():
    write_folders(Path("data"), count=30)
    Path("map.txt").write_text("cat\nant\nbee")
    runs = [train(None, "data", **SMALL | {"epochs": 1}, **more) for more in ({}, {"class_map": "map.txt"})]
    with pytest.raises(UsageError, match="different classes, or orders"):
        linf_plugins.ensemble([run.folder for run in runs])
    with pytest.raises(UsageError, match="different classes, or orders"):
        Ensemble([run.model for run in runs])


def test_fine_tuning_starts_from_the_runs_weights_and_radius(small_data):
    first = train(None, small_data, eps=8 / 255, **SMALL)
    for model in (f"local-dir:{first.folder}", first.folder, first.model):
        tuned = train(model, small_data, epochs=1, lr=0, weight_decay=0, attacks=[])
        assert_same(tuned.model.head.weight, first.model.head.weight)
        assert tuned.results["eps"] == 8 / 255


def test_every_run_and_table_names_its_data(small_data, capsys):
    assert linf("train --epochs 1 --model-kwargs width=8 --attacks none --data-dir", small_data) == 0
    printed = capsys.readouterr()
    assert f"Data: {small_data.name}" in printed.err
    assert f"45 images of {small_data.name}" in printed.out


def test_a_model_of_unknown_origin_is_not_evaluated_on_the_bundled_sample():
    torch.save(dict(module().state_dict()), "bare.pth")  # a plain dict, which carries no description
    shutil.rmtree("cache")  # as on another machine, where the weights are not recognised
    for given in ({"model": timm.create_model("linf_dist_tiny", width=8)}, {"model": NAME, "checkpoint": "bare.pth"}):
        with pytest.raises(UsageError, match="give --data-dir"):
            evaluate(**given)
    with pytest.raises(UsageError, match="trained on mnist"):
        train("linf_dist_mini.e03_mnist", pretrained=True)


def test_a_finished_run_is_not_resumed_with_other_data_or_another_preset(distance_run, small_data, capsys):
    other = write_folders(Path("other"), count=30)
    assert "other data" in error_of(capsys, "train --resume", distance_run, "--data-dir", other)
    assert "cannot become" in error_of(capsys, "train --resume", distance_run, "--preset mnist-long")
    assert linf("train --resume", distance_run, "--data-dir", Path(shutil.copytree(small_data, "moved"))) == 0


def test_the_last_checkpoint_of_a_run_with_an_average_gives_the_runs_figures(small_data):
    def stop(row):
        raise StopIteration

    run = train(None, small_data, model_ema=True, eps=0.15, **SMALL)
    expected = 45, run.results["clean"], run.results["certified"], 0.15
    assert figures(run.folder, checkpoint=run.folder / "last.pth.tar") == expected
    with pytest.raises(StopIteration):
        train(None, small_data, experiment="unfinished", callback=stop, **SMALL)
    with pytest.raises(UsageError, match="middle of training"):
        figures("linf_dist_tiny", small_data, checkpoint="runs/unfinished/last.pth.tar")


def test_the_arguments_say_which_adversary_ran(small_data):
    assert linf("train", VIT, "--method pyramid --attack-steps 1 --epochs 1 --experiment a --data-dir", small_data) == 0
    assert {"method": "pyramid", "adversary": "pyramid"}.items() <= Run(Path("runs/a")).args().items()


def test_folders_for_some_classes_give_the_figures_of_arrays(fashion):
    _, forms, _ = fashion
    pixels, labels = forms["arrays"]
    for name in ("Shirt", "Coat"):
        shutil.copytree(forms["named folders"] / name, Path("two", name))
    chosen = np.isin(labels, [4, 6])
    assert figures(NAME, "two") == figures(NAME, (pixels[chosen], labels[chosen]))
    assert figures(NAME, "two")[1] < figures(NAME, "two", mask_logits=True)[1]


def test_a_model_with_no_class_names_takes_named_folders_only_with_a_class_map():
    data = write_folders(Path("data"), ("cat", "ant", "bee"), count=30, seed=1)
    run = train(None, toy_tensors(), **SMALL)
    with pytest.raises(UsageError, match="--class-map"):
        figures(run.folder, data)
    Path("map.txt").write_text("cat\nant\nbee")
    assert figures(run.folder, data, class_map="map.txt") == figures(run.folder, toy_tensors(30, seed=1))
    assert figures(run.folder, toy_tensors(30, seed=1))[1] > 60


def test_a_datasets_classes_are_its_names():
    """torchvision sorts 10 before 2."""
    data = write_folders(Path("data"), [str(n) for n in range(12)], count=240)
    run = train(None, ImageFolder(data), eps=0.01, **SMALL)
    assert figures(run.folder, data)[1] == figures(run.folder, ImageFolder(data))[1] > 90


def test_the_radius_curve_of_sorted_arrays_uses_a_representative_sample():
    sample = evaluation_split().items
    order = np.argsort(sample.labels, kind="stable")
    data = sample.inputs[order], sample.labels[order]
    curve = linf_plugins.plot("radius", NAME, data, limit=200, attacks="none").axes[0].lines[0].get_data()
    assert np.interp(0.1, *curve) == pytest.approx(figures(NAME, data)[2], abs=5)
    assert {row["images"] // 5 for row in evaluate(NAME, data, limit=200, attacks=[])["per_class"].values()} <= {3, 4}


def test_a_checkpoint_goes_only_to_the_model_that_has_no_weights():
    torch.save(timm.create_model("linf_dist_tiny", width=8).state_dict(), "own.pth")
    flags = "--checkpoint own.pth --model-kwargs width=8 --attacks none --limit 100 --json out.json --data-dir"
    assert linf("compare", NAME, "linf_dist_tiny", flags, Path(linf_plugins.__file__).parent / "data/sample") == 0
    packaged, own = read_json(Path("out.json"))["rows"]
    assert packaged["clean"] > 80 > 40 > own["clean"]


def test_a_lightning_checkpoint_is_loaded():
    vit, images = tiny_vit(), torch.rand(20, 3, 8, 8)
    labels = linf_plugins.with_normalization(vit.eval())(images).argmax(1)
    torch.save({"epoch": 3, "state_dict": {f"model.{key}": value for key, value in vit.state_dict().items()}}, "a.ckpt")
    assert (
        figures(tiny_vit(), (images, labels), checkpoint="a.ckpt")[1] == 100 > figures(tiny_vit(), (images, labels))[1]
    )


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "convert",
    [
        lambda model, images: torch.export.export(model, (images,)).module(),
        lambda model, images: torch.jit.freeze(torch.jit.script(model)),
    ],
    ids=["exported", "frozen"],
)
def test_a_module_without_an_evaluation_mode_is_refused(convert):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(48, 3)).eval()
    images = torch.rand(6, 3, 4, 4)
    with pytest.raises(UsageError, match="has no evaluation mode"):
        evaluate(convert(model, images), (images, torch.arange(6) % 3))
