"""A layer, a family, a method and an attack, all added from outside the package."""

import importlib
from functools import cache
from pathlib import Path

import pytest
import timm
import torch
from helpers import linf, toy_tensors
from torch import nn

from linf_plugins import UsageError, certify, compare, extend, train
from linf_plugins.evaluation import ATTACKS
from linf_plugins.runs import Run, read_json


@cache
def imported_plugin():
    """Its attack is taken out again, or every later comparison would run it."""
    return importlib.import_module("api.outside_package"), ATTACKS.pop("one-step")


@pytest.fixture(autouse=True)
def plugin(monkeypatch):
    module, attack = imported_plugin()
    monkeypatch.setitem(ATTACKS, "one-step", attack)
    return module


def test_a_family_with_a_new_layer_is_trained_saved_proved_and_met_by_a_new_attack(small_data, capsys):
    flags = "train --model halving_net --experiment run --epochs 12 -b 16 --eps 0.03 --attacks one-step --data-dir"
    assert linf(flags, small_data) == 0
    results = Run(Path("runs/run")).results()
    assert 80 < results["certified"] <= results["one-step"] and results["settings"]["lr"] == 0.07
    assert "One step" in capsys.readouterr().out

    model, (images, labels) = timm.create_model("local-dir:runs/run", pretrained=True).eval(), toy_tensors(9)
    first, second = model(images).topk(2).values.T
    expected = (first - second) / 2 / (0.5 * model.normalize.scale.max())
    torch.testing.assert_close(certify(model, images, labels, 0).radius, expected.detach(), rtol=0, atol=1e-5)

    (row,) = compare(["runs/run"], eps=0.3, attacks=["one-step"], audit=True, json="table.json")
    assert row["one-step"] < row["clean"] and row["flops"] == 64 * 64 + 64 + 64 * 3
    assert read_json(Path("table.json"))["rows"][0]["one-step"] == row["one-step"]


@pytest.mark.parametrize(("shift", "clean"), [(0, 100), (1, 0)])
def test_a_method(shift, clean):
    net, settings = nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), {"epochs": 6, "batch_size": 16, "lr": 0.05}
    run = train(net, toy_tensors(), method="shifted", method_kwargs={"shift": shift}, **settings)
    assert run.results["clean"] == clean and "train_largest_logit" in Run(run.folder).summary()[0]


def test_a_subclass_inherits_no_rule(plugin):
    class Doubling(plugin.Halve):
        def forward(self, x):
            return 2 * x

    with pytest.raises(UsageError, match="Doubling.*register_layer"):
        certify(nn.Sequential(Doubling()).eval(), torch.rand(1, 2), [0], 0.1)


def test_what_would_change_a_proof_or_a_result_cannot_be_registered(plugin):
    class OwnForward(plugin.HalvingNet):
        def forward(self, x):
            return -super().forward(x)

    for register in (
        lambda: extend.register_family(OwnForward),
        lambda: extend.register_layer(nn.ReLU, lambda layer, box: box),
        lambda: extend.register_attack("certified", print),
        lambda: extend.register_method("pyramid", print),
    ):
        with pytest.raises(UsageError):
            register()
