"""PGD for ℓ∞-dist nets, on the exact network's values with a relaxation's gradients."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal

import torch
from torch import Tensor, nn

from ..layers.domain import Domain, DomainLike, PerFeature
from ..layers.sequential import has_relaxation, relaxed_layers
from ..models.description import get_description
from ..utils.errors import UsageError
from ..utils.values import integer, number, parse_value
from .base import ROUND_OFF, BaseAttack, Labels, Loss, avoid_limits


def negated_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the negated margin: the largest logit of any other class minus the logit of the labelled class."""
    differences = logits - logits.gather(1, labels[:, None])
    return differences.scatter(1, labels[:, None], -torch.inf).amax(1)


@contextmanager
def smooth_gradients(model: nn.Module, p: float) -> Iterator[None]:
    """Give the exact network the gradients of its ℓp relaxation.

    The values stay exact, because relaxed values would shift every layer away from its running mean.
    """

    def attach(layer: nn.Module, inputs: tuple, exact: Tensor) -> Tensor:
        smooth = layer.forward(inputs[0], p=p)
        return exact.detach() + (smooth - smooth.detach())

    with ExitStack() as hooks:
        for layer in relaxed_layers(model):
            hooks.enter_context(layer.register_forward_hook(attach, prepend=True))
        yield


class RelaxedPGD(BaseAttack):
    """PGD on the gradients of an ℓp relaxation, which is the strongest attack that we know on ℓ∞-dist nets.

    At p = ∞ each neuron's gradient is one-hot, so plain PGD moves few pixels and overestimates robustness. Here p
    grows while the step size shrinks from eps / 2 to 0. The attack on an input stops as soon as the exact network
    misclassifies it or, in a targeted mode, predicts the target.

    Args:
        model: Any network that contains distance layers.
        eps: The radius: one number, or one for each feature, as for `certify`.
        steps: The maximum number of steps.
        p_start: The first p.
        p_end: The p that the steps approach.
        loss: `loss(logits, labels)`, by default the negated margin. It is maximised, or minimised if targeted.
        domain: As for `certify`. By default it is the one that the model was trained with, or else [0, 1].

    Examples:
        >>> model = timm.create_model("linf_dist_tiny.e01_fmnist", pretrained=True).eval()
        >>> images = torch.rand(2, 1, 28, 28)
        >>> adversarial = linf_plugins.RelaxedPGD(model, eps=0.1, steps=5)(images, torch.tensor([6, 8]))
        >>> bool((adversarial - images).abs().max() <= 0.1 + 1e-6)
        True
    """

    def __init__(
        self,
        model: nn.Module,
        eps: PerFeature = 8 / 255,
        steps: int = 100,
        p_start: float = 16,
        p_end: float = 512,
        loss: Loss | None = None,
        domain: DomainLike | Literal["model"] = "model",
    ) -> None:
        super().__init__("RelaxedPGD", model, loss)
        if not has_relaxation(model):
            raise UsageError("the relaxed attack is for ℓ∞-dist nets, and this model is not one; use torchattacks.PGD")
        self.steps = parse_value("steps", steps, integer(0))
        self.p_start = parse_value("p_start", p_start, number(1))
        self.p_end = parse_value("p_end", p_end, number(1))
        if isinstance(domain, str) and domain == "model":
            domain = get_description(model).domain
        # torchattacks compares each new attribute with all earlier ones, which raises for a tensor of several values.
        self.__dict__.update(eps=eps, domain=domain)

    def forward(self, images: Tensor, labels: Labels = None) -> Tensor:
        domain = Domain.of(self.domain, images, ROUND_OFF)
        eps = domain.radius(self.eps, images)
        current = images.detach().clamp(domain.low.to(images), domain.high.to(images)).contiguous()
        lower, upper = avoid_limits(*domain.ball(current, eps), domain.low.to(images), domain.high.to(images))
        find_labels = self.label_function(current, labels)
        attack_labels = None
        unbroken = torch.arange(len(images), device=images.device)
        for step in range(self.steps):
            progress = step / self.steps
            x = current[unbroken].requires_grad_()
            p = round(self.p_start * (self.p_end / self.p_start) ** progress)
            with torch.enable_grad(), smooth_gradients(self.model, p):
                logits = self.get_logits(x)
                if attack_labels is None:
                    attack_labels = find_labels(logits)
                    attack_labels = attack_labels.argmax(1) if attack_labels.ndim == 2 else attack_labels
                (gradient,) = torch.autograd.grad(self.objective(negated_margin, logits, attack_labels[unbroken]), x)
            is_unbroken = (logits.argmax(1) == attack_labels[unbroken]) != self.targeted
            unbroken = unbroken[is_unbroken]
            if not len(unbroken):
                break
            moved = x.detach() + (eps * (1 - progress) / 2).to(x) * gradient.nan_to_num().sign()
            current[unbroken] = moved[is_unbroken].clamp(lower[unbroken], upper[unbroken])
        return current
