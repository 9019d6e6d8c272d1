import pytest
import torch
from helpers import assert_same, scrambled

from linf_plugins.layers import Distance, MeanShift, UnitDense, recompute_means


def test_identity_init_passes_the_input_through():
    x = torch.randn(4, 6)
    assert_same(Distance(6, 12, diagonal=-20)(x), (x + 20).repeat(1, 2))
    assert Distance(6, 5).weight.min() > -6  # too few outputs for an identity


def test_mean_shift_centres_values_and_gradients():
    layer, x = MeanShift(3), torch.randn(5, 3, requires_grad=True)
    layer(x).backward(torch.randn(5, 3))
    assert_same(x.grad.sum(0), torch.zeros(3), rtol=0, atol=1e-6)
    assert_same(layer.running_mean, 0.1 * x.mean(0), rtol=1e-6, atol=1e-7)
    assert_same(layer.eval()(x), x - layer.running_mean)


def test_recomputed_means_are_the_exact_networks():
    model, images = scrambled("linf_dist_tiny"), torch.rand(12, 1, 2, 2)
    recompute_means(model, images.split(4))
    first, shift = model.blocks[0]
    assert_same(shift.running_mean, first(model.normalize(images).flatten(1)).mean(0), rtol=1e-5, atol=1e-6)
    assert shift.momentum == 0.1 and not shift.training


def test_unit_rows_have_norm_one():
    assert UnitDense(9, 4).affine(torch.float64)[0].abs().sum(1).tolist() == pytest.approx([1] * 4)
