"""Several networks as one."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ..errors import UsageError
from .sequential import run_layers


def mean_in_order(values: Sequence[Tensor]) -> Tensor:
    """Sums from the left, and one product. Each step is monotone after rounding, and the same on every back end."""
    return sum(values[1:], values[0]) * (1 / len(values))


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

    def forward(self, x: Tensor, **relaxation: Any) -> Tensor:
        logits = [run_layers([member], x.clone(), relaxation) for member in self.members]  # one may work in place
        if len({each.shape for each in logits}) > 1:
            raise UsageError(f"an ensemble's members must agree in shape, but give {[tuple(y.shape) for y in logits]}")
        return mean_in_order(logits)


def members_of(layer: nn.Module) -> list[nn.Module]:
    """None, for any other layer."""
    return list(layer.members) if type(layer) is Ensemble else []
