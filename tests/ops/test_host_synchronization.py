"""On a GPU, the operators never wait for a tensor's values. The meta device has no values, so reading one raises."""

import math
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from linf_plugins.ops import first_use, log_sum_exp, lp, lp_decay_direction, lp_distance, lse_distance, operands

LAYERS = {
    "infinity": lp_distance,
    "p = 8": partial(lp_distance, p=8),
    "p as a tensor": partial(lp_distance, p=torch.tensor(38.5)),
    "infinity as a tensor": partial(lp_distance, p=torch.tensor(math.inf)),
    "log-sum-exp": partial(lse_distance, temperature=30),
    "temperature as a tensor": partial(lse_distance, temperature=torch.tensor(30.0)),
}
OPERATORS = [
    lp.linf_forward,
    lp.linf_backward,
    lp.lp_forward,
    lp.lp_backward,
    log_sum_exp.lse_forward,
    log_sum_exp.lse_backward,
]


class RealBodies(TorchDispatchMode):
    """Run the operators' real code, where PyTorch would only compute shapes, and reject copies from the host."""

    def __init__(self):
        super().__init__()
        self.bodies = {operator._opoverload: operator._init_fn for operator in OPERATORS}
        self.calls = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in self.bodies:
            self.calls += 1
            with self:
                return self.bodies[function](*args)
        result = function(*args, **kwargs or {})
        if function in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            assert all(arg.device == result.device for arg in args if isinstance(arg, torch.Tensor))
        if function is torch.ops.aten.lift_fresh.default:
            assert result.device.type == "cpu"
        return result


@pytest.fixture(params=["reference", "triton"])
def each_backend(request, monkeypatch):
    """Select each backend. For Triton, everything runs except the kernels and their first-use checks."""
    if request.param == "reference":
        yield request.param
        return
    triton = pytest.importorskip("triton")
    from linf_plugins.ops import cuda

    monkeypatch.setattr(operands, "load_backend", lambda *_: cuda)
    monkeypatch.setattr(first_use, "_passes", lambda *_: True)
    launches = mock.Mock()
    monkeypatch.setattr(triton.JITFunction, "run", launches)
    with first_use.no_fallback():
        yield
    assert launches.called


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_both_passes_read_no_value(name, masked, each_backend):
    if each_backend == "reference" and "temperature" in getattr(LAYERS[name], "keywords", {}):
        pytest.skip("the reference lists the underflowed entries, which makes the host wait")
    x, weight = (torch.empty(rows, 9, device="meta", requires_grad=True) for rows in (5, 7))
    with RealBodies() as mode:
        LAYERS[name](x, weight, mask=x > 0 if masked else None).sum().backward()
    assert mode.calls == 2
    assert (x.grad.shape, weight.grad.shape) == (x.shape, weight.shape)


@pytest.mark.parametrize("p", [8, math.inf])
def test_decay_reads_no_value_and_calls_no_distance(p):
    with RealBodies() as mode:
        assert lp_decay_direction(torch.empty(7, 9, device="meta"), p).shape == (7, 9)
    assert mode.calls == 0


@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", LAYERS)
def test_the_gpu_kernels_never_synchronise(name):
    x, weight = (torch.randn(rows, 90, device="cuda", requires_grad=True) for rows in (50, 70))
    LAYERS[name](x, weight).sum().backward()  # the first use waits for its check
    first = x.grad
    x.grad = None
    torch.cuda.set_sync_debug_mode("error")
    try:
        LAYERS[name](x, weight).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(x.grad, first)
