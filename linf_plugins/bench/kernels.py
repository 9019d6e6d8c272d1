"""One layer, beside torch.cdist, a dense layer, and on a GPU torch.compile of the broadcast formula."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..ops import fast_order, linf_distance_bounds, lp_distance, lse_distance, sorted_distance, sorted_distance_bounds
from ..ops.first_use import no_fallback
from .timing import Row, Work, median_seconds, peak_bytes

Layer = Callable[[Tensor, Tensor], Tensor]
_TEMPERATURE = 8.0
_ORDERS = 8, 38, 1000
_CDIST_PAIRS = {"cpu": (1 << 29, 1 << 26), "cuda": (1 << 31, 1 << 29)}
"""At ∞ and at finite p, cdist gets no more rows than make this many pairs. Its time is scaled up to the whole batch."""


def _broadcast(x: Tensor, weight: Tensor, p: float) -> Tensor:
    size = (x[:, None] - weight).abs()
    if p == math.inf:
        return size.amax(-1)
    peak = size.amax(-1).detach()
    return peak * (size / peak[..., None]).pow(p).sum(-1).pow(1 / p)


def layer_step(layer: Layer, batch: int, width: int, device: torch.device, backward: bool) -> Work:
    generator = torch.Generator().manual_seed(0)
    weight, x, grad = (torch.randn(rows, width, generator=generator).to(device) for rows in (width, batch, batch))
    if not backward:
        return lambda: layer(x, weight)
    operands = x.requires_grad_(), weight.requires_grad_()
    return lambda: torch.autograd.grad(layer(*operands), operands, grad)


def _masked(layer: Callable[..., Tensor], mask: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return layer(x, weight, mask=mask.to(x.device))


def check_kernels(device: torch.device) -> None:
    """Raise unless the kernels pass their first-use checks anew, and agree with the float64 reference."""
    with no_fallback():
        _compare_with_float64(device)
        if device.type == "cuda":
            _try_unrolled_kernels(device)


def _try_unrolled_kernels(device: torch.device) -> None:
    """Only a large layer takes them, and its first use starts their checks."""
    for p in _ORDERS:
        layer_step(partial(lp_distance, p=fast_order(p, device)), 512, 1024, device, backward=True)()


def _compare_with_float64(device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    x, weight, grad = (torch.randn(shape, generator=generator) for shape in ((67, 208), (131, 208), (67, 131)))
    largest = (x[:, None] - weight).abs().topk(11).values
    grad *= (largest.diff() < 0).all(-1)  # where float32 cannot order two terms, either may take a rank's gradient

    def run(layer: Layer, place: torch.device | torch.dtype) -> list[Tensor]:
        operands = [tensor.to(place, copy=True).requires_grad_() for tensor in (x, weight)]
        result = layer(*operands)
        return [
            value.detach().cpu().double() for value in (result, *torch.autograd.grad(result, operands, grad.to(result)))
        ]

    layers: dict[str, tuple[Layer, float]] = {
        f"p = {p}": (partial(lp_distance, p=p), 2e-4) for p in (math.inf, 1, 8, 38, 38.5, 1000)
    }
    layers |= {f"log-sum-exp at t = {t}": (partial(lse_distance, temperature=t), 2e-2) for t in (_TEMPERATURE, 100)}
    mask = torch.rand(x.shape, generator=generator) < 0.7
    layers |= {f"{name}, masked": (partial(_masked, layer, mask), slack) for name, (layer, slack) in layers.items()}
    layers["SortNet"] = partial(sorted_distance, coefficients=[0.7**rank for rank in range(10)]), 2e-4
    for name, (layer, tolerance) in layers.items():
        for ours, exact in zip(run(layer, device), run(layer, torch.float64), strict=True):
            if not (error := float((ours - exact).abs().max() / exact.abs().max())) <= tolerance:
                raise FloatingPointError(f"the kernel for {name} is off by {error:.1e} on {device}")
    lower, upper = x - 0.25, x + 0.25
    tenth_largest = [0.0] * 9 + [1.0]

    def exact_results(place: torch.device | torch.dtype) -> list[Tensor]:
        low, middle, high, rows = (tensor.to(place) for tensor in (lower, x, upper, weight))
        results = [
            lp_distance(middle, rows),
            _masked(lp_distance, mask, middle, rows),
            *linf_distance_bounds(low, high, rows),
            sorted_distance(middle, rows, tenth_largest),
            *sorted_distance_bounds(low, high, rows, tenth_largest),
        ]
        return [result.cpu().float() for result in results]

    if not all(map(torch.equal, exact_results(device), exact_results(torch.float64))):
        raise FloatingPointError(f"the ℓ∞ kernels are not bit-exact on {device}")


def in_dense_layers(device: torch.device) -> dict[str, float]:
    """A step of one layer, of 512 × 1024 × 1024, under each relaxation."""
    orders = [fast_order(p, device) for p in (math.inf, 8, 1000)]
    layers: dict[str, Layer] = {f"p = {p:g}".replace("inf", "∞"): partial(lp_distance, p=p) for p in orders}
    layers |= {"log-sum-exp": partial(lse_distance, temperature=_TEMPERATURE), "dense": torch.nn.functional.linear}
    seconds = median_seconds(
        {name: layer_step(layer, 512, 1024, device, True) for name, layer in layers.items()}, device, 3
    )
    return {name: each / seconds["dense"] for name, each in seconds.items() if name != "dense"}


def time_kernels(device: torch.device, batch: int, width: int, rounds: int) -> list[Row]:
    orders = [fast_order(p, device) for p in (math.inf, *_ORDERS)]
    cases = [("forward, p = ∞", math.inf, False)]
    cases += [(f"with backward, p = {p:g}".replace("inf", "∞"), p, True) for p in orders]
    cases += [("with backward, log-sum-exp", math.nan, True)]
    rows: list[Row] = []
    for name, p, backward in cases:
        layer = partial(lse_distance, temperature=_TEMPERATURE) if math.isnan(p) else partial(lp_distance, p=p)
        work = partial(layer_step, width=width, device=device, backward=backward)
        works = {"ours": work(layer, batch), "dense": work(torch.nn.functional.linear, batch)}
        sample = min(batch, max(8, _CDIST_PAIRS[device.type][p < math.inf] // width**2))
        if p == math.inf or p < 100:  # cdist overflows from there on
            works["cdist"] = work(partial(torch.cdist, p=p), sample)
        if device.type == "cuda" and not math.isnan(p):
            torch.compiler.reset()
            works["compiled"] = work(torch.compile(partial(_broadcast, p=p), dynamic=False), sample)
        seconds = median_seconds(works, device, rounds)
        peers = {
            f"× faster than {peer}": seconds[peer] * batch / sample / seconds["ours"] if peer in seconds else None
            for peer in ("cdist", "compiled")
        }
        added, _ = peak_bytes(partial(work, layer, batch), partial(layer_step, layer, 32, 32, device, backward), device)
        rows.append(
            {
                "case": name,
                "ms": 1e3 * seconds["ours"],
                **peers,
                "in dense layers": seconds["ours"] / seconds["dense"],
                "peak MB": added / 1e6,
            }
        )
    return rows
