"""`certify` and `certified_radius`: load the model, take the defaults from its description, and run the proof."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .certification import Proof, prove, search_radius
from .data import DataConfig
from .data.decoding import as_floats
from .data.readers.arrays import as_tensor, from_arrays
from .data.split import Split, spread_indices
from .layers.domain import DomainLike, PerFeature
from .loading import Model, load_model, read_description
from .models import Description
from .utils.errors import UsageError

_IMAGES_TO_CHECK = 256


def _select_features(values: object, names: Sequence[str], what: str) -> list:
    """Return the values of a `DataFrame`'s columns, or of a `Series`, in the order of `names`."""
    table: Any = values
    keys = [str(key) for key in table.keys()]  # noqa: SIM118, because iterating over a Series yields its values
    missing = [name for name in names if keys.count(name) != 1]
    if missing:
        raise UsageError(f"{what} must have exactly one column named {missing[0]!r}")
    # A list, so that a column of text labels does not leave the numbers as objects.
    return np.asarray(table)[..., [keys.index(name) for name in names]].tolist()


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


def _read_inputs(values: Tensor | ArrayLike, description: Description) -> Tensor:
    """Convert an array or a `DataFrame` as `evaluate` does. Floats keep their precision, which the proof needs."""
    if isinstance(values, Tensor):
        return values
    if hasattr(values, "columns") and description.feature_names:
        values = _select_features(values, description.feature_names, "the DataFrame")
    inputs = as_tensor(values, "the inputs")
    has_model_shape = list(inputs.shape[1:]) == list(description.input_size or inputs.shape[1:])
    if inputs.ndim < 3 or (inputs.is_floating_point() and has_model_shape):
        return inputs if inputs.is_floating_point() else inputs.double()
    split = from_arrays(values, np.zeros(len(inputs), int), DataConfig(pixel_max=description.pixel_max))
    return as_floats(split.within(description.domain).items.inputs)


def _check_units(inputs: Tensor, description: Description) -> None:
    """Refuse images in [0, 1] if the model's domain is far wider, as `evaluate` does."""
    if inputs.ndim == 4 and inputs.numel() and inputs.is_floating_point() and description.domain != [0, 1]:
        images = inputs.detach()[spread_indices(len(inputs), _IMAGES_TO_CHECK)].float().cpu()
        examples = [(image, 0) for image in images]
        Split(examples, origin="the batch", shape=tuple(inputs.shape[1:]), is_scaled=False).within(description.domain)


def _resolve(
    model: Model, images: Tensor | ArrayLike, domain: DomainLike | Literal["model"]
) -> tuple[nn.Module, Tensor, DomainLike, Description]:
    """Return the module, the inputs, the domain to prove within, and the model's description."""
    module = model if isinstance(model, nn.Module) else load_model(model)
    description = read_description(module)
    inputs = _read_inputs(images, description)
    if not (isinstance(domain, str) and domain == "model"):
        if isinstance(domain, list | tuple | np.ndarray | Tensor):
            domain = [_align_with_features("each end of domain", end, images, description) for end in domain]
        return module, inputs, domain, description
    _check_units(inputs, description)
    # A domain that is too narrow would give false certificates, so assume [0, 1] only for images.
    is_known = description.is_recorded or inputs.ndim == 4
    return module, inputs, description.domain if is_known else None, description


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
            The default is the domain that the model was trained with. If the model records none, it is [0, 1] for
            images and unlimited for other inputs. If the model's domain is far wider than [0, 1], such as (0, 255),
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
    module, inputs, limits, description = _resolve(model, images, domain)
    if eps is None:
        eps = description.eps
    if eps is None:
        raise UsageError("the model does not record the radius that it was trained for; pass eps")
    eps = _align_with_features("eps", eps, images, description)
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
    module, inputs, limits, _ = _resolve(model, images, domain)
    return search_radius(module, inputs, tolerance, limits)
