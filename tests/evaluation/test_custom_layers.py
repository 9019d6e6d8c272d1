"""A user's own layers: the spot check of their certificates, and their FLOPs."""

from pathlib import Path

import pytest
import torch
from helpers import linf
from torch import nn

import linf_plugins
from linf_plugins import BrokenCertificate, compare, evaluate, extend
from linf_plugins.certification.rules import RULES
from linf_plugins.evaluation import measurement
from linf_plugins.layers import DistanceHead, Sequential


class Double(nn.Module):
    def forward(self, x):
        return 2 * x


def sound_rule(layer, box):
    return extend.Interval(layer(box.lower), layer(box.upper))


def narrow_rule(layer, box):
    """Return a box that is only 90% as wide as it must be."""
    slack = 0.1 * (box.upper - box.lower)
    return extend.Interval(layer(box.lower) + slack, layer(box.upper) - slack)


@pytest.fixture
def model():
    """Class 1 lies above 0.5."""
    head = DistanceHead(1, 2)
    head.weight.data = torch.tensor([[0.0], [2.0]])
    yield Sequential(Double(), head).eval()
    RULES.pop(Double, None)


ROWS = torch.linspace(0, 1, 400)[:, None]
DATA = ROWS, (ROWS[:, 0] > 0.5).long()


@pytest.mark.parametrize("settings", [{}, {"attacks": []}, {"batch_size": 7}, {"audit": True}])
def test_an_unsound_rule_fails_the_evaluation_and_is_named(settings, model):
    extend.register_layer(Double, narrow_rule)
    with pytest.raises(BrokenCertificate, match="rules registered for Double"):
        evaluate(model, DATA, eps=0.1, json="out.json", **settings)
    assert not Path("out.json").exists()


def test_an_unsound_rule_fails_the_radius_curve(model):
    extend.register_layer(Double, narrow_rule)
    with pytest.raises(BrokenCertificate, match="Double"):
        linf_plugins.plot("radius", model, DATA, eps=0.1, attacks="pgd")


def test_a_sound_rule_passes_the_spot_check(model):
    extend.register_layer(Double, sound_rule)
    results = evaluate(model, DATA, eps=0.1)
    assert results["spot_checked"] == 32
    assert results["certified"] == results["worst_case"] == 80


@pytest.mark.parametrize("audit", ["", "--audit"])
def test_the_command_exits_with_status_3_on_a_false_certificate(audit, distance_run, monkeypatch, capsys):
    prove = measurement.prove
    monkeypatch.setattr(
        measurement, "prove", lambda model, images, labels, _, ends: prove(model, images, labels, 0, ends)
    )
    assert linf("eval --eps 0.5", audit, distance_run) == 3
    assert "bug in linf_plugins" in capsys.readouterr().err


def flops_of(model):
    return compare([model], DATA, eps=0.1, attacks=[], output="out")[0]["flops"]


@pytest.mark.parametrize(("rule", "expected"), [(None, None), (lambda layer, output: output.numel(), 3)])
def test_flops_are_unknown_without_a_rule(rule, expected, model):
    extend.register_layer(Double, sound_rule, flops=rule)
    assert flops_of(model) == expected


class Manhattan(nn.Module):
    def __init__(self, use_matmul):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(3, 4))
        self.use_matmul = use_matmul

    def forward(self, x):
        return x @ self.weight.T if self.use_matmul else (x[:, None] - self.weight).abs().sum(2)


@pytest.mark.parametrize(("use_matmul", "expected"), [(False, None), (True, 4 + 12)])
def test_flops_are_unknown_if_the_counter_misses_a_layers_weights(use_matmul, expected):
    model = nn.Sequential(nn.Linear(1, 4), Manhattan(use_matmul))
    assert compare([model], DATA, check_class_order=False, output="out")[0]["flops"] == expected
