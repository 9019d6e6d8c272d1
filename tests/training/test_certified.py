import math

import bound_propagation
import pytest
import torch
from helpers import assert_same, scrambled
from torch import nn

from linf_plugins.certification import Interval
from linf_plugins.layers import Dense, DenseConv
from linf_plugins.training.methods import margin_losses as losses
from linf_plugins.training.methods.certified import CertifiedTask, lp_decay_
from linf_plugins.training.methods.margin_losses import least_margins
from linf_plugins.training.optimizers import OptimizerConfig
from linf_plugins.training.schedules import learning_rates

MARGINS, TARGET = torch.tensor([[0.0, 0.5, 3.0], [-1.0, 0.0, 1.0]]), torch.tensor([0, 1])


def test_losses_by_hand():
    assert losses.hinge((MARGINS - 2).scatter(1, TARGET[:, None], 0), mix=0.75).mean() == pytest.approx(
        0.75 * (1.5 + 3) / 2 + 0.25 * (1.5 + 4) / 6
    )
    entropy = (math.log(1 + math.exp(-1) + math.exp(-6)) + math.log(1 + math.exp(2) + math.exp(-2))) / 2
    assert losses.scaled(MARGINS, TARGET, 2, torch.tensor(2.0), 0.1).mean() == pytest.approx(
        (0.75 + 1) / 2 + 0.1 * entropy
    )
    assert losses.interval(0 * MARGINS, 2 * MARGINS, TARGET, 0.25).mean() == pytest.approx(
        0.25 * entropy + 0.75 * math.log(3)
    )


@pytest.mark.parametrize("p", [2, 8, 100, math.inf])
def test_lp_decay_follows_the_formula(p):
    weight = torch.randn(5, 40)
    share = weight.double().abs() / weight.double().norm(p, dim=1, keepdim=True)
    expected = weight - 0.1 * share ** (p - 2) * weight
    lp_decay_(weight, p, 0.1)
    assert_same(weight.double(), expected, rtol=0, atol=1e-5)


def test_schedules_are_functions_of_progress():
    settings = dict(relaxed_fraction=0.25, exact_fraction=0.25, ce_start=1, ce_end=0.01, eps_warmup=0.5)
    task = CertifiedTask(scrambled("linf_dist_tiny"), 0.1, 1, p_start=8, p_end=1000, **settings)
    seen = [(task.before_step(t)["p"], task.ce_weight, task.eps_scale) for t in (0.75, 0, 0.25, 0.5)]
    assert seen == [(math.inf, 0.01, 1), (8, 1, 0), (8, 1, 0.5), (89, pytest.approx(0.1), 1)]


def test_log_sum_exp_hands_over_to_lp_and_then_to_infinity():
    settings = dict(
        relaxation="lse", relaxed_fraction=0, exact_fraction=0.2, lse_share=0.5, temperature_start=2, temperature_end=32
    )
    task = CertifiedTask(scrambled("linf_dist_tiny"), 0.1, 1, p_start=8, p_end=1000, **settings)
    assert [task.before_step(t).get("temperature") for t in (0, 0.2, 0.4, 0.9)] == [2, 8, None, None]


def test_learning_rate_holds_and_then_follows_a_cosine():
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1.0)
    step_to = learning_rates(optimizer, OptimizerConfig(warmup_fraction=0, lr_hold=0.2), epochs=10, steps_per_epoch=10)
    assert [step_to(step) or optimizer.param_groups[0]["lr"] for step in (0, 20, 60, 100)] == pytest.approx(
        [1, 1, 0.5, 0]
    )


def as_dense(conv, shape):
    """The same map over flattened images, read off from what it does to each pixel alone."""
    pixels = torch.eye(shape.numel()).reshape(-1, *shape)
    bias = conv(0 * pixels[:1]).flatten()
    dense = Dense(shape.numel(), len(bias))
    dense.weight.data, dense.bias.data = (conv(pixels).flatten(1) - bias).T * shape.numel() ** 0.5, bias
    return dense


@pytest.mark.parametrize("share", [None, torch.tensor(1.0)])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(3, 1, 1), (3, 2, 1), ((2, 3), 2, 0)])
def test_a_convolution_is_bounded_as_its_matrix_is(kernel, stride, padding, share):
    first, second = DenseConv(2, 3, kernel, stride, padding), DenseConv(3, 2, 1)
    nn.init.normal_(first.bias), nn.init.normal_(second.bias)
    images, target = torch.randn(6, 2, 5, 6), torch.arange(6) % 3
    head = Dense(second(first(images))[0].numel(), 3)
    box = Interval(images - 0.1, images + 0.1)
    matrices = as_dense(first, images.shape[1:]), nn.ReLU(), as_dense(second, first(images).shape[1:])
    ours = least_margins([first, nn.ReLU(), second, nn.ReLU(), nn.Flatten(), head], box, target, share)
    assert_same(ours, least_margins([nn.Flatten(), *matrices, nn.ReLU(), head], box, target, share), rtol=0, atol=1e-4)
    assert torch.autograd.grad(ours.sum(), first.weight)[0].abs().sum() > 0
    assert_same(first(images), first.eval()(images), rtol=0, atol=1e-5)


@torch.no_grad()
def test_ibp_and_crown_ibp_agree_with_an_independent_library():
    layers = [Dense(4, 8), nn.ReLU(), Dense(8, 8), nn.ReLU(), Dense(8, 3)]
    theirs = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 3))
    for ours, linear in zip(layers[::2], theirs[::2], strict=True):
        ours.bias.normal_(std=0.3)
        linear.weight.data, linear.bias.data = ours.affine(torch.float32)
    theirs[-1].weight.data, theirs[-1].bias.data = (
        theirs[-1].weight[1] - theirs[-1].weight,
        theirs[-1].bias[1] - theirs[-1].bias,
    )
    centre, target = torch.randn(20, 4), torch.ones(20, dtype=torch.long)
    bounded = bound_propagation.BoundModelFactory(adaptive_relu=True).build(theirs)
    region = bound_propagation.HyperRectangle.from_eps(centre, 0.3)
    for share, expected in ((None, bounded.ibp(region)), (torch.tensor(1.0), bounded.crown_ibp(region).concretize())):
        assert_same(
            least_margins(layers, Interval(centre - 0.3, centre + 0.3), target, share),
            expected.lower,
            rtol=0,
            atol=1e-5,
        )
