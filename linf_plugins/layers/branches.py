"""Layers that run several networks on one input, and combine their outputs."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..utils.errors import UsageError
from ..utils.values import boolean, normalize_name, parse_value
from .sequential import run_layers
from .tracing import exact_if_traced, refuse_torchscript


def mean_in_order(values: Sequence[Tensor]) -> Tensor:
    """Sums from the left, and one product. Each step is monotone after rounding, and the same on every back end."""
    return sum(values[1:], values[0]) * (1 / len(values))


def median_of(values: Sequence[Tensor]) -> Tensor:
    """For an even count, the mean of the middle two. Minima and maxima pass NaN on, where `sort` would hide it."""
    ordered, middle = list(values), len(values) // 2
    for end in reversed(range((len(ordered) - 1) // 2, len(ordered))):  # a bubble sort, down to the middle
        for n in range(end):
            ordered[n], ordered[n + 1] = ordered[n].minimum(ordered[n + 1]), ordered[n].maximum(ordered[n + 1])
    return ordered[middle] if len(ordered) % 2 else mean_in_order(ordered[middle - 1 : middle + 1])


def _check_shapes(layer: nn.Module, outputs: Sequence[Tensor]) -> None:
    if not isinstance(outputs[0], fx.Proxy) and len(shapes := {tuple(each.shape) for each in outputs}) > 1:
        raise UsageError(f"the branches of {type(layer).__name__} must agree in shape, but give {sorted(shapes)}")


def shared_label_names(members: Iterable[nn.Module]) -> list[str] | None:
    """The names of the members' classes, where any has them. A logit must mean the same class in all."""
    configs = (getattr(part, "pretrained_cfg", {}) for member in members for part in member.modules())
    named = [list(config["label_names"]) for config in configs if config.get("label_names")]
    for names in named:
        if list(map(normalize_name, names)) != list(map(normalize_name, named[0])):
            raise UsageError(f"an ensemble's members have different classes, or orders of them: {named[0]} and {names}")
    return named[0] if named else None


class Branches(nn.Module):
    """The mean of its members' outputs, unless a subclass combines them otherwise."""

    relaxable = True
    __prepare_scriptable__ = refuse_torchscript

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        if not self.members:
            raise UsageError(f"{type(self).__name__} needs at least one member")

    def combine(self, outputs: Sequence[Tensor]) -> Tensor:
        """It never decreases where an output grows, so it combines the ends of intervals too."""
        _check_shapes(self, outputs)
        return mean_in_order(outputs)

    def forward(self, x: Tensor, **relaxation: Any) -> Tensor:
        x, relaxation = exact_if_traced(x, relaxation)
        # Copies, since a member may work in place.
        return self.combine([run_layers([member], x.clone(), relaxation) for member in self.members])


class Residual(Branches):
    """(x + block(x)) / 2, which is 1-Lipschitz if the block is.

    Args:
        block: Layers whose output has the shape of their input.

    Example:
        >>> Residual(Sequential(Distance(8, 8), MeanShift(8)))(torch.rand(2, 8)).shape
        torch.Size([2, 8])
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__([nn.Identity(), block])


class Concat(Branches):
    """Its branches' outputs side by side, as features or as channels. It is 1-Lipschitz if they are.

    Args:
        *branches: Layers that take the same input. Their outputs may differ only in the number of channels.

    Example:
        >>> Concat(Distance(4, 8), torch.nn.Identity())(torch.rand(2, 4)).shape
        torch.Size([2, 12])
    """

    def __init__(self, *branches: nn.Module) -> None:
        super().__init__(branches)

    def combine(self, outputs: Sequence[Tensor]) -> Tensor:
        if not isinstance(outputs[0], fx.Proxy) and len({each.shape[2:] for each in outputs}) > 1:
            shapes = [tuple(each.shape) for each in outputs]
            raise UsageError(f"the branches of Concat may differ only in their channels, but give {shapes}")
        return torch.cat(list(outputs), 1)


class Ensemble(Branches):
    """The mean or the median of its members' logits. It can be proved if they can, and is 1-Lipschitz if they are.

    Train the members apart. `linf_plugins.ensemble` makes one that can be saved.

    Args:
        members: Networks that take the same inputs, and have the same classes.
        median: Take each class's median, in which a majority outvotes the rest. The members' logits must lie at one
            level, as `linf_plugins.ensemble` leaves them.

    Example:
        >>> both = Ensemble([DistanceHead(4, 3), DistanceHead(4, 3)]).eval()
        >>> linf_plugins.certify(both, torch.rand(2, 4), [0, 1], eps=0.01).certified.shape
        torch.Size([2])
    """

    def __init__(self, members: Iterable[nn.Module], median: bool = False) -> None:
        super().__init__(members)
        shared_label_names(self.members)
        self.median = parse_value("median", median, boolean)

    def combine(self, outputs: Sequence[Tensor]) -> Tensor:
        _check_shapes(self, outputs)
        return median_of(outputs) if self.median else mean_in_order(outputs)

    def extra_repr(self) -> str:
        return "median=True" if self.median else ""


def members_of(layer: nn.Module) -> list[nn.Module]:
    """None, for a layer without branches."""
    return list(layer.members) if isinstance(layer, Branches) else []


def nets_by_prefix(model: nn.Module) -> dict[str, nn.Module]:
    """An ensemble's members, or else the model itself, under the prefix that their weights' names have."""
    return {f"members.{n}.": member for n, member in enumerate(members_of(model))} or {"": model}
