"""Each image's verdict under attack."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torchattacks
from helpers import assert_same, scrambled
from torch import nn

from linf_plugins import UsageError, certify, evaluate
from linf_plugins.evaluation import ATTACKS
from linf_plugins.evaluation.results import confidence_interval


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
    proof = certify(model, images, labels, eps=0.01)
    assert 0 < proof.certified.sum() < 80
    assert_same(torch.cat(attacked), images[(proof.prediction == labels) & (audit | ~proof.certified)])


def test_verdicts_are_ordered_for_every_image_and_nothing_is_disturbed(problem):
    model, images, labels = problem
    state = torch.get_rng_state()
    flags = verdicts(model, images, labels, 0.03, ["pgd", "relaxed"], audit=True)
    for clean, pgd, relaxed, worst, certified in zip(*flags.values(), strict=True):
        assert certified <= worst == min(pgd, relaxed)
        assert max(pgd, relaxed) <= clean
    assert sum(flags["relaxed"]) < sum(flags["clean"]) > sum(flags["pgd"])
    assert torch.equal(torch.get_rng_state(), state)
    assert all(p.grad is None and p.requires_grad for p in model.parameters())


def test_an_attack_cannot_exceed_its_budget(problem, monkeypatch):
    model, images, labels = problem
    replace_pgd(monkeypatch, lambda model, images, *_: 1 - images)
    results = verdicts(model, images, labels, 1e-6, ["pgd"], audit=True)
    assert results["pgd"] == results["clean"]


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


def test_pgd_takes_its_steps_and_restarts():
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    images = torch.rand(4, 1, 8, 8)
    steps = []
    net.register_forward_pre_hook(lambda _, args: steps.append(args[0].clone()) if args[0].requires_grad else None)
    evaluate(net, (images, net(images).argmax(1)), eps=1e-5, attacks="pgd", pgd_steps=3, pgd_restarts=2)
    assert len(steps) == 22 + 2 * 4  # the probe takes 22, and each restart one more to look for stranded features
    assert not torch.equal(steps[-8], steps[-4])


def test_autoattack_logs_nothing_about_zero_gradients(caplog):
    class Rounding(nn.Module):
        def forward(self, x):
            return 4 * (255 * x).round().flatten(1)[:, :2] / 255

    images = torch.tensor([0.5, 0.45, 0, 0]).reshape(1, 1, 2, 2)
    assert evaluate(Rounding(), (images, [0]), eps=0.2, attacks=["autoattack"])["autoattack"] == 0
    assert not caplog.records


def linear_problem(column):
    """Return a linear model, rows whose last feature is `column` and is ignored, labels, and the true worst case."""
    model = nn.Linear(4, 2, bias=False).eval()
    model.weight.data = torch.tensor([[0.0, 0, 0, 0], [1, -2, 1, 0]])
    rows = torch.cat([torch.randn(len(column), 3), column[:, None]], 1)
    margins = model(rows)[:, 1].detach()
    return model, rows, (margins > 0).long(), (margins.abs() > 4 * 0.2).tolist()


@pytest.mark.parametrize("attack", ["pgd", "reversed", pytest.param("autoattack", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "column",
    [torch.tensor([-9999999.0] + [0] * 39), torch.linspace(0, 1e7, 40), torch.linspace(-1e30, 1e30, 40)],
    ids=["one sentinel", "wide spread", "huge values"],
)
def test_large_values_do_not_round_the_budget_away(attack, column, monkeypatch):
    def in_reverse(model, images, labels, eps):
        assert 0 <= images.min() <= images.max() <= 1
        return torchattacks.FGSM(model, eps)(images.flip(0), labels.flip(0)).flip(0)

    monkeypatch.setitem(ATTACKS, "reversed", replace(ATTACKS["pgd"], run=in_reverse))
    model, rows, labels, truth = linear_problem(column)
    assert 10 < sum(truth) < 35
    assert verdicts(model, rows, labels, 0.2, [attack], domain=None)["worst_case"] == truth


@pytest.mark.parametrize("eps", [3.0, 200.0])
def test_attacks_respect_the_ends_of_the_domain(eps):
    rows = (255 * torch.rand(60, 6)).round().where(torch.rand(60, 6) < 0.5, 0)
    model = nn.Linear(6, 2).eval()
    model.weight.data = torch.tensor([[0.0] * 6, [1, 1, 1, 1, -0.1, -0.1]])
    model.bias.data = torch.tensor([0, -250.0 if eps < 100 else 46.0])
    weight = model.weight[1].detach()
    labels = model(rows).argmax(1)
    worst = (rows - eps * (2 * labels[:, None] - 1) * weight.sign()).clamp(0, 255)
    truth = (model(worst).argmax(1) == labels).tolist()
    assert 0 < sum(truth) < 60
    assert verdicts(model, rows, labels, eps, ["pgd"], domain=(0, 255))["pgd"] == truth


@pytest.mark.parametrize("eps", [[0.1, 0.1, 0.2, 0.3], torch.full((4,), 0.1), torch.full((4, 1, 1), 0.1)])
def test_one_radius_per_feature_is_refused(eps):
    model, rows, labels, _ = linear_problem(torch.zeros(10))
    with pytest.raises(UsageError, match="one radius for all features"):
        evaluate(model, (rows, labels), eps=eps, domain=None)


def test_a_list_of_radii_gives_results_for_each_distinct_radius():
    model, rows, labels, _ = linear_problem(torch.zeros(10))
    results = evaluate(model, (rows, labels), eps=torch.tensor([0.5, 0.25, 0.5]), domain=None)
    assert [each["eps"] for each in results] == [0.5, 0.25]


def test_an_unwritable_output_is_refused_before_the_model_runs(problem):
    model, images, labels = problem
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    for output in ("missing/out.json", "x" * 300 + ".json"):
        with pytest.raises(UsageError, match="json"):
            evaluate(model, (images, labels), json=output)


def test_wilson_interval():
    assert confidence_interval(50, 100) == pytest.approx((40.383, 59.617), abs=1e-3)
    assert confidence_interval(0, 10) == pytest.approx((0, 27.753), abs=1e-3)
