import itertools

import pytest
import torch
from helpers import assert_same, scrambled

from linf_plugins.layers import Distance, DistanceConv, MeanShift, Standardize, UnitDense, recompute_means


def test_identity_init_passes_the_input_through():
    x = torch.randn(4, 6)
    assert_same(Distance(6, 12, diagonal=-20)(x), (x + 20).repeat(1, 2))
    assert Distance(6, 5).weight.min() > -6  # too few outputs for an identity


@pytest.mark.parametrize("stride", [1, 2])
def test_a_convolution_takes_the_distance_to_each_padded_patch(stride):
    layer, x = DistanceConv(2, 3, (3, 3), stride, padding=1, diagonal=0), torch.randn(4, 2, 5, 6)
    padded, filters, result = torch.nn.functional.pad(x, [1] * 4), layer.weight.reshape(3, 2, 3, 3), layer(x)
    assert result.shape == (4, 3, -(-5 // stride), 6 // stride)
    for row, column in itertools.product(*map(range, result.shape[2:])):
        patch = padded[:, None, :, stride * row :, stride * column :][..., :3, :3]
        assert_same(result[..., row, column], (patch - filters).abs().amax((2, 3, 4)))
    assert_same(DistanceConv(2, 4, (3, 3), padding=1, diagonal=-20)(x), (x + 20).repeat(1, 2, 1, 1))


def test_sortnet_at_inference_is_the_mean_of_its_masked_training():
    layer, x = Distance(40, 5, diagonal=0, keep=0.6), torch.randn(1, 40)
    draws = layer(x.expand(32 * 4000, 40)).unflatten(0, (-1, 32))
    assert (draws == draws[:, :1]).all()  # 32 rows share a mask
    assert_same(draws.mean((0, 1)), layer.eval()(x)[0], rtol=0, atol=0.03)
    assert (layer(x) < layer.distances(x, 1e6) - 0.06).any()


def test_only_sortnets_later_layers_are_masked():
    layers = [layer for layer in scrambled("linf_sortnet_tiny", keep=0.7).modules() if isinstance(layer, Distance)]
    assert [layer.keep for layer in layers] == [1, 0.7, 0.7]


def test_standardize_is_batch_norm():
    x = torch.randn(9, 3, 2, 2)
    assert_same(Standardize(3)(x), torch.nn.BatchNorm2d(3)(x), rtol=1e-5, atol=1e-6)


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


def test_means_are_weighed_by_batch_size_and_need_a_batch():
    layer, rows = MeanShift(3), torch.randn(10, 3)
    recompute_means(layer, rows.split(9))
    assert_same(layer.running_mean, rows.mean(0), rtol=1e-5, atol=1e-6)
    with pytest.raises(ValueError, match="no batches"):
        recompute_means(layer, iter(()))
