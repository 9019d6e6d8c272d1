"""Choosing a device, and the global switches that training sets for it."""

import pytest
import torch
from helpers import error_of

from linf_plugins import UsageError
from linf_plugins.training.distributed import fast_arithmetic

MATMUL = torch.backends.cuda.matmul


def test_a_gpu_that_torch_has_no_kernels_for_is_refused_before_training(capsys, monkeypatch, tmp_path):
    ones = torch.ones

    def launch(*args, device=None, **kwargs):
        if str(device) == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nCompile with...")
        return ones(*args, device=device, **kwargs)

    monkeypatch.setattr(torch, "ones", launch)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla V100")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90"])
    line = error_of(capsys, "train")
    assert "Tesla V100 (sm_70), only for sm_75, sm_90" in line
    assert "--device cpu" in line
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize("name", ["meta", "gpu", "cuda:99"])
def test_a_device_that_cannot_compute_is_refused(name, capsys):
    assert f"--device {name} cannot be used" in error_of(capsys, "train --device", name)


def switches():
    """Return the newer TF32 switch, the older one if it can be read, and cuDNN's benchmark mode."""
    try:
        older = MATMUL.allow_tf32
    except RuntimeError:
        older = None
    return MATMUL.fp32_precision, older, torch.backends.cudnn.benchmark


@pytest.fixture
def restored_switches():
    precision, older, _ = switches()
    yield
    MATMUL.allow_tf32 = older
    MATMUL.fp32_precision = precision


@pytest.mark.parametrize(
    "set_by_user",
    [
        {},
        {"fp32_precision": "ieee"},
        {"fp32_precision": "tf32"},
        {"allow_tf32": True},
        {"allow_tf32": True, "fp32_precision": "ieee"},
    ],
)
def test_both_tf32_switches_agree_during_training_and_are_restored(set_by_user, restored_switches):
    for name, value in set_by_user.items():
        setattr(MATMUL, name, value)
    before = switches()
    with pytest.raises(UsageError), fast_arithmetic(True):
        assert switches() == ("tf32", True, True)  # Inductor reads the older switch in torch 2.9 and 2.10.
        raise UsageError
    assert switches() == before
    with fast_arithmetic(False):
        assert switches() == before
