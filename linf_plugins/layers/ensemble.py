"""Several networks as one."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ..utils.errors import UsageError
from ..utils.values import simplified
from .sequential import run_layers


def mean_in_order(values: Sequence[Tensor]) -> Tensor:
    """Sums from the left, and one product. Each step is monotone after rounding, and the same on every back end."""
    return sum(values[1:], values[0]) * (1 / len(values))


def shared_label_names(members: Iterable[nn.Module]) -> list[str] | None:
    """The names of the members' classes, where any has them. A logit must mean the same class in all."""
    configs = (getattr(part, "pretrained_cfg", {}) for member in members for part in member.modules())
    named = [list(config["label_names"]) for config in configs if config.get("label_names")]
    for names in named:
        if list(map(simplified, names)) != list(map(simplified, named[0])):
            raise UsageError(f"an ensemble's members have different classes, or orders of them: {named[0]} and {names}")
    return named[0] if named else None


class Ensemble(nn.Module):
    """The mean of its members' logits. It can be proved if they can, and is 1-Lipschitz if they are.

    Train the members apart. `linf_plugins.ensemble` makes one that can be saved.

    Args:
        members: Networks that take the same inputs, and have the same classes.

    Example:
        >>> both = Ensemble([DistanceHead(4, 3), DistanceHead(4, 3)]).eval()
        >>> linf_plugins.certify(both, torch.rand(2, 4), [0, 1], eps=0.01).certified.shape
        torch.Size([2])
    """

    relaxable = True

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        if not self.members:
            raise UsageError("an ensemble needs at least one member")
        shared_label_names(self.members)

    def forward(self, x: Tensor, **relaxation: Any) -> Tensor:
        logits = [run_layers([member], x.clone(), relaxation) for member in self.members]  # one may work in place
        if len({each.shape for each in logits}) > 1:
            raise UsageError(f"an ensemble's members must agree in shape, but give {[tuple(y.shape) for y in logits]}")
        return mean_in_order(logits)


def members_of(layer: nn.Module) -> list[nn.Module]:
    """None, for any other layer."""
    return list(layer.members) if type(layer) is Ensemble else []
