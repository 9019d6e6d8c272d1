"""Whole runs and proofs through the real GPU kernels, which the simulator cannot test."""

import copy
from pathlib import Path

import pytest
import timm
import torch
from accelerator.methods import METHODS, NET, VIT
from helpers import CERTIFIABLE, assert_same, linf, scrambled

import linf_plugins
from linf_plugins.ops.first_use import no_fallback
from linf_plugins.runs import Run

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

COMMON = "--device cuda -j 0 -b 32 --epochs 2 --val-interval 9"
ONLY_ON_HARDWARE = [
    f"{NET} --amp",
    f"{NET} --relaxation lse --amp --amp-dtype bfloat16",
    f"{NET} --torchcompile",
    f"{VIT} --amp --channels-last",
]


@pytest.fixture(scope="module", autouse=True)
def kernels_only():
    with no_fallback():
        yield


@pytest.mark.parametrize("flags", METHODS + ONLY_ON_HARDWARE)
def test_every_method_trains_and_a_cpu_scores_it_alike(flags, small_data):
    assert linf("train --experiment run", COMMON, flags, "--data-dir", small_data) == 0
    on_gpu = Run(Path("runs/run")).results()
    on_cpu = linf_plugins.evaluate("runs/run", attacks=[], device="cpu", workers=0)
    assert (on_cpu["clean"], on_cpu.get("certified")) == (on_gpu["clean"], on_gpu.get("certified"))


@pytest.mark.parametrize("name", CERTIFIABLE)
def test_proofs_match_those_on_a_cpu(name):
    model, images = scrambled(name), torch.rand(20, 1, 2, 2)
    labels, moved = model(images).argmax(1), copy.deepcopy(model).cuda()
    on_gpu, on_cpu = (
        linf_plugins.certify(net, inputs, labels, 0.01) for net, inputs in ((moved, images.cuda()), (model, images))
    )
    assert_same([part.cpu() for part in on_gpu], list(on_cpu), rtol=0, atol=1e-6)


def test_packaged_weights_give_the_same_logits_and_certificates_as_on_a_cpu():
    model = timm.create_model("linf_dist_mini.e01_fmnist_cpu", pretrained=True).eval()
    images, labels = next(iter(torch.utils.data.DataLoader(linf_plugins.load_dataset(), batch_size=500)))
    logits, proof = model(images), linf_plugins.certify(model, images, labels, 0.1)
    model, images = model.cuda(), images.cuda()
    assert_same(model(images).cpu(), logits)
    assert_same(linf_plugins.certify(model, images, labels, 0.1).certified.cpu(), proof.certified)
