import csv
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import assert_same, linf, scrambled
from torch import nn

from linf_plugins import certify, evaluate
from linf_plugins.evaluation import ATTACKS, evaluator
from linf_plugins.evaluation.results import confidence_interval
from linf_plugins.runs import read_json


@pytest.fixture
def problem():
    """A model, and images of which some are wrong, some certified and some neither."""
    model, images = scrambled("linf_dist_tiny", num_classes=4, std=0.1), torch.rand(96, 1, 2, 2)
    model.head.bias.data += model(images).mean(0)
    labels = model(images).argmax(1)
    labels[::6] = (labels[::6] + 1) % 4
    return model, images, labels


def replace_pgd(monkeypatch, run):
    monkeypatch.setitem(ATTACKS, "pgd", replace(ATTACKS["pgd"], run=run))


def verdicts(model, images, labels, eps, attacks, **settings):
    """Each measure's verdict on each image."""
    evaluate(model, (images, labels), eps=eps, attacks=attacks, batch_size=16, per_image="images.csv", **settings)
    rows = list(csv.DictReader(Path("images.csv").read_text().splitlines()))
    return {key: [row[key] == "1" for row in rows] for key in list(rows[0])[5:]}


@pytest.mark.parametrize("audit", [False, True])
def test_only_undecided_images_are_attacked(problem, audit, monkeypatch):
    (model, images, labels), attacked = problem, []
    replace_pgd(monkeypatch, lambda model, images, *_: attacked.append(images) or images)
    verdicts(model, images, labels, 0.01, ["pgd"], audit=audit)
    proof = certify(model, images, labels, 0.01)
    assert 0 < proof.certified.sum() < 80
    assert_same(torch.cat(attacked), images[(proof.prediction == labels) & (audit | ~proof.certified)])


def test_verdicts_are_ordered_for_every_image_and_nothing_is_disturbed(problem):
    model, images, labels = problem
    state = torch.get_rng_state()
    flags = verdicts(model, images, labels, 0.03, ["pgd", "relaxed"], audit=True)
    for clean, pgd, relaxed, worst, certified in zip(*flags.values(), strict=True):
        assert certified <= worst == min(pgd, relaxed) and max(pgd, relaxed) <= clean
    assert sum(flags["relaxed"]) < sum(flags["clean"]) > sum(flags["pgd"])
    assert torch.equal(torch.get_rng_state(), state) and all(
        p.grad is None and p.requires_grad for p in model.parameters()
    )


def test_an_attack_cannot_exceed_its_budget(problem, monkeypatch):
    model, images, labels = problem
    replace_pgd(monkeypatch, lambda model, images, *_: 1 - images)
    results = verdicts(model, images, labels, 1e-6, ["pgd"], audit=True)
    assert results["pgd"] == results["clean"]


def test_the_audit_fails_loudly_on_a_false_certificate(distance_run, monkeypatch, capsys):
    monkeypatch.setattr(evaluator, "certify", lambda model, images, labels, *_: certify(model, images, labels, 0))
    assert linf("eval --eps 0.5 --audit --json out.json", distance_run) == 3
    assert "CERTIFICATE BROKEN" in capsys.readouterr().err and not Path("out.json").exists()


@pytest.mark.parametrize("classes", [2, 8])
def test_autoattack_finishes_on_few_classes(classes):
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, classes)).eval()
    images = (0.2 + 0.6 * torch.rand(6, 1, 4, 4)).contiguous(memory_format=torch.channels_last)
    logits, weight = model(images).detach(), model[1].weight.detach()
    labels = logits.argmax(1)
    reach = (logits.amax(1, keepdim=True) - logits) / (weight[labels, None] - weight).abs().sum(-1)
    radius = reach.nan_to_num(torch.inf).amin(1)  # exact, for a linear model
    eps = float(radius.sort().values[1:3].mean())
    assert verdicts(model, images, labels, eps, ["autoattack"])["autoattack"] == (radius > eps).tolist()


def test_a_killed_evaluation_goes_on_where_it_stopped(distance_run, monkeypatch):
    pgd, calls = ATTACKS["pgd"].run, []

    def counted(*args):
        calls.append(len(args[1]))
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return pgd(*args)

    replace_pgd(monkeypatch, counted)
    command, stop_at = ("eval --attacks pgd --audit -b 8 --eps 0.15", distance_run), None
    assert linf(*command, "--per-image whole.csv") == 0
    whole, stop_at = len(calls), len(calls) + 4
    assert linf(*command) == 130
    assert linf(*command, "--per-image resumed.csv --json out.json") == 0
    assert len(calls) == 2 * whole + 2 and Path("resumed.csv").read_text() == Path("whole.csv").read_text()
    assert read_json(Path("out.json"))["images"] == 45 and not list(Path("cache").glob("*/evaluations/*"))


def test_wilson_interval():
    assert confidence_interval(50, 100) == pytest.approx((40.383, 59.617), abs=1e-3)
    assert confidence_interval(0, 10) == pytest.approx((0, 27.753), abs=1e-3)
