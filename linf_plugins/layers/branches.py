"""Layers that run several networks on one input, and combine their outputs."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..utils.class_names import class_key, has_standard_order
from ..utils.errors import UsageError
from ..utils.values import boolean, parse_value
from .sequential import run_layers
from .tracing import exact_if_traced, refuse_torchscript


def mean_in_order(values: Sequence[Tensor]) -> Tensor:
    """Return the mean, summed from the left. Each step is monotone after rounding, and the same on every device."""
    return sum(values[1:], values[0]) * (1 / len(values))


def _sorting_network(count: int) -> Iterator[tuple[int, int]]:
    """Yield the pairs that Batcher's odd-even merge sort compares, O(n log² n) in all."""
    run = 1
    while run < count:
        gap = run
        while gap:
            for start in range(gap % run, count - gap, 2 * gap):
                for low in range(start, min(start + gap, count - gap)):
                    if low // (2 * run) == (low + gap) // (2 * run):
                        yield low, low + gap
            gap //= 2
        run *= 2


def _median_network(count: int) -> list[tuple[int, int, bool, bool]]:
    """Return the comparisons that the median depends on, each with whether its minimum and its maximum are needed."""
    needed = {(count - 1) // 2, count // 2}
    steps = []
    for low, high in list(_sorting_network(count))[::-1]:
        if low in needed or high in needed:
            steps.append((low, high, low in needed, high in needed))
            needed |= {low, high}
    return steps[::-1]


def median_of(values: Sequence[Tensor]) -> Tensor:
    """Return the elementwise median, which for an even count is the mean of the middle two.

    It uses only minima and maxima. They propagate NaN, which `sort` would hide, and verifiers can bound them.
    """
    ordered = list(values)
    for low, high, needs_minimum, needs_maximum in _median_network(len(values)):
        first = ordered[low]
        second = ordered[high]
        if needs_minimum:
            ordered[low] = first.minimum(second)
        if needs_maximum:
            ordered[high] = first.maximum(second)
    middle = len(values) // 2
    return ordered[middle] if len(values) % 2 else mean_in_order(ordered[middle - 1 : middle + 1])


def _check_shapes(layer: nn.Module, outputs: Sequence[Tensor]) -> None:
    if isinstance(outputs[0], fx.Proxy):
        return
    shapes = {tuple(output.shape) for output in outputs}
    if len(shapes) > 1:
        raise UsageError(f"the branches of {type(layer).__name__} must agree in shape, but give {sorted(shapes)}")


def _label_names_in(member: nn.Module) -> list[list[str]]:
    configs = (getattr(part, "pretrained_cfg", {}) for part in member.modules())
    return [list(config["label_names"]) for config in configs if config.get("label_names")]


def shared_label_names(members: Iterable[nn.Module]) -> list[str] | None:
    """Return the members' class names, if any member has them. Raise unless all have them in the same order."""
    by_member = [_label_names_in(member) for member in members]
    named = [names for found in by_member for names in found]
    for names in named:
        if list(map(class_key, names)) != list(map(class_key, named[0])):
            raise UsageError(f"an ensemble's members have different classes, or orders of them: {named[0]} and {names}")
    if named and not all(by_member) and not has_standard_order(named[0]):
        raise UsageError(
            f"only some of an ensemble's members name their classes, so the others may not have the order {named[0]}; "
            "train them all on the same labels, or give the others label_names in config.json or pretrained_cfg"
        )
    return named[0] if named else None


class Branches(nn.Module):
    """Run several members on one input, and take the mean of their outputs. A subclass may override `combine`."""

    relaxable = True
    __prepare_scriptable__ = refuse_torchscript

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        if not self.members:
            raise UsageError(f"{type(self).__name__} needs at least one member")

    def combine(self, outputs: Sequence[Tensor]) -> Tensor:
        """Combine the members' outputs. This must be monotone, because it also combines the ends of intervals."""
        _check_shapes(self, outputs)
        return mean_in_order(outputs)

    def forward(self, x: Tensor, **relaxation: Any) -> Tensor:
        x, relaxation = exact_if_traced(x, relaxation)
        # Each member gets a copy, because it may work in place.
        return self.combine([run_layers([member], x.clone(), relaxation) for member in self.members])


class Residual(Branches):
    """Compute (x + block(x)) / 2, which is 1-Lipschitz if the block is.

    Args:
        block: Layers whose output has the shape of their input.

    Examples:
        >>> Residual(Sequential(Distance(8, 8), MeanShift(8)))(torch.rand(2, 8)).shape
        torch.Size([2, 8])
    """

    def __init__(self, block: nn.Module) -> None:
        super().__init__([nn.Identity(), block])


class Concat(Branches):
    """Concatenate the outputs of several branches, as features or as channels. It is 1-Lipschitz if they are.

    Args:
        *branches: Layers that take the same input. Their outputs may differ only in the number of channels.

    Examples:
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
    """Take the mean or the median of several networks' logits. It is certifiable, or 1-Lipschitz, if they all are.

    Train the members separately. `linf_plugins.ensemble` builds an ensemble that can be saved.

    Args:
        members: Networks that take the same inputs, and have the same classes.
        median: Take the median of each logit, so that a majority outvotes the rest. The members' logits must not
            differ by a constant offset, which `linf_plugins.ensemble` removes.

    Examples:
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
    """Return the branches of a layer, or an empty list if it has none."""
    return list(layer.members) if isinstance(layer, Branches) else []


def nets_by_prefix(model: nn.Module) -> dict[str, nn.Module]:
    """Return an ensemble's members, or else the model itself, each under the prefix of its state dict keys."""
    return {f"members.{n}.": member for n, member in enumerate(members_of(model))} or {"": model}
