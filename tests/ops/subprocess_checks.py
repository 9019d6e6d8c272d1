"""Checks that change how kernels are compiled, and so need a process of their own. The argument selects one."""

import dataclasses
import itertools
import math
import sys
import warnings
from functools import partial
from unittest import mock

import oracles
import torch
from torch.testing import assert_close

from linf_plugins.ops import (
    first_use,
    linf_distance_bounds,
    lp_distance,
    lse_distance,
    operands,
    sorted_distance,
    sorted_distance_bounds,
)
from linf_plugins.ops.checks import Case

assert_same = partial(assert_close, rtol=0, atol=0, equal_nan=True)


def avx512_tiles():
    """Check the AVX-512 tile sizes on any processor. LLVM splits wide vectors to fit the real registers."""
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()  # fixes the real processor's features before they are misreported
    with mock.patch("numba.config.CPU_FEATURES", "+avx512f"):
        from linf_plugins.ops.cpu import compiler

    assert compiler.PANEL == 64
    x = torch.randn(200, 70).T
    weight = torch.randn(130, 200)
    for p in (8, 1000, math.inf):
        oracles.assert_matches(partial(lp_distance, p=p), partial(oracles.lp, p=p), x, weight, 2e-6, 3e-4)
    assert_same(lp_distance(x, weight), (x[:, None] - weight).abs().amax(-1))
    assert_same(linf_distance_bounds(x - 1, x + 1, weight), oracles.bounds(x - 1, x + 1, weight))
    options = {"coefficients": [0.6, 0.3, 0.1]}
    oracles.assert_matches(partial(sorted_distance, **options), partial(oracles.ranked, **options), x, weight, 2e-6)


def interpreted_backend(with_checks=False):
    """Run CPU tensors through the Triton kernels in the interpreter, and split the depth even for small operands."""
    from triton.runtime import interpreter

    from linf_plugins.ops import cuda

    operands._cpu_backend = lambda: cuda
    cuda.tiles._MIN_PART_DEPTH = 32
    if not with_checks:
        first_use._passes = lambda *_: True
    warnings.simplefilter("ignore", RuntimeWarning)  # NumPy warns about NaN and the logarithm of 0
    # Two steps that change no result take half of the interpreter's time: its overflow assertions, which are never
    # evaluated, and patching the language again for each call of a helper.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter.InterpretedFunction.__call__ = call_without_patching(interpreter.InterpretedFunction.__call__)
    return cuda


def call_without_patching(call):
    def quick_call(function, *args, **kwargs):
        ours = function.fn.__module__.startswith("linf_plugins")
        return function.rewrite()(*args, **kwargs) if ours else call(function, *args, **kwargs)

    return quick_call


def awkward_operands(rows, outputs, inputs):
    """Return inputs and weights whose rows cycle through several distributions."""
    kinds = [
        lambda: 1000 + torch.randn(inputs),
        lambda: torch.randint(3, (inputs,)).float(),
        lambda: torch.randn(inputs),
        lambda: 1e-41 * torch.randn(inputs),
        lambda: torch.zeros(inputs),
        lambda: torch.randn(inputs) * 10 ** (8 * torch.randn(inputs)).clamp(-42, 30),
    ]
    return [torch.stack([kinds[n % len(kinds)]() for n in range(count)]) for count in (rows, outputs)]


def with_special_values(x, weight):
    x = x.clone()
    weight = weight.clone()
    x[0, -1] = math.nan
    x[1, 0] = math.inf
    x[2, 3] = -math.inf
    weight[0, 0] = math.inf
    weight[1, 2] = -math.nan
    return x, weight


def triton_linf():
    cuda = interpreted_backend()
    assert cuda.tiles.make_plan(7, 9, 101).parts == 3
    problems = [awkward_operands(*shape) for shape in ((1, 1, 1), (67, 70, 19), (7, 9, 101))]
    problems.append(with_special_values(*problems[-1]))
    for x, weight in problems:
        for mask in (None, torch.rand(x.shape) < 0.6):
            exact = x.double()[:, None] - weight.double()
            differences = (exact if mask is None else exact.where(mask[:, None], 0)).float()
            distance, argmax = cuda.linf_forward(x, weight, mask)
            assert_same(distance, differences.abs().amax(-1))
            selected = differences.gather(-1, (argmax.abs() - 1).clamp_min(0).long()[..., None])[..., 0]
            assert_same((selected * argmax.sign())[distance > 0], distance[distance > 0])
            assert not argmax[~(distance > 0)].any()
        lower = x - torch.rand_like(x).round() / 3
        upper = x + torch.rand_like(x).round() / 3
        above = upper.double()[:, None] - weight.double()
        below = weight.double() - lower.double()[:, None]
        nearest = (-above).maximum(-below).clamp_min(0).amax(-1)
        farthest = above.maximum(below).amax(-1)
        assert_same(linf_distance_bounds(lower, upper, weight), (nearest.float(), farthest.float()))
    x = torch.randn(37, 5).T  # unusual strides
    weight = torch.randn(9, 74)[:, ::2]
    oracles.assert_matches(lp_distance, partial(oracles.lp, p=math.inf), x, weight, 2e-6)


def triton_sortnet():
    cuda = interpreted_backend()
    problems = [(awkward_operands(6, 7, 10), 10), (awkward_operands(35, 67, 19), 2), (awkward_operands(6, 7, 203), 10)]
    problems += [(with_special_values(*awkward_operands(6, 7, 101)), 3), (awkward_operands(6, 7, 40), 1)]
    for (x, weight), ranks in problems:
        only_last = [0.0] * (ranks - 1) + [1.0]
        lower = x - torch.rand_like(x) / 3
        upper = x + torch.rand_like(x) / 3
        ours = sorted_distance(x, weight, only_last), *sorted_distance_bounds(lower, upper, weight, only_last)
        for result, (high, low) in zip(ours, ((x, x), (lower, upper), (upper, lower)), strict=True):
            above = high.double()[:, None] - weight.double()
            below = weight.double() - low.double()[:, None]
            terms = above.maximum(below).clamp_min(0).topk(ranks).values.float()
            assert_same(result, (terms * torch.tensor(only_last)).sum(-1))
    cuda.tiles._MIN_PART_DEPTH = 192  # one list must now drop most of the chunks
    options = {"coefficients": [0.7**rank for rank in range(10)]}
    x = torch.randn(3, 190)
    weight = torch.randn(5, 190)
    x[0, 8:16] += 20  # one chunk holds eight of the ranks
    oracles.assert_matches(partial(sorted_distance, **options), partial(oracles.ranked, **options), x, weight, 2e-6)


def triton_lp():
    cuda = interpreted_backend()

    def compare(p, x, weight, mask):
        layer = partial(lp_distance, p=p, mask=mask)
        oracle = partial(oracles.lp, p=p, mask=mask)
        oracles.assert_matches(layer, oracle, x, weight, 2e-6, 2e-5 + 2e-7 * p)

    for n, p in enumerate([1, 1.01, 2, 3, 8, 15, 38, 38.5, 97, 961, 1025, 5000]):
        x = 1000 + torch.randn(5, 13)
        weight = 1000 + torch.randn(7, 13)
        compare(p, x, weight, torch.rand(x.shape) < 0.8 if n % 3 else None)
    for p in (2, 9, 100, 1000):  # the terms are close, so a wrong power changes the result at any p
        compare(p, 1 + torch.rand(2, 5) / p, torch.zeros(1, 5), None)
    for others in (0.6, 0.7, 0.8):  # many terms far from the peak, where the polynomial for a large p is worst
        compare(24, torch.tensor([[1.0] + 500 * [others]]), torch.zeros(1, 501), None)
    for p in (8, 38.5):  # two panels in each direction, and every sum is split
        x = torch.randn(69, 67).T
        weight = torch.randn(70, 69)
        compare(p, x, weight, torch.rand(x.shape) < 0.8)
    for p in (1, 8, 8.5, 24):
        same = torch.randn(1, 9, requires_grad=True)
        zero = lp_distance(same, same.detach(), p)
        zero.backward(torch.full((1, 1), 1e20))
        assert zero == 0
        assert not same.grad.any()
        x, weight = with_special_values(torch.randn(4, 9), torch.randn(4, 9))
        assert_close(lp_distance(x, weight, p), lp_distance(x.double(), weight.double(), p).float(), equal_nan=True)
    for size in (1e-30, 1e30):
        assert_close(
            lp_distance(torch.full((1, 2), size), torch.zeros(1, 2), 1025) / size, torch.tensor([[2 ** (1 / 1025)]])
        )
    x = torch.randn(3, 9)
    weight = torch.randn(4, 9)
    launches = mock.Mock(wraps=cuda.tiles.launch)
    for operand in (x, weight):
        distance = lp_distance(*(t.requires_grad_(t is operand) for t in (x, weight)), 8)
        with mock.patch.object(cuda.tiles, "launch", launches):
            distance.sum().backward()
    assert launches.call_count == 2  # one pairwise kernel for each gradient that is needed
    weight = torch.randn(5, 1100) * torch.tensor([0, 1e-20, 1, 1, 1e20])[:, None]
    weight[2, :3] = torch.tensor([0, 5, -5])
    for p in (1, 1.5, 2, 8, 1000):
        ours = cuda.decay_direction(weight, float(p))
        peak = weight.abs().amax(1, keepdim=True).clamp_min(1e-30)
        assert_close(ours.double() / peak, oracles.decay_direction(weight, p) / peak, rtol=2e-4, atol=1e-6)


def triton_log_sum_exp():
    interpreted_backend()
    problems = [(3, (11, 19, 37), 0), (60, (11, 19, 32), 0), (4, (3, 4, 1), 100), (2000, (2, 3, 1100), 0)]
    problems += [(45, (2, 270, 5), 0), (45, (70, 2, 5), 0)]  # two blocks of flags, and split sums
    for (t, (rows, outputs, inputs), centre), masked in itertools.product(problems, (False, True)):
        x = centre + torch.randn(rows, inputs)
        weight = centre + torch.randn(outputs, inputs)
        mask = torch.rand(x.shape) < 0.7 if masked else None
        layer = partial(lse_distance, temperature=t, bfloat16=False, mask=mask)
        oracles.assert_matches(layer, partial(oracles.lse, t=t, mask=mask), x, weight, 3e-5, 3e-4)
    x = torch.randn(5, 32)
    weight = torch.randn(7, 32)
    oracles.assert_matches(
        partial(lse_distance, temperature=8, bfloat16=True), partial(oracles.lse, t=8), x, weight, 3e-3, 3e-2
    )
    x, weight = with_special_values(x, weight)
    assert_close(lse_distance(x, weight, 8, False), oracles.lse(x, weight, 8).float(), equal_nan=True)


def triton_first_use():
    """Correct kernels pass their first-use checks, on smaller cases, and an error in the last bit is caught."""
    cuda = interpreted_backend(with_checks=True)
    cuda.tiles.Case = lambda device, shape, **fields: Case(device, (9, 18, 37), **fields)
    x = torch.randn(2, 5, requires_grad=True)
    weight = torch.randn(3, 5, requires_grad=True)
    for layer in (partial(lp_distance, p=8), partial(lp_distance, p=2.5), partial(lse_distance, temperature=500)):
        layer(x, weight, mask=x > 0).sum().backward()
    sorted_distance(x, weight, [0.5, 0.3, 0.2])
    cuda.decay_direction(weight.detach(), 8.0)
    lp_distance(x, weight)
    checked = {kernel.__name__.lstrip("_") for kernel, _ in first_use._record.passed}
    unused = {"NAME", "REPAIRS_ON_DEVICE", "linf_bounds", "linf_backward", "matmul", "lse_repair_backward"}
    assert checked == set(cuda.__all__) - unused | {"repair_one_gradient"}, checked

    launch = cuda.tiles.launch

    def faulty(kernel, grid, *args, **kwargs):
        launch(kernel, grid, *args, **kwargs)
        args[4].copy_(args[4].nextafter(torch.zeros(())))

    with mock.patch.object(cuda.tiles, "launch", faulty):
        try:
            linf_distance_bounds(x, x, weight)
        except FloatingPointError as error:
            assert "the upper bound is off by" in str(error)
        else:
            raise AssertionError("a wrong kernel passed")
    assert_same(linf_distance_bounds(x, x, weight), oracles.bounds(x, x, weight))


torch.manual_seed(0)
with first_use.no_fallback():
    globals()[sys.argv[1]]()
