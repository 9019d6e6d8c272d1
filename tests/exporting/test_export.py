import subprocess
import sys
from pathlib import Path

import onnxruntime
import pytest
import timm
import torch
from helpers import CERTIFIABLE, assert_same, error_of, linf, scrambled
from torch import nn

import linf_plugins
from linf_plugins.layers import Distance, DistanceConv, DistanceHead, MeanShift, Sequential

BIT_EXACT = ("linf_dist_tiny", "linf_dist_conv_tiny")


def run_onnx(path, inputs):
    return torch.from_numpy(onnxruntime.InferenceSession(path).run(["logits"], {"images": inputs.numpy()})[0])


def small(name, **kwargs):
    return scrambled(name, img_size=(5, 4), **{"width": 20, **kwargs}, **({"head_width": 8} if "conv" in name else {}))


def tolerance(name):
    return {} if name in BIT_EXACT else {"rtol": 1e-5, "atol": 1e-5}


@pytest.mark.parametrize("name", CERTIFIABLE)
def test_plain_torch_gives_the_logits_at_any_batch_size(name):
    model = small(name).train()
    plain = linf_plugins.to_plain_torch(model)
    assert model.training
    for count in (1, 7):
        images = torch.rand(count, 1, 5, 4)
        assert_same(plain.train()(images), model.eval()(images), **tolerance(name))


@pytest.mark.parametrize("name", CERTIFIABLE)
@pytest.mark.slow
def test_onnx_gives_the_logits_at_any_batch_size(name):
    model = small(name)
    assert linf_plugins.export(model, "net.onnx")["bit_exact"] == (name in BIT_EXACT)
    for count in (0, 1, 7):
        images = torch.rand(count, 1, 5, 4)
        assert_same(run_onnx("net.onnx", images), model(images), **tolerance(name))
    assert b".py" not in Path("net.onnx").read_bytes()


@pytest.mark.slow
def test_own_networks_and_rows_are_exported():
    layers = (
        DistanceConv(2, 4, (3, 2), 2, 1),
        MeanShift(4),
        nn.MaxPool2d(2),
        nn.Dropout(),
        nn.Flatten(),
        DistanceHead(4, 3),
    )
    cases = [
        (Sequential(*layers), (2, 4, 4), (2, 4, 4)),
        (Sequential(Distance(5, 130), DistanceHead(130, 2)), (5,), None),
        (scrambled("linf_dist_tiny", in_features=6, centring="batch-norm"), (6,), None),
    ]
    for net, shape, given in cases:
        assert linf_plugins.export(net, "net.onnx", input_size=given)["bit_exact"]
        inputs = torch.rand(3, *shape)
        assert_same(run_onnx("net.onnx", inputs), net.eval()(inputs))


@pytest.mark.slow
def test_the_files_load_without_the_package():
    assert linf("export linf_dist_tiny.e01_fmnist --onnx net.onnx") == 0
    model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
    images = torch.rand(5, 1, 28, 28)
    torch.save((linf_plugins.to_plain_torch(model), images, model(images).detach()), "plain.pt")
    program = """if True:
        import sys
        sys.modules["linf_plugins"] = sys.modules["timm"] = None
        import onnxruntime, torch
        plain, images, logits = torch.load("plain.pt", weights_only=False)
        assert torch.equal(plain(images), logits)
        (theirs,) = onnxruntime.InferenceSession("net.onnx").run(None, {"images": images.numpy()})
        assert (theirs == logits.numpy()).all()"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_cannot_be_exported_is_named(vit_run, distance_run, capsys, monkeypatch):
    assert "only a certifiable model" in error_of(capsys, "export", vit_run, "--onnx net.onnx")
    assert "of shape (1, 8, 8)" in error_of(capsys, "export", distance_run, "--onnx net.onnx --input-size 3 8 8")
    with pytest.raises(linf_plugins.UsageError, match="--input-size"):
        linf_plugins.export(Sequential(nn.Flatten(), DistanceHead(4, 2)), "net.onnx")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert "pip install onnx" in error_of(capsys, "export", distance_run, "--onnx net.onnx")
    assert not Path("net.onnx").exists()


@pytest.mark.slow
def test_nan_in_an_input_gives_nan_as_in_torch():
    model = small("linf_dist_tiny")
    images = torch.rand(3, 1, 5, 4)
    images[1, 0, 2, 2] = torch.nan
    linf_plugins.export(model, "net.onnx")
    assert_same(run_onnx("net.onnx", images), model(images), rtol=0, atol=0, equal_nan=True)
    assert model(images)[1].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("pool", [nn.MaxPool2d(2, ceil_mode=True), nn.MaxPool2d(2, padding=1, ceil_mode=True)])
def test_a_file_is_written_only_if_the_runtime_gives_the_models_logits(pool):
    images = torch.rand(3, 1, 5, 5)
    net = Sequential(pool, nn.Flatten(), DistanceHead(pool(images)[0].numel(), 3))
    try:
        assert linf_plugins.export(net, "net.onnx", input_size=(1, 5, 5))["bit_exact"]
        assert_same(run_onnx("net.onnx", images), net(images))
    except linf_plugins.UsageError as error:
        assert "no file was written" in str(error)
        assert not Path("net.onnx").exists()
