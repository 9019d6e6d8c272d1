import pytest
import torch
from torch import nn

from linf_plugins import UsageError
from linf_plugins.certification.rules import RULES
from linf_plugins.extend import Interval, check_layer, register_layer


@pytest.fixture(autouse=True)
def temporary_rules():
    before = set(RULES)
    yield
    for kind in set(RULES) - before:
        del RULES[kind]


def through_ends(layer, box):
    return Interval(layer(box.lower), layer(box.upper))


def new_layer(function, interval=through_ends, **rules):
    kind = type("MyLayer", (nn.Module,), {"forward": lambda self, x: function(x)})
    register_layer(kind, interval, **rules)
    return kind()


def triple(x):
    return 3 * x


def rounded(gain):
    return lambda layer, drift: drift.rounded(layer(drift.value), gain)


def in_float64(layer, box):
    return Interval(layer(box.lower.double()).float(), layer(box.upper.double()).float())


def forgets_earlier_layers(layer, drift):
    return drift._replace(offset=0 * drift.offset).rounded(layer(drift.value), 3)


def test_correct_rules_pass_and_leave_the_random_state_alone():
    layer = new_layer(triple, drift=rounded(3), gain=lambda layer: 3, training=through_ends)
    inputs = torch.rand(64, 8)
    state = torch.get_rng_state()
    check_layer(layer, inputs)
    assert torch.equal(torch.get_rng_state(), state)


WRONG = {
    "a small gain": (triple, {"gain": lambda layer: 2.9}, "gain rule of MyLayer fails: it is 2.9"),
    "a large gain": (triple, {"gain": lambda layer: 6, "drift": rounded(3)}, "gain rule"),
    "a gain in the wrong norm": (lambda x: x.cumsum(1), {"gain": lambda layer: 8**0.5}, "gain rule"),
    "a small slope": (triple, {"drift": rounded(2.99)}, "drift rule"),
    "a dropped offset": (triple, {"drift": forgets_earlier_layers}, "drift rule"),
    "another value": (triple, {"drift": lambda layer, drift: drift.rounded(drift.value, 3)}, "bit for bit"),
    "not monotone": (torch.abs, {}, "interval rule.*outside its bounds$"),
    "an interval without rounding": (lambda x: x * 0.1 + 0.7, {"interval": in_float64}, "interval rule.*rounding"),
    "a drift without rounding": (
        lambda x: x + 0.1,
        {"drift": lambda layer, drift: drift.exact(layer(drift.value))},
        "drift rule.*rounding",
    ),
    "loose bounds": (torch.tanh, {"interval": lambda layer, box: Interval(0 * box[0] - 1, 0 * box[0] + 1)}, "tight"),
    "training": (triple, {"training": lambda layer, box: box}, "training rule"),
    "plain": (triple, {"plain": nn.Identity}, "plain rule"),
    "affine": (triple, {"affine": lambda layer, dtype: (torch.eye(8, dtype=dtype), 0)}, "affine rule"),
    "lines": (torch.relu, {"lines": lambda layer, box: (0, 1, 0)}, "lines rule"),
    "transposed": (triple, {"transposed": lambda layer, slopes, shape: (slopes, 0)}, "transposed rule"),
}


@pytest.mark.parametrize("mistake", WRONG)
def test_a_wrong_rule_is_named(mistake):
    function, rules, message = WRONG[mistake]
    with pytest.raises(UsageError, match=message):
        check_layer(new_layer(function, **rules), torch.rand(64, 8))


def test_a_rule_that_holds_only_for_the_initial_parameters_fails():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(8))

        def forward(self, x):
            return x * self.weight

    register_layer(Scale, through_ends)
    layer = Scale()
    with pytest.raises(UsageError, match="interval rule of Scale fails once noise is added"):
        check_layer(layer, torch.rand(64, 8))
    assert layer.training
    assert (layer.weight == 1).all()


def test_a_gain_that_holds_only_for_small_parameters_fails():
    class ExpScale(nn.Module):
        def __init__(self):
            super().__init__()
            self.log_scale = nn.Parameter(torch.tensor(-5.0))

        def forward(self, x):
            return x * self.log_scale.exp()

    register_layer(ExpScale, through_ends, gain=lambda layer: 1)
    with pytest.raises(UsageError, match="gain rule of ExpScale fails once noise is added"):
        check_layer(ExpScale(), torch.rand(64, 8))


def test_a_gain_that_holds_only_for_the_initial_statistics_fails():
    class Rescale(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("std", torch.ones(()))

        def forward(self, x):
            if self.training:
                self.std.lerp_(x.std(), 0.1)
            return x / self.std

    register_layer(Rescale, through_ends, gain=lambda layer: 1)
    with pytest.raises(UsageError, match="gain rule of Rescale fails once training has updated its buffers"):
        check_layer(Rescale(), torch.rand(64, 8))


def test_a_layer_without_rules_is_refused():
    with pytest.raises(UsageError, match="register_layer"):
        check_layer(nn.GELU(), torch.rand(4, 8))
