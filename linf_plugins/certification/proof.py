"""Proofs of robustness for a batch of inputs."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..layers.domain import UNIT_RANGE, Domain
from ..utils.errors import UsageError
from ..utils.logits import class_indices
from ..utils.modules import has_float64
from .bounds import SAFE_SIZE, TINY, UNIT, Drift, Interval, largest_in_row, round_down, round_up
from .margins import margin_bounds, worst_margin
from .propagation import certifiable_layers
from .rules import rules_for

_MAX_INPUTS = 1024
_MAX_POSITIONS = 1 << 15


class Proof(NamedTuple):
    """What `certify` returns. Each field has one value for each input.

    Args:
        prediction: The class with the largest logit.
        certified: Whether the prediction is correct, and proved to stay so within eps. A tie is not proved.
        radius: The prediction, right or wrong, is proved to hold at least this far. In pixel units, at most 1.

    Example:
        >>> model = timm.create_model("linf_dist_tiny", width=16).eval()
        >>> prediction, certified, radius = linf_plugins.certify(model, torch.rand(1, 1, 28, 28), [3], eps=0.1)
    """

    prediction: Tensor
    certified: Tensor
    radius: Tensor


def _radius_from_margin(drift: Drift, inputs: Tensor, domain: Domain) -> Tensor:
    """Half the margin, in the inputs' units, less what rounding could take."""
    logits = drift.value.double()
    top, leader = logits.max(1)
    radius = (worst_margin(top[:, None] - logits, leader) / 2 - drift.offset) / drift.slope
    radius = radius.minimum(drift.reach).nan_to_num(0.0).clamp_min(0)
    # An attack rounds input + radius, by a share of the sum's size. Taking that off also makes the lead strict.
    largest_end = float(domain.low.abs().maximum(domain.high.abs()).max())
    size = (largest_in_row(inputs) + radius).clamp_min(1).clamp_max(largest_end)
    span = float((domain.high - domain.low).max())
    return round_down((radius - 2 * UNIT * size - TINY).clamp(0, span))


@dataclass(frozen=True)
class _Prediction:
    layers: Sequence[nn.Module]
    inputs: Tensor
    domain: Domain
    logits: Tensor
    radius: Tensor
    """What the forward pass alone proves: 0, unless every layer is Lipschitz."""

    @classmethod
    def of(cls, model: nn.Module, inputs: Tensor, ends: Any) -> "_Prediction":
        layers, domain = certifiable_layers(model), Domain.of(ends, inputs)
        own = model(inputs.to(torch.float32, copy=True))  # a first layer may work in place
        if not isinstance(own, Tensor) or own.ndim != 2 or len(own) != len(inputs) or own.shape[1] < 2:
            found = f"has shape {tuple(own.shape)}" if isinstance(own, Tensor) else f"is a {type(own).__name__}"
            raise UsageError(f"expected logits for two or more classes, but the model's output {found}")
        logits, radius = inputs.to(torch.float32, copy=True), own.new_zeros(len(inputs))
        rules = [rules_for(layer).drift for layer in layers]
        if all(rules):
            drift = Drift.at(logits)
            for rule, layer in zip(filter(None, rules), layers, strict=True):
                drift = rule(layer, drift)
            logits, radius = drift.value, _radius_from_margin(drift, inputs, domain)
        else:
            for layer in layers:
                logits = layer(logits)
        if own.dtype != torch.float32:
            raise UsageError(f"proofs are for float32 networks, but the logits are {own.dtype}")
        if own.shape != logits.shape or not own.allclose(logits, rtol=0, atol=0, equal_nan=True):
            raise UsageError("cannot certify this model: its logits are not those of the layers that it lists")
        return cls(layers, inputs, domain, logits, radius)

    def holds(self, eps: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
        """Whether intervals prove the predictions for the chosen inputs."""
        leader, box = self.logits[chosen].argmax(1), Interval.around(self.inputs[chosen], eps, self.domain)
        return worst_margin(margin_bounds(self.layers, box, leader), leader) > 0


@torch.no_grad()
def certify(model: nn.Module, images: Tensor, labels: Any, eps: Any, domain: Any = UNIT_RANGE) -> Proof:
    """Prove that no change of up to `eps` in each pixel alters the prediction.

    The proof is about the float32 network as it runs, rounding included. For a 1-Lipschitz network the radius is
    half the margin less a rounding bound, raised to `eps` where intervals prove that; for others it is `eps` or 0.

    Args:
        model: A network in evaluation mode, each of whose layers has rules.
        images: A batch of images, (B, C, H, W), or of rows, (B, F).
        labels: One class index for each.
        eps: The radius: one number, or one for each feature in the shape of an input, such as (F,) or (C, 1, 1).
            With several, `radius` is raised only to the least.
        domain: The least and greatest value of an input, each a number or one for each feature; None for no limits.

    Raises:
        UsageError: If the model may run anything but its listed layers, or the inputs lie outside the domain.

    Example:
        >>> model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
        >>> proof = linf_plugins.certify(model, torch.rand(2, 1, 28, 28), torch.tensor([6, 8]), eps=0.1)
        >>> bool((proof.radius[proof.certified] >= 0.1).all())
        True
    """
    if not has_float64(images.device):
        proof = certify(_on_the_cpu(model), images.cpu(), class_indices(labels, len(images)).cpu(), eps, domain)
        prediction, certified, radius = (part.to(images.device) for part in proof)
        agrees = _agrees(model, images, prediction)
        return Proof(prediction, certified & agrees, radius * agrees)
    labels, size = class_indices(labels, len(images)), _chunk_size(model, images)
    chunks = zip(images.split(size), labels.split(size), strict=True)
    proofs = [_certify_chunk(model, *chunk, eps, domain) for chunk in chunks]
    return Proof(*map(torch.cat, zip(*proofs, strict=True)))


def _on_the_cpu(model: nn.Module) -> nn.Module:
    """Bounds need float64. They hold on any device that rounds as IEEE 754 says, wherever they were worked out."""
    certifiable_layers(model)
    return copy.deepcopy(model).cpu()


def _agrees(model: nn.Module, images: Tensor, prediction: Tensor) -> Tensor:
    """Whether the device itself predicts what the CPU has proved."""
    chunks = images.split(_chunk_size(model, images))
    return torch.cat([model(chunk.to(torch.float32, copy=True)).argmax(1) for chunk in chunks]) == prediction


def _chunk_size(model: nn.Module, inputs: Tensor) -> int:
    """So many inputs are proved at a time. A convolution holds a patch for each position of each."""
    has_patches = any(hasattr(layer, "patches") for layer in model.modules())
    positions = math.prod(inputs.shape[2:]) if has_patches else 1
    return max(1, min(_MAX_INPUTS, _MAX_POSITIONS // max(1, positions)))


def _certify_chunk(model: nn.Module, images: Tensor, labels: Tensor, eps: Any, domain: Any) -> Proof:
    predicted = _Prediction.of(model, images, domain)
    wanted, radius = predicted.domain.radius(eps, images), predicted.radius
    labels = class_indices(labels, len(images), predicted.logits.shape[1]).to(radius.device)
    least, greatest = (float(round_up(end)) for end in wanted.aminmax())
    proved = radius > greatest
    if (undecided := ~proved).any():
        proved[undecided] = predicted.holds(wanted[None], undecided)
    prediction = predicted.logits.argmax(1)
    return Proof(prediction, proved & (prediction == labels), radius.where(~proved, radius.clamp_min(least)))


def _radius_that_fails(predicted: _Prediction) -> Tensor:
    """Where the search starts from above: the domain's size, or without one a radius doubled until it is too large."""
    span = float((predicted.domain.high - predicted.domain.low).max())
    if span < math.inf:
        return torch.full_like(predicted.radius, span)
    failed = (2 * predicted.radius).clamp_min(1)
    while (holds := predicted.holds(failed) & (failed < SAFE_SIZE)).any():
        failed = failed.where(~holds, 2 * failed)
    return failed


@torch.no_grad()
def certified_radius(model: nn.Module, images: Tensor, tolerance: float = 1e-4, domain: Any = UNIT_RANGE) -> Tensor:
    """The largest radius at which each prediction can be proved to hold, found by bisection.

    Args:
        model: As for `certify`.
        images: As for `certify`.
        tolerance: How far below the largest provable radius the result may lie. Each halving costs an interval pass.
        domain: As for `certify`.

    Example:
        >>> model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
        >>> linf_plugins.certified_radius(model, torch.rand(2, 1, 28, 28), tolerance=1e-3).shape
        torch.Size([2])
    """
    if not 0 < tolerance < 1:
        raise UsageError(f"tolerance must lie between 0 and 1, but is {tolerance}")
    if not has_float64(images.device):
        return certified_radius(_on_the_cpu(model), images.cpu(), tolerance, domain).to(images.device)
    chunks = images.split(_chunk_size(model, images))
    return torch.cat([_bisected(_Prediction.of(model, chunk, domain), tolerance) for chunk in chunks])


def _bisected(predicted: _Prediction, tolerance: float) -> Tensor:
    proved, failed = predicted.radius, _radius_that_fails(predicted)
    widest = max([tolerance, *failed.tolist()])
    for _ in range(math.ceil(math.log2(widest / tolerance))):
        middle = (proved + failed) / 2
        holds = predicted.holds(middle)
        proved, failed = middle.where(holds, proved), failed.where(holds, middle)
    return proved
