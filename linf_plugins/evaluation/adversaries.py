"""The attacks of an evaluation. Each proposes images; the evaluation judges them."""

from collections.abc import Callable

import torchattacks
from torch import Tensor, nn

PGD_STEPS = 20


def pgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    return torchattacks.PGD(model, eps=eps, alpha=eps / 4, steps=PGD_STEPS)(images, labels)


ATTACKS: dict[str, Callable[[nn.Module, Tensor, Tensor, float], Tensor]] = {"pgd": pgd}
