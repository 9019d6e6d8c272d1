"""An interrupted evaluation resumes, and never reuses verdicts that might have changed."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import linf
from torch import nn

from linf_plugins import evaluate
from linf_plugins.evaluation import ATTACKS
from linf_plugins.evaluation.attacks import Attacker, Journal

DATA = torch.full((8, 2), 0.5), [0] * 8


class Peak(nn.Module):
    """Its argument changes its verdicts, but neither its weights nor its clean logits."""

    def __init__(self, fragile=False):
        super().__init__()
        self.fragile = fragile

    def forward(self, x):
        margin = 2 - (x - 0.5).abs().sum(1) * (100 if self.fragile else 0.1)
        return torch.stack([margin, 0 * margin], 1)


@pytest.fixture
def interrupted(monkeypatch):
    """Every evaluation leaves its journal behind, as if it had been killed."""
    monkeypatch.setattr(Journal, "discard", lambda self: None)


@pytest.mark.parametrize(("is_built_in", "repeated_batches"), [(True, 1), (False, 2)])
def test_a_killed_evaluation_resumes(is_built_in, repeated_batches, distance_run, monkeypatch):
    attack = Attacker.attack
    calls = []

    def counted(*args):
        calls.append(args)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return attack(*args)

    monkeypatch.setattr(Attacker, "attack", counted)
    if not is_built_in:
        pgd = ATTACKS["pgd"]
        monkeypatch.setitem(ATTACKS, "pgd", replace(pgd, run=lambda *args: pgd.run(*args)))
    command = "eval --attacks pgd --audit -b 8 --eps 0.15", distance_run
    stop_at = None
    assert linf(*command, "--per-image whole.csv") == 0
    batches = len(calls)
    stop_at = batches + 4
    assert linf(*command) == 130
    assert linf(*command, "--per-image resumed.csv") == 0
    assert len(calls) == 2 * batches + repeated_batches
    assert Path("resumed.csv").read_text() == Path("whole.csv").read_text()
    assert not list(Path("cache").glob("*/evaluations/*"))


def test_other_model_arguments_get_new_verdicts(interrupted):
    Path("nets.py").write_text(f"from {__name__} import Peak")
    scores = [evaluate("nets:Peak", DATA, eps=0.1, model_kwargs={"fragile": each})["pgd"] for each in (False, True)]
    assert scores == [100, 0]


def score_of(run, monkeypatch, data=DATA):
    monkeypatch.setitem(ATTACKS, "mine", replace(ATTACKS["pgd"], run=run))
    return evaluate(Peak(fragile=True), data, eps=0.1, attacks=["mine"], batch_size=2)["mine"]


def test_an_attack_whose_variables_changed_gets_new_verdicts(interrupted, monkeypatch):
    def shift(model, images, labels, eps):
        return images + strength * eps

    strength = 0
    assert score_of(shift, monkeypatch) == 100
    strength = 1
    assert score_of(shift, monkeypatch) == 0


def test_an_edited_attack_gets_new_verdicts_even_if_its_first_batch_is_unchanged(interrupted, monkeypatch):
    def before(model, images, labels, eps):
        return images

    def after(model, images, labels, eps):
        return images + eps * (len(images) == 1)

    data = DATA[0][:5], DATA[1][:5]
    assert score_of(before, monkeypatch, data) == 100
    assert score_of(after, monkeypatch, data) == 80
