"""A certifiable model as a graph of torch's own operations."""

import copy

from timm.layers import DropPath
from torch import fx, nn

from .. import layers as ours
from ..certification.provable import provable_layers
from ..errors import UsageError
from ..layers.borrowing import kept_modes
from ..layers.ensemble import members_of
from ..layers.logits import ClassLogits
from ..models.containers import layers_of
from ..models.normalized import without_wrappers
from .plain_layers import PlainDense, PlainDistance, PlainEnsemble, PlainShift

_NEURONS_AT_ONCE = 16
_LARGEST = (ours.Distance, ours.DistanceConv, ours.DistanceHead)
_SORTED = (ours.SortedDistance, ours.SortedDistanceHead)
_SHIFTS = (ours.MeanShift, ours.Standardize)
_IDLE = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, DropPath)
_BIT_EXACT = (
    *(*_LARGEST, *_SHIFTS, *_IDLE, ours.Normalize, ours.ClassSubset, ours.GroupSort, nn.Flatten, nn.Unflatten, nn.ReLU),
    *(nn.MaxPool1d, nn.MaxPool2d, nn.AdaptiveMaxPool1d, nn.AdaptiveMaxPool2d, ours.Ensemble),
)
"""None of these leaves the order of a sum open, so IEEE 754 fixes each result."""


def is_bit_exact(model: nn.Module) -> bool:
    return all(type(layer) in _BIT_EXACT and all(map(is_bit_exact, members_of(layer))) for layer in layers_of(model))


def _plain(layer: nn.Module, neurons_at_once: int) -> nn.Module:
    """Types are exact, as in a proof: a plugin's subclass may compute anything."""
    if isinstance(layer, ours.Distance) and type(layer) in _LARGEST + _SORTED:
        return PlainDistance(layer, neurons_at_once)
    if isinstance(layer, ours.Dense) and type(layer) in (ours.Dense, ours.DenseConv, ours.UnitDense):
        return PlainDense(layer)
    if isinstance(layer, ours.MeanShift) and type(layer) in _SHIFTS:
        return PlainShift(layer)
    if members := members_of(layer):
        return PlainEnsemble(_chain(layers_of(member), neurons_at_once) for member in members)
    return copy.deepcopy(layer)


def _chain(layers: list[nn.Module], neurons_at_once: int) -> nn.Module:
    return nn.Sequential(*(_plain(layer, neurons_at_once) for layer in layers if type(layer) not in _IDLE))


def exportable_layers(model: nn.Module) -> list[nn.Module]:
    """Those that a proof would bound, of a model in evaluation mode."""
    try:
        return provable_layers(model.module if isinstance(model, ClassLogits) else model)
    except UsageError as error:
        raise UsageError(f"only a model that can be proved can be exported; {error}") from error


def traced(model: nn.Module, neurons_at_once: int) -> fx.GraphModule:
    model = without_wrappers(model)
    with kept_modes(model):
        plain = _chain(exportable_layers(model.eval()), neurons_at_once)
    try:
        return fx.symbolic_trace(plain).eval()
    except fx.proxy.TraceError as error:
        raise UsageError(f"a layer that a plugin has added cannot be traced by torch.fx: {error}") from error


def to_plain_torch(model: nn.Module) -> nn.Module:
    """A copy of a certifiable model at inference, made of torch's own operations. It takes any batch size.

    Saved with `torch.save` or `torch.export`, it loads without this package. It is far slower than the kernels.

    Args:
        model: A model that `certify` can prove. It is left as it is.

    Returns:
        A `torch.fx.GraphModule`. For plain and convolutional ℓ∞-dist nets its logits are the model's, bit for bit.

    Example:
        >>> model = timm.create_model("linf_dist_tiny", width=32).eval()
        >>> images = torch.rand(3, 1, 28, 28)
        >>> torch.equal(linf_plugins.to_plain_torch(model)(images), model(images))
        True
    """
    return traced(model, _NEURONS_AT_ONCE)
