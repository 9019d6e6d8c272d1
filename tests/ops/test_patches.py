"""Extracting the patches of a convolution with one launch on a GPU."""

from unittest import mock

import pytest
import torch
from helpers import assert_same
from torch.nn import functional as F

from linf_plugins.layers import DistanceConv


@pytest.mark.parametrize("batch", [0, 1, 5])
def test_an_accelerator_unfolds_the_batch_as_one_image_and_gets_the_same_patches(batch):
    layer = DistanceConv(3, 4, (3, 2), stride=2, padding=1)
    x = torch.randn(batch, 7, 6, 3).movedim(-1, 1).requires_grad_()
    expected = layer.patches(x)
    with mock.patch.object(torch.Tensor, "is_cpu", False), mock.patch.object(F, "unfold", wraps=F.unfold) as unfold:
        patches = layer.patches(x)
    assert len(unfold.call_args.args[0]) == min(batch, 1)
    assert_same(patches, expected)
    grad = torch.randn_like(expected)
    assert_same(torch.autograd.grad(patches, x, grad), torch.autograd.grad(expected, x, grad))
