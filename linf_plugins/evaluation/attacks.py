"""The attacks of an evaluation. Each proposes images; the evaluation judges them."""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from pyautoattack import AutoAttack
from pyautoattack.square import SquareAttack
from torch import Tensor, nn

from ..attacks import PyramidAttack, RelaxedPGD
from ..attacks.pyramid import scales_for
from ..attacks.relaxed_pgd import lost_margin
from ..layers.sequential import has_relaxation
from ..utils.errors import UsageError
from ..utils.logits import count_classes

Run = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
"""From a model, images, labels and a radius to images."""

PGD_STEPS = 20
_RESULT_KEYS = (
    "clean certified worst_case corrupted mce eps images model dataset classes settings audited source none "
    "seeds runs pgd_steps pgd_restarts split balanced per_class confusion index file label prediction radius"
)


@dataclass(frozen=True)
class Attack:
    """The fields are the arguments of `register_attack`."""

    run: Run
    label: str
    suits: Callable[[nn.Module], bool]
    by_default: bool
    within_eps: bool


ATTACKS: dict[str, Attack] = {}


def register_attack(
    name: str,
    run: Run,
    *,
    label: str | None = None,
    suits: Callable[[nn.Module], bool] = lambda model: True,
    by_default: bool = False,
    within_eps: bool = True,
) -> None:
    """Add an attack to `--attacks`, to the results and to the tables.

    Args:
        name: Its flag value and its key in the results, in lower case.
        run: `(model, images, labels, eps) -> images`. It meets images in [0, 1] that are neither misclassified nor
            certified. What it returns is clipped to the budget and judged on the model.
        label: Its heading in a table; by default its name.
        suits: `(model) -> bool`, for an attack that only some models can meet.
        by_default: Whether `train` and `evaluate` run it unasked. `compare` runs every attack that suits.
        within_eps: False for an attack with a budget of its own. It needs no radius, meets certified images too, is
            no part of the worst case, and runs only when it is named.

    Example:
        >>> import torchattacks
        >>> register_attack("fgsm", lambda model, x, y, eps: torchattacks.FGSM(model, eps)(x, y), label="FGSM")
        >>> results = linf_plugins.evaluate("linf_dist_tiny.e01_fmnist", attacks=["fgsm"], limit=20)
        >>> results["certified"] <= results["fgsm"] <= results["clean"]
        True
    """
    if name in ATTACKS or name in _RESULT_KEYS.split() or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise UsageError(
            f"an attack needs a name of its own, in lower case and without spaces, and {name!r} is not one"
        )
    ATTACKS[name] = Attack(run, label or name, suits, by_default, within_eps)


def pgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int = PGD_STEPS) -> Tensor:
    """PGD on the margin, whose gradient's sign does not depend on the scale of the logits. It keeps the best step.

    All images share one random start, so that a verdict does not depend on the order or the size of the batches.
    Under ten steps they grow, so that they can still cross the ball.
    """
    lower, upper, size = (images - eps).clamp_min(0), (images + eps).clamp_max(1), eps * max(0.25, 2.5 / steps)
    current = (images + eps * (2 * torch.rand(images.shape[1:]).to(images) - 1)).clamp(lower, upper)
    best, best_loss = current.clone(), images.new_full(labels.shape, -torch.inf)
    unbroken = torch.arange(len(images), device=images.device)
    for step in range(steps + 1):
        loss = lost_margin(model(current.requires_grad_(step < steps)), labels[unbroken])
        is_better, goes_on = loss.detach() > best_loss[unbroken], loss.detach() <= 0
        best[unbroken[is_better]] = current.detach()[is_better]
        best_loss[unbroken[is_better]] = loss.detach()[is_better]
        if step == steps or not goes_on.any():
            break
        moved = current.detach() + size * torch.autograd.grad(loss.sum(), current)[0].nan_to_num().sign()
        unbroken = unbroken[goes_on]
        current = moved[goes_on].clamp(lower[unbroken], upper[unbroken])
    return best


@torch.no_grad()
def _square(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """5,000 queries, and no gradient. The library never changes the last row or column, so it gets spare ones."""
    seed, padded = int(torch.randint(2**31, ())), nn.functional.pad(images, (0, 1, 0, 1)).contiguous()
    attack = SquareAttack(lambda x: model(x[..., :-1, :-1].contiguous()), eps=eps, seed=seed, resc_schedule=False)
    return attack.perturb(padded, labels)[..., :-1, :-1]


def _relaxed(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """In the order of the classes: a CPU's kernels visit fewer inputs where neighbouring rows are alike."""
    order = labels.argsort(stable=True)
    return RelaxedPGD(model, eps)(images[order], labels[order])[order.argsort()]


def skipped_by_autoattack(classes: int) -> list[str]:
    """The targeted DLR loss needs the four largest logits."""
    return ["apgd-t"] if classes < 4 else []


def _autoattack(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """The standard version, with no more target classes than the model has."""
    classes = count_classes(model, images)
    suite = AutoAttack(model, eps=eps, version="standard", device=images.device, seed=int(torch.randint(2**31, ())))
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(9, classes - 1)
    suite.attacks_to_run = [name for name in suite.attacks_to_run if name not in skipped_by_autoattack(classes)]
    suite.logger = logging.getLogger(__name__).getChild("autoattack")
    suite.logger.setLevel(logging.ERROR)  # its warnings judge one batch of undecided images as if it were the test set
    return suite.run_standard_evaluation(images.float().contiguous(), labels.long(), batch_size=len(images))[0]


def _pyramid(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Untargeted, at the strength of the authors' code. It is the same for every model, so that figures compare."""
    return PyramidAttack(model, scales_for(min(images.shape[2:])), eps=3 / 255, alpha=0.5 / 255)(images, labels)


register_attack("pgd", pgd, label=f"PGD-{PGD_STEPS}", by_default=True)
register_attack("relaxed", _relaxed, label="relaxed PGD", suits=has_relaxation, by_default=True)
register_attack("square", _square, label="Square")
register_attack("autoattack", _autoattack, label="AutoAttack")
register_attack("pyramid", _pyramid, within_eps=False)
