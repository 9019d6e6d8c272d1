"""A kernel that is wrong, or cannot be built, is replaced by the reference before it runs on real operands."""

import math
import sys
import warnings
from functools import partial
from unittest import mock

import numba
import oracles
import pytest
import torch
from helpers import assert_same

from linf_plugins import linf_distance_bounds, lp_distance, lse_distance
from linf_plugins.ops import checks, cpu, denormals_flushed, first_use, operands, reference, sorted_distance
from linf_plugins.ops.checks import Case

CASE = Case(torch.device("cpu"), (9, 18, 37), masked=True, p=8.0, ranks=3, special_values=True)
SORTNET = {"coefficients": [0.6, 0.3, 0.1]}
LAYERS = {
    "infinity": (lp_distance, partial(oracles.lp, p=math.inf)),
    "small p": (partial(lp_distance, p=8), partial(oracles.lp, p=8)),
    "large p": (partial(lp_distance, p=100), partial(oracles.lp, p=100)),
    "a p with two routes": (partial(lp_distance, p=20), partial(oracles.lp, p=20)),
    "fractional p": (partial(lp_distance, p=2.5), partial(oracles.lp, p=2.5)),
    "sortnet": (partial(sorted_distance, **SORTNET), partial(oracles.ranked, **SORTNET)),
    "log-sum-exp": (partial(lse_distance, temperature=60, bfloat16=False), partial(oracles.lse, t=60)),
}


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(first_use, "_record", first_use._Record())


def assert_right(name, rows=30):
    oracles.assert_matches(*LAYERS[name], torch.randn(rows, 48), torch.randn(40, 48), 3e-5, 3e-4)


def numba_kernels():
    modules = [module for name, module in sys.modules.items() if name.startswith(f"{cpu.__name__}.")]
    return [
        (module, name)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(getattr(value, "__wrapped__", None), numba.core.dispatcher.Dispatcher)
    ]


@pytest.mark.parametrize(
    ("module", "kernel", "result", "name"),
    [
        (cpu.linf, "search", 7, "infinity"),
        (cpu.linf, "scatter", 3, "infinity"),
        (cpu.small_p, "sum_powers", 4, "small p"),
        (cpu.small_p, "sum_slopes", 6, "small p"),
        (cpu.any_p, "find_peaks", 2, "large p"),
        (cpu.any_p, "sum_powers", 5, "large p"),
        (cpu.any_p, "sum_slopes", 7, "large p"),
        (cpu.any_p, "sum_powers", 5, "fractional p"),
        (cpu.sortnet, "sum_largest", 6, "sortnet"),
        (cpu.log_sum_exp, "fill_factors", 3, "log-sum-exp"),
        (cpu.log_sum_exp, "contract_halves", 4, "log-sum-exp"),
        (cpu.log_sum_exp, "repair_distances", 5, "log-sum-exp"),
        (cpu.log_sum_exp, "repair_gradients", 8, "log-sum-exp"),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)).rpartition(".")[2],
)
def test_a_wrong_kernel_falls_back_to_the_reference_in_both_passes(module, kernel, result, name, monkeypatch):
    right = getattr(module, kernel)

    def wrong(*args):
        right(*args)
        args[result][...] += 1 if args[result].dtype.kind == "i" else args[result] / 100  # bits, or floats

    monkeypatch.setattr(module, kernel, wrong)
    with pytest.warns(UserWarning, match="is off by.*plain PyTorch") as caught:
        assert_right(name)
        assert_right(name)
    assert len(caught) == 1
    assert list(first_use._record.passed.values()).count(False) == 1


def test_with_no_compiler_everything_runs_with_one_warning(monkeypatch):
    for module, name in numba_kernels():
        monkeypatch.setattr(module, name, mock.Mock(side_effect=RuntimeError("no compiler")))
    x = torch.randn(5, 9)
    weight = torch.randn(7, 9)
    with pytest.warns(UserWarning, match="no compiler") as caught, denormals_flushed(x.device):
        for name in LAYERS:
            assert_right(name)
        assert_same(linf_distance_bounds(x - 1, x + 1, weight), oracles.bounds(x - 1, x + 1, weight))
    assert len(caught) == 1


def test_triton_kernels_that_cannot_be_built_fall_back_too(monkeypatch):
    triton = pytest.importorskip("triton")
    from linf_plugins.ops import cuda

    monkeypatch.setattr(operands, "_cpu_backend", lambda: cuda)
    monkeypatch.setattr(triton.JITFunction, "run", mock.Mock(side_effect=RuntimeError("Failed to find C compiler")))
    with pytest.warns(UserWarning, match="cuda.linf.linf_forward.*C compiler") as caught:
        for name in LAYERS:
            assert_right(name)
    assert len(caught) == 1


@pytest.mark.parametrize("rows", [3, 30])
@pytest.mark.parametrize("name", LAYERS)
def test_checks_compile_nothing_extra_and_run_once(name, rows, monkeypatch):
    calls = []

    def spy(kernel, *args):
        calls.append((kernel, *map(numba.typeof, args)))
        kernel(*args)

    for module, kernel in numba_kernels():
        monkeypatch.setattr(module, kernel, partial(spy, getattr(module, kernel)))
    uses = []
    for _ in range(3):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="error"):
            assert_right(name, rows)
        uses.append(calls.copy())
        calls.clear()
    assert set(uses[0]) == set(uses[1])
    assert len(uses[0]) > len(uses[1])
    assert uses[1] == uses[2]


def test_checks_leave_the_global_generator_alone():
    x = torch.randn(30, 48, requires_grad=True)
    weight = torch.randn(40, 48)
    state = torch.get_rng_state()
    for layer, _ in LAYERS.values():
        layer(x, weight).sum().backward()
    assert_same(torch.get_rng_state(), state)
    assert len(first_use._record.passed) > len(LAYERS)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
@pytest.mark.parametrize("checked", [False, True])
def test_running_out_of_memory_does_not_count_against_a_kernel(error, checked):
    if checked:
        assert_right("infinity")
    with mock.patch.object(cpu.linf, "search", side_effect=error), pytest.raises(type(error)):
        assert_right("infinity")
    assert_right("infinity")
    assert all(first_use._record.passed.values())


def test_a_launch_that_fails_after_its_check_falls_back():
    assert_right("infinity")
    with mock.patch.object(cpu.linf, "search", side_effect=RuntimeError("no launch")) as search:
        with pytest.warns(UserWarning, match="no launch"):
            assert_right("infinity")
        assert_right("infinity")
    assert search.call_count == 1


def test_check_kernels_raises_for_a_kernel_that_has_fallen_back(monkeypatch):
    monkeypatch.setattr(cpu.linf, "search", mock.Mock(side_effect=RuntimeError("no compiler")))
    with pytest.warns(UserWarning, match="no compiler"):
        assert_right("infinity")
    with pytest.raises(FloatingPointError, match="cpu.linf.linf_forward.*no compiler"):
        first_use.check_kernels(torch.device("cpu"))


def on_operands(change):
    """Return a fault that changes the matrices that a kernel reads."""
    return lambda right: lambda *args: right(*(change(a) if is_matrix(a) else a for a in args))


def on_result(index, change):
    return lambda right: lambda *args: [change(r) if n == index else r for n, r in enumerate(right(*args))]


def is_matrix(value):
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.ndim == 2


FAULTS = {
    "one bit low": on_result(0, lambda result: result.nextafter(torch.zeros(())).where(result.isfinite(), result)),
    "drops NaN": on_operands(lambda matrix: matrix.where(~matrix.isnan(), 30)),
    "flushes denormals": on_operands(lambda matrix: matrix.where(~(matrix.abs() < 2.0**-126), 0)),
    "skips the last input": on_operands(lambda matrix: matrix.index_fill(1, torch.tensor(CASE.shape[2] - 1), 0)),
    "rounds its operands": on_operands(lambda matrix: matrix.half().float()),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("name", ["linf_forward", "linf_bounds", "sorted_forward"])
def test_the_exact_checks_catch(name, fault):
    check = getattr(checks, f"check_{name}")
    right = getattr(reference, name)
    check(right, CASE)
    with pytest.raises(FloatingPointError):
        check(FAULTS[fault](right), CASE)


@pytest.mark.parametrize("change", [torch.neg, torch.zeros_like, lambda argmax: argmax + 100 * argmax.sign()])
@pytest.mark.parametrize("name", ["linf_forward", "sorted_forward"])
def test_checks_catch_wrong_argmax(name, change):
    with pytest.raises(FloatingPointError, match="argmax"):
        getattr(checks, f"check_{name}")(on_result(1, change)(getattr(reference, name)), CASE)


@pytest.mark.parametrize(
    "name", ["linf_forward", "lp_forward", "lp_backward", "lse_repair_forward", "lse_repair_backward"]
)
def test_checks_catch_an_ignored_mask(name):
    check = getattr(checks, f"check_{name}")
    if name == "lp_backward":
        check = partial(check, reference.lp_forward)
    right = getattr(reference, name)
    position = 3 if name.endswith("backward") else 2
    check(right, CASE)
    with pytest.raises(FloatingPointError):
        check(lambda *args: right(*args[:position], None, *args[position + 1 :]), CASE)
