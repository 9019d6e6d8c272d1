"""`certify` and `certified_radius`: load the model, take the defaults from its description, and run the proof."""

from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .certification import Proof, prove, search_radius
from .layers.domain import UNIT_RANGE, DomainLike, PerFeature
from .loading import Model, open_model
from .models.description import get_description
from .utils.errors import UsageError


def _as_module(model: Model) -> nn.Module:
    return model if isinstance(model, nn.Module) else open_model(model).on_pixels.eval()


def _as_tensor(values: Tensor | ArrayLike) -> Tensor:
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def _resolve_domain(model: nn.Module, inputs: Tensor, domain: DomainLike | Literal["model"]) -> DomainLike:
    """Return the domain to prove within. If it is unknown, have no limits, since a narrower one would be unsound."""
    if not (isinstance(domain, str) and domain == "model"):
        return domain
    description = get_description(model)
    if description.is_recorded:
        return description.domain
    # The user may have put a trained model inside a container, behind layers that change the range of its input.
    parts = [get_description(part) for part in model.modules() if hasattr(part, "pretrained_cfg")]
    has_unit_range = all(tuple(part.domain or ()) == UNIT_RANGE for part in parts)
    return UNIT_RANGE if has_unit_range and inputs.ndim == 4 else None


def certify(
    model: Model,
    images: Tensor | ArrayLike,
    labels: Tensor | ArrayLike | None = None,
    eps: PerFeature | None = None,
    domain: DomainLike | Literal["model"] = "model",
) -> Proof:
    """Prove that no change of up to `eps` in each pixel alters the prediction.

    The proof is about the float32 network as it runs, including its rounding errors. For a 1-Lipschitz network, the
    radius is half the margin minus a bound on those errors, and is raised to `eps` where interval bounds prove that.
    For other networks it is either `eps` or 0.

    Args:
        model: A module in evaluation mode whose layers all have rules, or a name or folder that `load_model` accepts.
        images: A batch of images, (B, C, H, W), or of tabular inputs, (B, F), on any device.
        labels: One class index for each input. Without them, `certified` says whether the prediction itself is stable.
        eps: The radius; by default the one that the model was trained for. It is one number, or one for each feature
            in the shape of an input, such as (F,) or (C, 1, 1). With several, `radius` is raised only to the smallest.
        domain: The lowest and highest value of an input, each a number or one for each feature, or None for no limits.
            The default is the domain that the model was trained with. If the model records none, it is [0, 1] for
            images and unlimited for other inputs.

    Returns:
        A `Proof`, on the device of `images`.

    Raises:
        UsageError: If the model may run anything but its listed layers, or if the inputs lie outside the domain.

    Example:
        >>> model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
        >>> proof = linf_plugins.certify(model, torch.rand(2, 1, 28, 28), torch.tensor([6, 8]), eps=0.1)
        >>> bool((proof.radius[proof.certified] >= 0.1).all())
        True
    """
    module = _as_module(model)
    inputs = _as_tensor(images)
    if eps is None:
        eps = get_description(module).eps
    if eps is None:
        raise UsageError("the model does not record the radius that it was trained for; pass eps")
    targets = None if labels is None else _as_tensor(labels)
    return prove(module, inputs, targets, eps, _resolve_domain(module, inputs, domain))


def certified_radius(
    model: Model, images: Tensor | ArrayLike, tolerance: float = 1e-4, domain: DomainLike | Literal["model"] = "model"
) -> Tensor:
    """Find, by bisection, the largest radius within which each prediction can be proved not to change.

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
    module = _as_module(model)
    inputs = _as_tensor(images)
    return search_radius(module, inputs, tolerance, _resolve_domain(module, inputs, domain))
