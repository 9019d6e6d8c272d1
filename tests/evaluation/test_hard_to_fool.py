"""The default evaluation, on models that keep an ordinary one's predictions and hide its gradients."""

import copy

import pytest
import torch
from helpers import toy_tensors
from torch import nn

import linf_plugins
from linf_plugins import UsageError, evaluate

TEST = toy_tensors(60, seed=1)
EPS = 0.145


class Changed(nn.Module):
    def __init__(self, net, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.net, self.before, self.after = net, before, after

    def forward(self, x):
        return self.after(self.net(self.before(x)))


class WithoutGradients(Changed):
    @torch.no_grad()
    def forward(self, x):
        return self.net(x)


@pytest.fixture(scope="module")
def ordinary():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 3))
    optimizer, (images, labels) = torch.optim.Adam(net.parameters(), 0.01), toy_tensors()
    for _ in range(100):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(images), labels).backward()
        optimizer.step()
    return net.eval()


@pytest.fixture(scope="module")
def truth(ordinary):
    results = evaluate(ordinary, TEST, eps=EPS)
    assert results["clean"] == 100 and 10 < results["worst_case"] < 60
    assert "square" not in results  # it costs nothing where the gradients serve
    return results["worst_case"]


@pytest.mark.parametrize(
    "disguise",
    [
        lambda net: Changed(net, before=lambda x: (255 * x).round() / 255),
        lambda net: Changed(net, before=lambda x: x + 0.002 * torch.sin(1e5 * x)),
        lambda net: Changed(net, before=lambda x: torch.from_numpy(x.detach().numpy())),
        WithoutGradients,
    ],
    ids=["rounding", "rough", "through numpy", "no_grad"],
)
def test_useless_gradients_bring_an_attack_that_needs_none(disguise, ordinary, truth):
    results = evaluate(disguise(ordinary), TEST, eps=EPS)
    assert results["gradients_mislead"] and abs(results["worst_case"] - truth) < 10 < results["pgd"] - truth


@pytest.mark.parametrize("scale", [1e-3, 100, 1e6])
def test_the_scale_of_the_logits_does_not_matter(scale, ordinary, truth):
    assert evaluate(Changed(ordinary, after=lambda logits: scale * logits), TEST, eps=EPS)["worst_case"] == truth


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_are_evaluated(dtype, ordinary, truth):
    assert abs(evaluate(copy.deepcopy(ordinary).to(dtype), TEST, eps=EPS)["worst_case"] - truth) < 6


def test_a_random_model_is_refused_also_before_training(ordinary):
    noisy = Changed(copy.deepcopy(ordinary), before=lambda x: x + 0.1 * torch.randn_like(x))
    for call in (evaluate, linf_plugins.train):
        with pytest.raises(UsageError, match="other logits each time"):
            call(noisy, TEST)


def test_train_runs_the_attacks_that_eval_runs(distance_run, capsys):
    measures = ("worst_case", "clean", "pgd", "relaxed", "certified")
    trained, evaluated = linf_plugins.train(resume=distance_run).results, evaluate(distance_run)
    assert [trained[key] for key in measures] == [evaluated[key] for key in measures]
    for words in (["train", "--resume"], ["eval"]):
        assert linf_plugins.main([*words, str(distance_run)]) == 0
        assert capsys.readouterr().out.splitlines()[3].startswith("worst case")
