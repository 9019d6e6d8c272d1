"""Prove the robustness of a batch of predictions, from the Lipschitz bound and from interval bounds."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..layers.domain import UNIT_RANGE, Domain, DomainLike, PerFeature
from ..utils.errors import UsageError
from ..utils.logits import class_indices
from ..utils.modules import device_of, has_float64
from . import simple_rules, weight_rules  # noqa: F401, because importing them registers the rules
from .bounds import SAFE_SIZE, TINY, UNIT, Drift, Interval, largest_in_row, round_down, round_up
from .margins import margin_bounds, worst_margin
from .propagation import certifiable_layers, propagate_drift
from .rules import RULES, rules_for

BUILT_IN_LAYERS = frozenset(RULES)
"""The types of layer whose rules this package registers itself."""

_SPOT_CHECKED_INPUTS = 2
_MAX_INPUTS = 1024
_MAX_POSITIONS = 1 << 15


class Proof(NamedTuple):
    """The result of `certify`. Each field has one value for each input.

    Args:
        prediction: The class with the largest logit.
        certified: Whether the prediction is proved not to change within `eps` and, if labels were given, is correct.
            A tie is never certified.
        radius: The prediction, right or wrong, is proved not to change within this radius. It is in the units of the
            input, and at most the width of the domain.

    Examples:
        >>> model = timm.create_model("linf_dist_tiny", width=16).eval()
        >>> prediction, certified, radius = linf_plugins.certify(model, torch.rand(1, 1, 28, 28), [3], eps=0.1)
    """

    prediction: Tensor
    certified: Tensor
    radius: Tensor


def _radius_from_margin(drift: Drift, inputs: Tensor, domain: Domain) -> Tensor:
    """Return half the margin in the units of the input, minus a bound on the rounding errors."""
    logits = drift.value.double()
    top, prediction = logits.max(1)
    radius = (worst_margin(top[:, None] - logits, prediction) / 2 - drift.offset) / drift.slope
    radius = radius.minimum(drift.reach).nan_to_num(0.0).clamp_min(0)
    # An attack rounds input + radius, with an error relative to that sum. Subtracting it also makes the margin strict.
    largest_value = float(domain.low.abs().maximum(domain.high.abs()).max())
    magnitude = (largest_in_row(inputs) + radius).clamp_min(1).clamp_max(largest_value)
    return round_down((radius - 2 * UNIT * magnitude - TINY).clamp(0, domain.width))


def _float32_copy(inputs: Tensor) -> Tensor:
    """Return a copy, because the first layer may work in place."""
    return inputs.to(torch.float32, copy=True)


def _check_logits(logits: object, count: int) -> None:
    if not isinstance(logits, Tensor):
        raise UsageError(
            f"expected logits for two or more classes, but the model's output is a {type(logits).__name__}"
        )
    if logits.ndim != 2 or len(logits) != count or logits.shape[1] < 2:
        raise UsageError(
            f"expected logits for two or more classes, but the model's output has shape {tuple(logits.shape)}"
        )
    if logits.dtype != torch.float32:
        raise UsageError(f"proofs are for float32 networks, but the logits are {logits.dtype}")


def _has_only_built_in_modules(model: nn.Module) -> bool:
    known = BUILT_IN_LAYERS | {nn.Identity, nn.ModuleList, nn.Sequential}
    return all(type(part) in known or type(part).__module__.startswith("linf_plugins.") for part in model.modules())


def _are_identical(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second, rtol=0, atol=0, equal_nan=True)


@dataclass(frozen=True)
class _ForwardPass:
    """The logits for a chunk of inputs, and what is needed to bound them."""

    layers: Sequence[nn.Module]
    inputs: Tensor
    domain: Domain
    logits: Tensor
    radius: Tensor
    """The radius that the forward pass alone proves. It is 0 unless every layer is Lipschitz."""

    @classmethod
    def run(cls, model: nn.Module, inputs: Tensor, limits: DomainLike) -> "_ForwardPass":
        layers = certifiable_layers(model)
        domain = Domain.of(limits, inputs)
        # The model must compute what its layers do. A user's module may differ on any input, so all are compared.
        # Our own modules do not branch on the data, so a few inputs show a difference, and that saves a forward pass.
        compared = inputs[:_SPOT_CHECKED_INPUTS] if _has_only_built_in_modules(model) else inputs
        model_logits = model(_float32_copy(compared))
        _check_logits(model_logits, len(compared))
        if all(rules_for(layer).drift for layer in layers):
            drift = propagate_drift(layers, Drift.at(_float32_copy(inputs)))
            logits = drift.value
            radius = _radius_from_margin(drift, inputs, domain)
        else:
            logits = _float32_copy(inputs)
            for layer in layers:
                logits = layer(logits)
            radius = logits.new_zeros(len(inputs))
        _check_logits(logits, len(inputs))
        # A matrix product may round differently in a smaller batch, so only the whole batch can show a mismatch.
        matches = _are_identical(model_logits, logits[: len(compared)])
        if not matches and not _are_identical(model(_float32_copy(inputs)), logits):
            raise UsageError("cannot certify this model: its logits are not those of the layers that it lists")
        return cls(layers, inputs, domain, logits, radius)

    def is_robust(self, eps: Tensor, selected: Tensor | slice = slice(None)) -> Tensor:
        """Return whether interval bounds prove the prediction of each selected input within `eps`."""
        prediction = self.logits[selected].argmax(1)
        box = Interval.around(self.inputs[selected], eps, self.domain)
        return worst_margin(margin_bounds(self.layers, box, prediction), prediction) > 0


def _chunk_size(model: nn.Module, inputs: Tensor) -> int:
    """Return how many inputs to prove at once. A convolution stores a patch for every position of every input."""
    has_patches = any(hasattr(layer, "patches") for layer in model.modules())
    positions = math.prod(inputs.shape[2:]) if has_patches else 1
    return max(1, min(_MAX_INPUTS, _MAX_POSITIONS // max(1, positions)))


def _prove_in_chunks(
    model: nn.Module, inputs: Tensor, domain: DomainLike, prove_chunk: Callable[[_ForwardPass], Proof]
) -> Proof:
    """Run `prove_chunk` on the model's device, and return the joined results on the device of `inputs`.

    Bounds need float64, so a device without it hands the work to the CPU. The bounds hold on any device that rounds as
    IEEE 754 specifies, but nothing is claimed for an input on which the device predicts another class.
    """
    device = device_of(model)
    cpu_model = None
    if not has_float64(device):
        certifiable_layers(model)
        cpu_model = copy.deepcopy(model).cpu()
    proofs = []
    for chunk in inputs.split(_chunk_size(model, inputs)):
        if cpu_model is None:
            proofs.append(prove_chunk(_ForwardPass.run(model, chunk.to(device), domain)))
        else:
            proof = prove_chunk(_ForwardPass.run(cpu_model, chunk.cpu(), domain))
            agrees = model(_float32_copy(chunk).to(device)).argmax(1).cpu() == proof.prediction
            proofs.append(Proof(proof.prediction, proof.certified & agrees, proof.radius * agrees))
    return Proof(*(torch.cat(parts).to(inputs.device) for parts in zip(*proofs, strict=True)))


@torch.no_grad()
def prove(
    model: nn.Module,
    inputs: Tensor,
    labels: Tensor | ArrayLike | None,
    eps: PerFeature,
    domain: DomainLike = UNIT_RANGE,
) -> Proof:
    """Prove each prediction within `eps`. This is `linf_plugins.certify` once its arguments have been resolved."""
    targets = None if labels is None else class_indices(labels, len(inputs))
    num_classes = None

    def prove_chunk(forward: _ForwardPass) -> Proof:
        nonlocal num_classes
        num_classes = forward.logits.shape[1]
        radii = forward.domain.radius(eps, forward.inputs)
        smallest, largest = (float(round_up(end)) for end in radii.aminmax())
        proved = forward.radius > largest
        undecided = ~proved
        if undecided.any():
            proved[undecided] = forward.is_robust(radii[None], undecided)
        radius = forward.radius.where(~proved, forward.radius.clamp_min(smallest))
        return Proof(forward.logits.argmax(1), proved, radius)

    proof = _prove_in_chunks(model, inputs, domain, prove_chunk)
    if targets is None:
        return proof
    targets = class_indices(targets, len(inputs), num_classes).to(inputs.device)
    return proof._replace(certified=proof.certified & (proof.prediction == targets))


def _unprovable_radius(forward: _ForwardPass) -> Tensor:
    """Return the upper end of the search: the width of the domain, or else a radius doubled until the proof fails."""
    if forward.domain.width < math.inf:
        return torch.full_like(forward.radius, forward.domain.width)
    radius = (2 * forward.radius).clamp_min(1)
    while True:
        is_robust = forward.is_robust(radius) & (radius < SAFE_SIZE)
        if not is_robust.any():
            return radius
        radius = radius.where(~is_robust, 2 * radius)


@torch.no_grad()
def search_radius(model: nn.Module, inputs: Tensor, tolerance: float = 1e-4, domain: DomainLike = UNIT_RANGE) -> Tensor:
    """Bisect for each largest provable radius. This is `linf_plugins.certified_radius` with resolved arguments."""
    if not 0 < tolerance < 1:
        raise UsageError(f"tolerance must lie between 0 and 1, but is {tolerance}")

    def bisect(forward: _ForwardPass) -> Proof:
        proved = forward.radius
        failed = _unprovable_radius(forward)
        widest = max([tolerance, *failed.tolist()])
        for _ in range(math.ceil(math.log2(widest / tolerance))):
            middle = (proved + failed) / 2
            is_robust = forward.is_robust(middle)
            proved = middle.where(is_robust, proved)
            failed = failed.where(is_robust, middle)
        return Proof(forward.logits.argmax(1), proved > 0, proved)

    return _prove_in_chunks(model, inputs, domain, bisect).radius
