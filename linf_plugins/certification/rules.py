"""The registry of rules. Each type of layer has one entry, and a type without one cannot be certified."""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.branches import members_of
from ..models.containers import layers_of, methods_of
from ..utils.errors import UsageError
from .bounds import Drift, Interval

IntervalRule = Callable[[Any, Interval], Interval]


@dataclass(frozen=True)
class Rules:
    """The rules for one type of layer. See `register_layer` for the fields."""

    interval: IntervalRule
    drift: Callable[[Any, Drift], Drift] | None
    gain: Callable[[Any], float] | None
    training: IntervalRule | None
    flops: Callable[[Any, Tensor], int] | None
    affine: Callable[[Any, torch.dtype], tuple[Tensor, Tensor]] | None
    lines: Callable[[Any, Interval], tuple[Tensor, Tensor, Tensor]] | None
    transposed: Callable[[Any, Tensor, torch.Size], tuple[Tensor, Tensor]] | None
    plain: Callable[[Any], nn.Module]
    reproducible: Callable[[Any], bool] | None
    methods: dict[str, object]
    """The methods that the type had when it was registered. A proof is refused if one has been replaced since."""


RULES: dict[type, Rules] = {}
_SUBSTITUTES = {
    nn.Linear: "Dense",
    nn.Conv2d: "DenseConv or DistanceConv",
    nn.BatchNorm1d: "MeanShift",
    nn.BatchNorm2d: "MeanShift",
}


def register_layer(
    kind: type[nn.Module],
    interval: IntervalRule,
    *,
    drift: Callable[[Any, Drift], Drift] | None = None,
    gain: Callable[[Any], float] | None = None,
    training: IntervalRule | None = None,
    flops: Callable[[Any, Tensor], int] | None = None,
    affine: Callable[[Any, torch.dtype], tuple[Tensor, Tensor]] | None = None,
    lines: Callable[[Any, Interval], tuple[Tensor, Tensor, Tensor]] | None = None,
    transposed: Callable[[Any, Tensor, torch.Size], tuple[Tensor, Tensor]] | None = None,
    plain: Callable[[Any], nn.Module] = copy.deepcopy,
    reproducible: Callable[[Any], bool] | None = None,
) -> None:
    """Register the rules for a new type of layer, so that networks that contain it can be trained and certified.

    A proof is only as sound as these rules. Test them with `check_layer`.

    Args:
        kind: The exact type. Subclasses do not inherit its rules.
        interval: `(layer, box) -> Interval`. It must contain every value that the layer computes in float32, rounding
            included, for any input in the box.
        drift: `(layer, drift) -> Drift`, for a Lipschitz layer. If every layer has one, a forward pass proves a radius.
        gain: `(layer) -> float`, the Lipschitz constant in ℓ∞. Training derives the required margin from it.
        training: `(layer, box) -> Interval`, differentiable, which may ignore rounding. Training needs this or `gain`.
        flops: `(layer, output) -> int`, the multiply-adds needed for an output. Without it, FLOPs are unknown.
        affine: `(layer, dtype) -> (weight, bias)`, for a layer that computes as `Dense` does.
        lines: `(layer, box) -> (lower slope, upper slope, upper offset)`: for CROWN-IBP, a line through 0 below an
            activation, and a line above it.
        transposed: `(layer, slopes, shape of an input) -> (slopes, offset)`: for CROWN-IBP, linear functions of the
            flattened output as linear functions of the flattened input. Slopes are (batch, functions, values).
        plain: `(layer) -> nn.Module`, for export: the layer at inference, in operations that `torch.fx` can trace.
        reproducible: `(layer) -> bool`: whether IEEE 754 fixes every bit of its output, as it does when the order of
            every sum is fixed. Proofs carry over to an export only if that holds for every layer.

    Examples:
        >>> class Clip(torch.nn.Module):
        ...     def forward(self, x):
        ...         return x.clamp(-1, 1)
        >>> def through_ends(layer, box):  # sound for a layer that is monotone, also after rounding
        ...     return Interval(layer(box.lower), layer(box.upper))
        >>> register_layer(Clip, through_ends, drift=lambda layer, d: d.exact(layer(d.value)), gain=lambda layer: 1)
    """
    if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
        raise UsageError(f"rules can be registered only for a subclass of nn.Module, but got {kind!r}")
    if kind in RULES:
        raise UsageError(f"{kind.__name__} already has rules")
    RULES[kind] = Rules(
        interval, drift, gain, training, flops, affine, lines, transposed, plain, reproducible, methods_of(kind)
    )


def rules_for(layer: nn.Module) -> Rules:
    """Return the rules for the exact type of the layer, or raise an error that suggests a fix."""
    kind = type(layer)
    if kind in RULES:
        return RULES[kind]
    if kind in _SUBSTITUTES:
        fix = f"use linf_plugins.layers.{_SUBSTITUTES[kind]} in its place"
    elif any(layer.children()):
        fix = "its forward may run anything, so put the layers in a linf_plugins.layers.Sequential"
        leaves = (part for part in layer.modules() if not any(part.children()) and layers_of(part))
        unknown = [type(part).__name__ for part in leaves if type(part) not in RULES]
        if unknown:
            fix = f"its {unknown[0]} has none either, and {fix}"
    else:
        fix = "linf_plugins.extend.register_layer adds one"
    raise UsageError(f"cannot certify a model that contains a {kind.__name__}, which has no sound bound; {fix}")


def first_without_rule(rule: str, layers: Sequence[nn.Module]) -> nn.Module | None:
    """Return the first layer, including those inside branches, that does not have the named rule."""
    for layer in layers:
        if not getattr(rules_for(layer), rule):
            return layer
        branch_layers = [part for member in members_of(layer) for part in layers_of(member)]
        inner = first_without_rule(rule, branch_layers)
        if inner is not None:
            return inner
    return None


def lipschitz_constant(layers: Sequence[nn.Module]) -> float:
    """Return the product of the gains of those layers that have one."""
    return math.prod(gain(layer) for layer in layers if (gain := rules_for(layer).gain))


def training_boxes(layers: Sequence[nn.Module], box: Interval) -> list[Interval]:
    """Return the input box followed by differentiable bounds on the output of each layer."""
    boxes = [box]
    for layer in layers:
        rule = rules_for(layer).training
        if not rule:
            raise UsageError(f"a {type(layer).__name__} has no rule for interval bounds in training")
        boxes.append(rule(layer, boxes[-1]))
    return boxes


def is_reproducible(model: nn.Module) -> bool:
    """Return True if IEEE 754 fixes every bit of the model's output."""
    return all((rule := rules_for(layer).reproducible) and rule(layer) for layer in layers_of(model))


def plain_copy(model: nn.Module) -> nn.Module:
    """Return a copy of the model that uses only torch's own operations."""
    return nn.Sequential(*(rules_for(layer).plain(layer) for layer in layers_of(model)))


def always(layer: nn.Module) -> bool:
    return True


def unit_gain(layer: nn.Module) -> float:
    return 1.0


def through_ends(layer: nn.Module, box: Interval) -> Interval:
    """Bound a monotone layer by running it on both ends of the box.

    Rounded addition, subtraction and multiplication are monotone too, so the bounds need no error term.
    """
    return Interval(layer(box.lower), layer(box.upper))
