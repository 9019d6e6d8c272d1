"""The attacks of an evaluation. Each proposes images; the evaluation judges them."""

import logging
from collections.abc import Callable

import torch
import torchattacks
from pyautoattack import AutoAttack
from torch import Tensor, nn

from ..certification.chain import layers_of
from ..certification.margins import worst_margin
from ..layers import Distance

PGD_STEPS = 20
RELAXED_STEPS = 100
_RELAXED_P = (16, 512)


def pgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    return torchattacks.PGD(model, eps=eps, alpha=eps / 4, steps=PGD_STEPS)(images, labels)


def has_relaxation(model: nn.Module) -> bool:
    return any(isinstance(module, Distance) for module in model.modules())


def _exact_with_smooth_gradient(layers: list[nn.Module], x: Tensor, p: float) -> Tensor:
    """Relaxing the values too would shift every layer away from its running mean."""
    for layer in layers:
        if isinstance(layer, Distance):
            smooth = layer(x, p)
            x = layer(x.detach()).detach() + (smooth - smooth.detach())
        else:
            x = layer(x)
    return x


def relaxed(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """PGD on the margin of the exact network, with the gradient of an ℓp relaxation that tightens as the steps shrink.

    At p = ∞ each neuron's gradient is one-hot, so plain PGD moves few pixels and flatters the network.
    """
    layers, (first, last) = layers_of(model), _RELAXED_P
    lower, upper = (images - eps).clamp_min(0), (images + eps).clamp_max(1)
    current, open_ = images.clone(), torch.arange(len(images), device=images.device)
    for step in range(RELAXED_STEPS):
        progress, x, target = step / RELAXED_STEPS, current[open_].requires_grad_(), labels[open_]
        with torch.enable_grad():
            logits = _exact_with_smooth_gradient(layers, x, round(first * (last / first) ** progress))
            (gradient,) = torch.autograd.grad(worst_margin(logits.gather(1, target[:, None]) - logits, target).sum(), x)
        holds = logits.argmax(1) == target
        if not len(open_ := open_[holds]):
            break
        current[open_] = (x.detach() - eps * (1 - progress) / 2 * gradient.sign())[holds].clamp(
            lower[open_], upper[open_]
        )
    return current


def skipped_by_autoattack(classes: int) -> list[str]:
    """The targeted DLR loss needs the four largest logits."""
    return ["apgd-t"] if classes < 4 else []


def autoattack(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """The standard version, with no more target classes than the model has."""
    with torch.no_grad():
        classes = model(images[:1]).shape[1]
    suite = AutoAttack(model, eps=eps, version="standard", device=images.device, seed=int(torch.randint(2**31, ())))
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(9, classes - 1)
    suite.attacks_to_run = [name for name in suite.attacks_to_run if name not in skipped_by_autoattack(classes)]
    suite.logger = logging.getLogger(__name__).getChild("autoattack")
    suite.logger.setLevel(logging.ERROR)  # its warnings judge one batch of undecided images as if it were the test set
    return suite.run_standard_evaluation(images.float().contiguous(), labels.long(), batch_size=len(images))[0]


ATTACKS: dict[str, Callable[[nn.Module, Tensor, Tensor, float], Tensor]] = {
    "pgd": pgd,
    "relaxed": relaxed,
    "autoattack": autoattack,
}
