"""PGD for ℓ∞-dist nets, on the exact network's values with a relaxation's gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..layers.domain import UNIT_RANGE, Domain
from ..layers.sequential import has_relaxation, relaxed_layers
from ..utils.errors import UsageError
from ..utils.values import integer, number, parse_value
from .base import ROUND_OFF, BaseAttack, Loss


def lost_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """By how much the best other class leads the labelled one."""
    leads = logits - logits.gather(1, labels[:, None])
    return leads.scatter(1, labels[:, None], -torch.inf).amax(1)


@contextmanager
def _smooth_gradients(model: nn.Module, p: float) -> Iterator[None]:
    """Values stay exact: relaxing them too would shift every layer away from its running mean."""

    def attach(layer: nn.Module, inputs: tuple, exact: Tensor) -> Tensor:
        smooth = layer.forward(inputs[0], p=p)
        return exact.detach() + (smooth - smooth.detach())

    with ExitStack() as hooks:
        for layer in relaxed_layers(model):
            hooks.enter_context(layer.register_forward_hook(attach, prepend=True))
        yield


class RelaxedPGD(BaseAttack):
    """The attack that matters for ℓ∞-dist nets.

    At p = ∞ each neuron's gradient is one-hot, so plain PGD moves few pixels and flatters the network. This attack
    takes the gradient of an ℓp relaxation, which tightens as the steps shrink from eps / 2 to 0. An input is left
    alone as soon as the exact network misclassifies it, or in a targeted mode gives it the target.

    Args:
        model: Any network that holds distance layers.
        eps: The radius: one number, or one for each feature, as for `certify`.
        steps: The most steps.
        p_start: The first p.
        p_end: The p that the steps approach.
        loss: `loss(logits, labels)`, by default the other classes' lead. It is raised, or in a targeted mode lowered.
        domain: As for `certify`.

    Example:
        >>> model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
        >>> images = torch.rand(2, 1, 28, 28)
        >>> adversarial = linf_plugins.RelaxedPGD(model, eps=0.1, steps=5)(images, torch.tensor([6, 8]))
        >>> bool((adversarial - images).abs().max() <= 0.1 + 1e-6)
        True
    """

    def __init__(
        self,
        model: nn.Module,
        eps: Any = 8 / 255,
        steps: int = 100,
        p_start: float = 16,
        p_end: float = 512,
        loss: Loss | None = None,
        domain: Any = UNIT_RANGE,
    ) -> None:
        super().__init__("RelaxedPGD", model, loss)
        if not has_relaxation(model):
            raise UsageError("the relaxed attack is for ℓ∞-dist nets, and this model is not one; use torchattacks.PGD")
        self.steps = parse_value("steps", steps, integer(0))
        self.p_start, self.p_end = parse_value("p_start", p_start, number(1)), parse_value("p_end", p_end, number(1))
        # torchattacks compares each new attribute with all earlier ones, which raises for a tensor of several values.
        self.__dict__.update(eps=eps, domain=domain)

    def forward(self, images: Tensor, labels: Any = None) -> Tensor:
        domain = Domain.of(self.domain, images, ROUND_OFF)
        eps = domain.radius(self.eps, images)
        current = images.detach().clamp(domain.low.to(images), domain.high.to(images)).contiguous()
        lower, upper = domain.ball(current, eps)
        find_goal, goal = self.goal_for(current, labels), None
        unbroken = torch.arange(len(images), device=images.device)
        for step in range(self.steps):
            progress, x = step / self.steps, current[unbroken].requires_grad_()
            p = round(self.p_start * (self.p_end / self.p_start) ** progress)
            with torch.enable_grad(), _smooth_gradients(self.model, p):
                logits = self.get_logits(x)
                if goal is None:
                    goal = find_goal(logits)
                    goal = goal.argmax(1) if goal.ndim == 2 else goal
                (gradient,) = torch.autograd.grad(self.objective(lost_margin, logits, goal[unbroken]), x)
            goes_on = (logits.argmax(1) == goal[unbroken]) != self.targeted
            unbroken = unbroken[goes_on]
            if not len(unbroken):
                break
            moved = x.detach() + (eps * (1 - progress) / 2).to(x) * gradient.sign()
            current[unbroken] = moved[goes_on].clamp(lower[unbroken], upper[unbroken])
        return current
