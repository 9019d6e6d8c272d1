"""`train` and `evaluate`, on the user's own models and data."""

import copy
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import OUTPUT_FORMS, Returning, assert_same, error_of, linf, tiny_vit, toy_images, toy_tensors
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate

import linf_plugins
from linf_plugins import UsageError, certify, compare, evaluate, train
from linf_plugins.layers import Dense, Distance, DistanceHead, MeanShift, Sequential
from linf_plugins.runs import Run, read_json
from linf_plugins.training.stepper import Stepper

TRAIN, TEST = toy_tensors(), toy_tensors(45, seed=1)
QUICK = {"epochs": 3, "batch_size": 16, "workers": 0}


class Items(Dataset):
    def __init__(self, items):
        self.items, self.reads = items, 0

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        self.reads += 1
        return self.items[index]


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*TEST, strict=True)


class OwnNet(nn.Module):
    """A model with an attribute named `module`, which timm would mistake for a wrapper's."""

    def __init__(self, classes=3):
        super().__init__()
        self.module = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten())
        self.out = nn.Linear(144, classes)

    def forward(self, x):
        return self.out(self.module(x))


def forms(count, seed):
    (pixels, labels), (images, targets) = toy_images(count, seed=seed), toy_tensors(count, seed)
    return {
        "uint8": (pixels, labels),
        "keras": (pixels[..., None], labels[:, None]),
        "float64": (pixels / 255, labels.tolist()),
        "tensors": (images, targets),
        "TensorDataset": TensorDataset(images, targets),
        "Subset": Subset(TensorDataset(images, targets), range(count)),
        "DataLoader": DataLoader(TensorDataset(images, targets), 7, shuffle=True),
        "PIL": Items([(Image.fromarray(image), label) for image, label in zip(pixels, labels, strict=True)]),
    }


@pytest.mark.parametrize("form", forms(3, 0))
def test_any_form_of_the_same_data_trains_as_the_command_does(form, distance_run):
    data = forms(128, 0)[form], forms(45, 1)[form]
    run = train(None, *data, **QUICK | {"epochs": 15}, model_kwargs={"width": 64}, attacks=[])
    assert_same(load_file(run.folder / "model.safetensors"), load_file(distance_run / "model.safetensors"))
    assert run.results == Run(run.folder).results()
    assert run.results["certified"] == 100 * certify(run.model, *TEST, 0.1).certified.sum().item() / 45


def test_any_form_of_the_same_data_evaluates_alike(distance_run, small_data):
    batches = list(zip(TEST[0].split(23), TEST[1].split(23), strict=True))
    loaders = [DataLoader(TensorDataset(*TEST), 8, shuffle=True), batches, iter(batches), Stream()]
    every = [None, small_data, *forms(45, 1).values(), *loaders]
    scores = [evaluate(distance_run, data, eps=0.15, attacks=[], workers=0) for data in every]
    assert len({(s["images"], s["clean"], s["certified"]) for s in scores}) == 1
    assert 0 < scores[0]["certified"] < 100
    assert evaluate(distance_run, iter(batches), limit=30, attacks=["pgd"])["images"] == 30


def test_a_datasets_own_augmentation_runs_in_every_epoch():
    data = forms(32, 0)["PIL"]
    reads = []
    for epochs in (1, 1, 3):  # the first run also fills the cache folder
        data.reads = 0
        train(OwnNet(), data, TEST, **QUICK | {"epochs": epochs})
        reads.append(data.reads)
    assert reads[2] - reads[1] == 2 * 32


def test_an_own_module_is_trained_in_place_with_an_adversary_and_reloaded_by_a_factory(small_data, capsys):
    net = OwnNet()
    flags = {"adversary": "pyramid", "pyramid_scales": (4, 2, 1), "attack_steps": 1, "attack_strength": 0.2}
    run = train(net, TRAIN, TEST, lr=0.02, model_ema=True, model_ema_decay=0.5, experiment="own", **QUICK, **flags)
    assert run.model is net
    assert not net.training
    assert run.results["clean"] > 90
    assert_same(dict(net.state_dict()), load_file("runs/own/model.safetensors"))
    last = Run(run.folder).summary()[-1]
    assert last["train_loss"] == pytest.approx(last["train_clean_loss"] + last["train_adversarial_loss"])
    assert last["train_clean_accuracy"] > 90

    Path("my_models.py").write_text(f"from {__name__} import OwnNet\ndef build(**kwargs): return OwnNet(**kwargs)")
    assert "package.module:factory" in error_of(capsys, "eval runs/own")
    given = "--checkpoint runs/own/model.safetensors -j 0 --data-dir", small_data
    assert linf("eval my_models:build --eps 0.2 --json out.json", *given) == 0
    results = read_json(Path("out.json"))
    assert results["pgd"] < results["clean"] == run.results["clean"]
    assert "not for this model" in error_of(capsys, "eval my_models:build --model-kwargs classes=4", *given)
    assert "nothing named biuld" in error_of(capsys, "eval my_models:biuld", *given)
    assert "cannot import no_models" in error_of(capsys, "eval no_models:build", *given)


def test_compare_gives_the_checkpoint_to_the_factory_and_not_to_the_run(distance_run, small_data):
    Path("zoo.py").write_text(f"from {__name__} import OwnNet")
    torch.save({"state_dict": {f"module.{key}": value for key, value in OwnNet().state_dict().items()}}, "own.pt")
    rows = compare(
        [distance_run, "zoo:OwnNet", OwnNet()], small_data, checkpoint="own.pt", attacks=["relaxed"], workers=0
    )
    assert [row["model"] for row in rows] == ["distance", "zoo:OwnNet", "OwnNet"]
    assert "relaxed" not in rows[1]
    assert rows[0]["certified"] == Run(distance_run).results()["certified"]
    assert rows[1]["clean"] == rows[2]["clean"]
    assert rows[1]["flops"] == 4 * 9 * 36 + 144 * 3


def test_a_timm_model_gets_its_own_normalisation():
    vit, colour = tiny_vit(num_classes=3), [(images.expand(-1, 3, -1, -1), labels) for images, labels in (TRAIN, TEST)]
    run = train(vit, *colour, no_aug=True, lr=0.01, mean=(0.2,) * 3, **QUICK)
    assert_same(run.model(colour[1][0]), vit((colour[1][0] - 0.2) / 0.5))
    assert run.results["clean"] > 80
    assert {evaluate(model, colour[1])["clean"] for model in (vit, run.model, run.folder)} == {run.results["clean"]}


@pytest.mark.parametrize(
    "model",
    [
        "linf_dist_tiny",
        Sequential(Distance(5, 32), MeanShift(32), DistanceHead(32, 2)),
        nn.Sequential(Distance(5, 32), MeanShift(32), Dense(32, 16, 0.1), nn.Tanh(), Dense(16, 2)),
        Sequential(Dense(5, 32), nn.ReLU(), Dense(32, 2)),
    ],
    ids=["family", "plain", "hybrid", "relu"],
)
@pytest.mark.slow
def test_rows_outside_the_unit_range(model):
    labels = torch.arange(400) % 2
    rows = 0.5 * torch.randn(400, 5) + 6 * labels[:, None] - 3
    with pytest.raises(UsageError, match="domain=None"):
        train(model, (rows, labels))
    sizes = {"model_kwargs": {"width": 32}} if isinstance(model, str) else {}
    run = train(model, (rows, labels), eps=1.5, domain=None, **QUICK | {"epochs": 8}, **sizes)
    assert run.results["images"] == 40
    assert 80 < run.results["certified"] <= run.results["pgd"]
    attacks = ["pgd", "autoattack"]
    results = evaluate(run.folder if sizes else run.model, (rows, labels), eps=6, attacks=attacks, limit=4)
    assert results["clean"] == 100
    assert results["worst_case"] <= 50


@pytest.mark.parametrize("form", OUTPUT_FORMS)
def test_logits_are_found_in_any_output(form):
    net = OwnNet()
    twin = copy.deepcopy(net)
    flags = {"adversary": "pixel", "attack_steps": 1, "eps": 0.1, "attacks": ["pgd"], **QUICK, "epochs": 1}
    ours, plain = (train(model, TRAIN, TEST, **flags).results for model in (Returning(net, form), twin))
    assert_same(net.state_dict(), twin.state_dict())
    assert (
        ours["pgd"]
        == plain["pgd"]
        == evaluate(Returning(net, form), TEST, attacks=["pgd"], eps=0.1, batch_size=16)["pgd"]
    )


def test_a_single_logit_is_the_score_of_class_one():
    net = nn.Linear(1, 1)
    net.weight.data[:], net.bias.data[:] = 1, -0.5
    results = evaluate(net, (torch.tensor([[0.1], [0.45], [0.9], [0.9]]), [0, 0, 1, 0]), eps=0.1)
    assert (results["clean"], results["pgd"]) == (75, 50)


def test_evaluate_leaves_a_module_as_it_was():
    net = OwnNet()
    net.out.eval()
    before = copy.deepcopy(net.state_dict()), [module.training for module in net.modules()]
    with torch.inference_mode():
        assert "pgd" in evaluate(net, TEST, eps=0.1)
    assert_same((net.state_dict(), [module.training for module in net.modules()]), before)
    assert all(parameter.grad is None for parameter in net.parameters())


def test_a_module_that_hides_its_distance_layers_is_told_why_it_has_no_proof():
    net = Returning(Sequential(nn.Flatten(), DistanceHead(64, 3)), "tuple")
    with pytest.warns(UserWarning, match="Returning.*Sequential"):
        results = evaluate(net, TEST, eps=0.1, limit=4)
    assert "relaxed" in results
    assert "certified" not in results


def test_a_run_on_objects_resumes_with_them(monkeypatch, capsys):
    def net():
        torch.manual_seed(0)
        return Sequential(nn.Flatten(), Distance(64, 16), MeanShift(16), DistanceHead(16, 3))

    whole, update = train(net(), TRAIN, TEST, **QUICK), Stepper.update
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "update", lambda self, step: (1 / (step - 10), update(self, step)))
        train(net(), TRAIN, TEST, experiment="broken", **QUICK)
    assert "model in Python; pass it again" in error_of(capsys, "train --resume runs/broken")
    for _ in range(2):  # the second time it has finished
        assert_same(train(net(), TRAIN, TEST, resume="runs/broken").model.state_dict(), whole.model.state_dict())


def test_a_run_folder_is_a_model_to_start_from(distance_run, small_data):
    run = train(distance_run, small_data, epochs=1, lr=0, weight_decay=0, attacks=[])
    assert_same(run.model.head.weight.data, load_file(distance_run / "model.safetensors")["head.weight"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: train(epohcs=3), "did you mean epochs"),
        (lambda: train(epochs=2.5), "epochs is 2.5"),
        (lambda: train(eps=8), "8/255"),
        (lambda: train(model_kwargs={"act": nn.GELU}), "act must be"),
        (lambda: train(3), "not 3"),
        (
            lambda: train(OwnNet(), DataLoader(TensorDataset(*TRAIN), collate_fn=default_collate.__call__)),
            r"loader\.dataset",
        ),
        (lambda: train(OwnNet(), TRAIN[0]), "a pair"),
        (lambda: train(OwnNet(), (TRAIN[0], TRAIN[1][1:])), "each of 128"),
        (lambda: train(OwnNet(), (255 * TRAIN[0], TRAIN[1])), r"\[0, 1\]"),
        (lambda: train(OwnNet(2), TRAIN), "3 class"),
        (lambda: train(OwnNet(), TRAIN, (TEST[0], TEST[1] + 1)), "range over 1 to 3"),
        (lambda: train(OwnNet(), Items([{"image": 0}])), "pairs"),
        (lambda: train(OwnNet(), TRAIN, data_dir="."), "twice"),
        (lambda: train(Sequential(Dense(4, 4), Distance(4, 3)), (np.zeros((9, 4)), [0, 1, 2] * 3)), "no rule"),
        (lambda: evaluate(OwnNet(), (2 * TEST[0] - 1, TEST[1])), r"\[0, 1\]"),
        (lambda: evaluate(OwnNet(), (torch.rand(2, 3, 8, 8), [0, 1])), r"shape \(3, 8, 8\)"),
        (lambda: evaluate(OwnNet(), TEST, attacks=["pdg"]), "pgd"),
        (lambda: evaluate(OwnNet(), TEST, limit=0), "limit is 0"),
        (lambda: evaluate(timm.create_model("linf_dist_tiny", width=8), (torch.rand(2, 9), [0, 1])), r"\(9,\)"),
        (lambda: train(lr=-1), "lr is -1"),
    ],
)
def test_mistakes_are_named_and_leave_nothing(call, message):
    with pytest.raises(UsageError, match=message):
        call()
    assert not Path("runs").exists()


def test_nan_never_counts_as_a_right_answer():
    net, rows = nn.Linear(1, 2), (torch.tensor([[0.0], [1.0]]), [0, 0])
    net.weight.data[:, 0], net.bias.data[:] = torch.tensor([torch.inf, 0]), 0
    with pytest.warns(UserWarning, match="NaN"):
        assert evaluate(net, rows)["clean"] == 50
    net.bias.data[0] = torch.nan
    with pytest.raises(UsageError, match="bias holds NaN"):
        evaluate(net, rows)


def test_a_runs_weights_load_into_a_model_behind_its_normalisation():
    run = train(linf_plugins.with_normalization(OwnNet(), [0.5], [0.2]), TRAIN, TEST, lr=0.02, **QUICK)
    fresh = linf_plugins.with_normalization(OwnNet(), [0.5], [0.2])
    assert evaluate(fresh, TEST, checkpoint=run.folder / "model.safetensors")["clean"] == run.results["clean"] > 90


def test_permuted_validation_labels_fail_the_run_but_do_not_lose_it():
    permuted = (TEST[0], (TEST[1] + 1) % 3)
    settings = {"model_kwargs": {"width": 32}, "eps": 0.01, "attacks": [], "experiment": "run", **QUICK}
    with pytest.raises(UsageError, match="number their classes differently"):
        train(None, TRAIN, permuted, **settings)
    assert not Run(Path("runs/run")).finished
    assert train(None, TRAIN, permuted, resume="runs/run", check_class_order=False).results["clean"] < 10
