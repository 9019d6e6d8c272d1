import pytest
import timm
import torch
from helpers import assert_same, scrambled
from torch.nn import functional as F

import linf_plugins
from linf_plugins import UsageError
from linf_plugins.layers import Pool

STEMS = [{"stem": "pooled"}, {"downsample": 3}, {"stem": "pooled", "downsample": 2}]


@pytest.mark.parametrize(("window", "stride"), [((3, 1), 2), ((1, 3), 2), (2, 2), (3, 1), (4, 4)])
def test_pooling_matches_torch(window, stride):
    images = torch.randn(2, 3, 9, 8)
    assert_same(Pool("max", window, stride)(images), F.max_pool2d(images, window, stride))
    assert_same(Pool("min", window, stride)(images), -F.max_pool2d(-images, window, stride))
    mean = Pool("mean", window, stride)
    for training in (True, False):
        assert_same(mean.train(training)(images), F.avg_pool2d(images, window, stride), rtol=0, atol=1e-6)


@pytest.mark.parametrize("mode", ["max", "min"])
def test_tied_pixels_share_the_gradient_equally(mode):
    images = torch.zeros(1, 1, 2, 2, requires_grad=True)
    Pool(mode, 2, stride=2)(images).sum().backward()
    assert_same(images.grad, torch.full((1, 1, 2, 2), 0.25))


@pytest.mark.parametrize("mode", ["max", "min", "mean"])
def test_pooling_does_not_hide_a_nan(mode):
    images = torch.rand(4, 1, 2, 2).masked_fill(torch.eye(4, dtype=torch.bool).view(4, 1, 2, 2), torch.nan)
    assert Pool(mode, 2, stride=2).eval()(images).isnan().all()


@pytest.mark.parametrize("stem", STEMS)
def test_the_certified_radius_is_about_the_original_pixels(stem):
    model = scrambled("linf_dist_tiny", img_size=6, **stem)
    image = torch.rand(1, 1, 6, 6)
    radius = linf_plugins.certified_radius(model, image)
    signs = torch.cat([torch.randn(500, 1, 6, 6).sign(), torch.ones(1, 1, 6, 6), -torch.ones(1, 1, 6, 6)])
    assert radius > 0
    assert (model((image + radius * signs).clamp(0, 1)).argmax(1) == model(image).argmax(1)).all()


@pytest.mark.parametrize("stem", STEMS)
def test_the_plain_torch_form_is_bit_exact(stem):
    model = scrambled("linf_dist_tiny", img_size=6, **stem)
    images = torch.rand(9, 1, 6, 6)
    assert_same(linf_plugins.to_plain_torch(model)(images), model(images))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("linf_dist_tiny", {"stem": "pooled", "in_features": 9}, "inputs are images"),
        ("linf_dist_conv_tiny", {"downsample": 2}, "fully connected"),
        ("linf_dist_tiny", {"stem": "pooled", "img_size": 2}, "do not fit"),
        ("linf_dist_tiny", {"downsample": 3, "img_size": (12, 14)}, "must divide"),
    ],
)
def test_a_stem_that_does_not_fit_the_input_is_refused(name, arguments, message):
    with pytest.raises(UsageError, match=message):
        timm.create_model(name, **arguments)
