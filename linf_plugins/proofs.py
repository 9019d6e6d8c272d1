"""`certify` and `certified_radius`: load the model, take the defaults from its description, and run the proof."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .certification import Proof, prove, search_radius
from .data import DataConfig
from .data.decoding import as_floats
from .data.readers.arrays import as_tensor, find_columns, from_arrays
from .data.split import IMAGES_TO_CHECK, check_image_units, spread_indices
from .layers.domain import Domain, DomainLike, PerFeature
from .loading import Model, load_model, read_description
from .models import Description
from .utils.errors import UsageError


def _select_features(values: object, names: Sequence[str], what: str) -> list:
    """Return the values of a `DataFrame`'s columns, or of a `Series`, in the order of `names`."""
    table: Any = values
    # A list, so that a column of text labels does not leave the numbers as objects.
    return np.asarray(table)[..., find_columns(table.keys(), names, what)].tolist()


def _align_with_features(name: str, value: PerFeature, images: object, description: Description) -> PerFeature:
    """Put a per-feature value in the model's order of features, as the columns of a `DataFrame` are."""
    names = description.feature_names
    if names and hasattr(value, "keys"):
        return _select_features(value, names, name)
    if names and hasattr(images, "columns") and np.ndim(value) > 0:
        columns = [str(column) for column in images.columns if str(column) in names]
        if columns != list(names):
            raise UsageError(
                f"{name} has one value for each feature, but the columns are not in the model's order, "
                f"{', '.join(names)}; reorder them, or give {name} as a pandas Series indexed by column name"
            )
    return value


def _read_inputs(values: Tensor | ArrayLike, description: Description) -> tuple[Tensor, bool]:
    """Convert an array or a `DataFrame` as `evaluate` does, and say whether it held integer pixels.

    Floats keep their precision, which the proof needs.
    """
    if isinstance(values, Tensor):
        return values, False
    if hasattr(values, "columns") and description.feature_names:
        values = _select_features(values, description.feature_names, "the DataFrame")
    inputs = as_tensor(values, "the inputs")
    has_model_shape = list(inputs.shape[1:]) == list(description.input_size or inputs.shape[1:])
    if inputs.ndim < 3 or (inputs.is_floating_point() and has_model_shape):
        return inputs if inputs.is_floating_point() else inputs.double(), False
    split = from_arrays(values, np.zeros(len(inputs), int), DataConfig(pixel_max=description.pixel_max))
    return as_floats(split.within(description.domain).items.inputs), split.is_scaled


def _check_units(images: Tensor, eps: PerFeature, description: Description) -> None:
    """Refuse images or a radius that are not in the units of the model's domain, as `evaluate` does."""
    if description.is_domain_assumed:  # the proof checks any other domain itself
        Domain.of(description.domain, images).radius(eps, images)
    if images.numel() and images.is_floating_point():
        sample = (images[n].detach().float().cpu() for n in spread_indices(len(images), IMAGES_TO_CHECK))
        check_image_units(sample, description.domain, "the batch")


def _resolve(
    model: Model, images: Tensor | ArrayLike, eps: PerFeature | None, domain: DomainLike | Literal["model"]
) -> tuple[nn.Module, Tensor, PerFeature, DomainLike]:
    """Return the module, the inputs, the radius and the domain to prove within."""
    module = model if isinstance(model, nn.Module) else load_model(model)
    description = read_description(module)
    inputs, has_integer_pixels = _read_inputs(images, description)
    if eps is None:
        eps = description.eps
    if eps is None:
        raise UsageError("the model does not record the radius that it was trained for; pass eps")
    eps = _align_with_features("eps", eps, images, description)
    if isinstance(domain, str) and domain == "model":
        if inputs.ndim == 4:
            _check_units(inputs, eps, description)
        return module, inputs, eps, description.proof_domain(has_integer_pixels)
    if isinstance(domain, list | tuple | np.ndarray | Tensor):
        domain = [_align_with_features("each end of domain", end, images, description) for end in domain]
    return module, inputs, eps, domain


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
        images: A batch of images, (B, C, H, W), or of tabular inputs, (B, F), on any device. NumPy arrays are read
            as in `evaluate`, and the columns of a `DataFrame` are matched by name.
        labels: One class index for each input. Without them, `certified` says whether the prediction itself is stable.
        eps: The radius; by default the one that the model was trained for. It is one number, or one for each feature
            in the shape of an input, such as (F,) or (C, 1, 1). With several, `radius` is raised only to the smallest.
            A pandas `Series` is matched to the features by name.
        domain: The lowest and highest value of an input, each a number or one for each feature, or None for no limits.
            The default is the domain that the model was trained with. If the model records none, the proof assumes
            no limits, except for integer pixels. If the model's domain is far wider than [0, 1], such as (0, 255),
            images that all lie in [0, 1] are refused as being in the wrong units, unless `domain` is given.

    Returns:
        A `Proof`, on the device of `images`.

    Raises:
        UsageError: If the model may run anything but its listed layers, or if the inputs lie outside the domain.

    Examples:
        >>> model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
        >>> proof = linf_plugins.certify(model, torch.rand(2, 1, 28, 28), torch.tensor([6, 8]), eps=0.1)
        >>> bool((proof.radius[proof.certified] >= 0.1).all())
        True
    """
    module, inputs, eps, limits = _resolve(model, images, eps, domain)
    targets = None if labels is None else as_tensor(labels, "the labels")
    return prove(module, inputs, targets, eps, limits)


def certified_radius(
    model: Model, images: Tensor | ArrayLike, tolerance: float = 1e-4, domain: DomainLike | Literal["model"] = "model"
) -> Tensor:
    """Find, by bisection, the largest radius within which each prediction can be proved not to change.

    Args:
        model: As for `certify`.
        images: As for `certify`.
        tolerance: How far below the largest provable radius the result may lie. Each halving costs an interval pass.
        domain: As for `certify`.

    Examples:
        >>> model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
        >>> linf_plugins.certified_radius(model, torch.rand(2, 1, 28, 28), tolerance=1e-3).shape
        torch.Size([2])
    """
    module, inputs, _, limits = _resolve(model, images, 0.0, domain)
    return search_radius(module, inputs, tolerance, limits)
