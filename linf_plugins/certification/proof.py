"""Proofs of robustness for a batch of images."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..errors import UsageError
from ..layers import check_pixels
from ..models import ChainNet
from . import lipschitz
from .intervals import Interval, provable_layers
from .margins import margin_bounds, worst_margin
from .rounding import round_up


class Proof(NamedTuple):
    """One value for each image."""

    prediction: Tensor
    """The class with the largest logit."""
    certified: Tensor
    """Whether the prediction is correct, and proved to stay so within eps. A tie is not proved."""
    radius: Tensor
    """The prediction, right or wrong, is proved to hold at least this far. In pixel units, at most 1."""


def _predict(model: nn.Module, images: Tensor) -> tuple[list[nn.Module], Tensor, Tensor]:
    """The model's layers, its logits, and the radius that the forward pass alone proves."""
    layers = provable_layers(model)
    check_pixels(images)
    for net in model.modules():
        if isinstance(net, ChainNet):
            net.check_shape(images)
    if all(type(layer) in lipschitz.RULES for layer in layers):
        logits, radius = lipschitz.logits_and_radius(layers, images.float())
    else:
        logits, radius = model(images.float()), images.new_zeros(len(images), dtype=torch.float32)
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise UsageError(
            f"expected logits for two or more classes, but the model's output has shape {tuple(logits.shape)}"
        )
    return layers, logits, radius


def _holds(layers: Sequence[nn.Module], images: Tensor, prediction: Tensor, eps: float | Tensor) -> Tensor:
    return worst_margin(margin_bounds(layers, Interval.around(images, eps), prediction), prediction) > 0


@torch.no_grad()
def certify(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Proof:
    """Prove that no change of up to `eps` in each pixel, within [0, 1], alters the prediction.

    The proof is about the float32 network as it runs, rounding included. For a 1-Lipschitz network the radius is
    half the margin less a rounding bound, raised to `eps` where intervals prove that; for others it is `eps` or 0.
    Raises ValueError for a model in training mode, a layer with no known bound, or pixels outside [0, 1].
    """
    if not 0 <= eps <= 1:
        raise UsageError(f"eps is in [0, 1] pixel units, such as 8 / 255, but is {eps}")
    layers, logits, radius = _predict(model, images)
    labels = torch.as_tensor(labels, device=logits.device)
    if labels.shape != radius.shape or labels.is_floating_point():
        raise UsageError(
            f"expected one class index for each of {len(images)} images, "
            f"but labels are {labels.dtype} {tuple(labels.shape)}"
        )
    if ((labels < 0) | (labels >= logits.shape[1])).any():
        raise UsageError(
            f"labels must lie in 0 to {logits.shape[1] - 1}, but range over {labels.min()} to {labels.max()}"
        )
    prediction = logits.argmax(1)
    reach = float(round_up(torch.tensor(eps, dtype=torch.float64)))
    proved = radius > reach
    if (open_ := ~proved).any():
        proved[open_] = _holds(layers, images[open_], prediction[open_], eps)
    return Proof(prediction, proved & (prediction == labels), radius.where(~proved, radius.clamp_min(reach)))


@torch.no_grad()
def certified_radius(model: nn.Module, images: Tensor, tolerance: float = 1e-4) -> Tensor:
    """The largest radius, to within `tolerance`, at which each prediction can be proved to hold. It bisects."""
    if not 0 < tolerance < 1:
        raise UsageError(f"tolerance must lie between 0 and 1, but is {tolerance}")
    layers, logits, proved = _predict(model, images)
    prediction, failed = logits.argmax(1), torch.ones_like(proved)
    for _ in range(math.ceil(-math.log2(tolerance))):
        middle = (proved + failed) / 2
        holds = _holds(layers, images, prediction, middle)
        proved, failed = middle.where(holds, proved), failed.where(holds, middle)
    return proved
