"""Accuracy: clean, certified, and under attacks on the images that neither settles."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..certification import certify, is_certifiable
from ..certification.provable import provable_layers
from ..errors import UsageError
from ..layers.borrowing import frozen
from ..layers.domain import UNIT_RANGE, Domain
from ..layers.logits import ClassLogits
from ..layers.randomness import MatchedRandomness
from ..layers.sequential import has_relaxation
from ..options import check_radius
from .adversaries import ATTACKS, PGD_STEPS, Attack, pgd
from .unit_cube import attacked


class BrokenCertificate(Exception):
    """An attack changed a prediction that was proved to hold. `evaluate(..., audit=True)` looks for that.

    It takes a message. It means a bug in this package, or in a rule that was registered for a layer.

    Example:
        >>> try:
        ...     results = linf_plugins.evaluate("linf_dist_tiny.e01_fmnist", attacks=["pgd"], audit=True, limit=20)
        ... except linf_plugins.BrokenCertificate as error:
        ...     print(error)
    """


@dataclass(frozen=True)
class Protocol:
    eps: float | None = None
    attacks: Sequence[str] = ()
    audit: bool = False
    """Attack the certified images too."""
    seed: int = 0
    domain: Sequence[float] | None = UNIT_RANGE
    pgd_steps: int = PGD_STEPS
    pgd_restarts: int = 1

    def __post_init__(self) -> None:
        check_radius("eps", self.eps, self.domain)
        if self.bounded and self.eps is None:
            raise UsageError("attacks need a radius: give --eps, such as 0.1 or 8/255")
        if self.audit and not self.bounded:
            raise UsageError("--audit needs at least one attack within --eps")

    @property
    def bounded(self) -> list[str]:
        """The attacks that keep within eps."""
        return [name for name in self.attacks if ATTACKS[name].within_eps]

    def tries(self, name: str) -> list[Attack]:
        """The attack, once for each random start."""
        attack = ATTACKS[name]
        if name == "pgd" and self.pgd_steps != PGD_STEPS:
            attack = replace(attack, run=partial(pgd, steps=self.pgd_steps))
        return [attack] * (self.pgd_restarts if name == "pgd" else 1)

    def check(self, model: nn.Module) -> None:
        if self.audit and not is_certifiable(model):
            raise UsageError("--audit checks certificates, and this model has none")
        for name in self.attacks:
            if not ATTACKS[name].suits(model):
                raise UsageError(f"the {name} attack does not suit this model")


def warn_if_unprovable(model: nn.Module) -> None:
    """A model with distance layers was surely meant to be proved, so say why it will not be."""
    if has_relaxation(model) and not is_certifiable(model):
        try:
            provable_layers(model.module if isinstance(model, ClassLogits) else model)
        except UsageError as error:
            warnings.warn(f"{error}. It is treated as an ordinary model", stacklevel=1)


@dataclass
class Outcomes:
    """For each measure, a byte for each image: whether it counts as correct.

    An image that is not attacked keeps its clean verdict.
    """

    flags: dict[str, bytearray]

    def __len__(self) -> int:
        return len(self.flags["clean"])

    def results(self, device: torch.device | str = "cpu", shared: bool = False) -> dict[str, Any]:
        """Percentages. If the images were `shared` among processes, each must call this, and gets the totals."""
        totals = torch.tensor([len(self), *map(sum, self.flags.values())], device=device)
        if shared:
            distributed.all_reduce(totals)
        images, *counts = totals.tolist()
        if not images:
            raise UsageError("there are no images to evaluate")
        return {
            "images": images,
            **{name: 100 * count / images for name, count in zip(self.flags, counts, strict=True)},
        }


@torch.no_grad()
def _is_correct(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    logits = model(images)
    if labels.min() < 0 or labels.max() >= logits.shape[1]:
        raise UsageError(
            f"the model has {logits.shape[1]} classes, but labels range over {labels.min()} to {labels.max()}"
        )
    is_number = ~logits.isnan().any(1)  # argmax would take a NaN for the largest
    if not is_number.all():
        warnings.warn("some logits are NaN, and their images count as misclassified", stacklevel=1)
    return (logits.argmax(1) == labels) & is_number


@dataclass
class _Evaluation:
    model: nn.Module
    protocol: Protocol
    outcomes: Outcomes
    waiting: list[tuple[Tensor, Tensor, Tensor]] = field(default_factory=list)
    """Undecided images, their labels and their numbers. Attacks are costly for each call, so they get full batches."""

    def settle(self, images: Tensor, labels: Tensor) -> None:
        flags, first = self.outcomes.flags, len(self.outcomes)
        if "certified" in flags:
            proof = certify(self.model, images, labels, self.protocol.eps or 0.0, self.protocol.domain)
            correct, certified = (proof.prediction == labels).cpu(), proof.certified.cpu()
        else:
            Domain.of(self.protocol.domain, images)
            correct = _is_correct(self.model, images, labels).cpu()
            certified = torch.zeros_like(correct)
        for name in flags:
            flags[name] += bytes((certified if name == "certified" else correct).tolist())
        if correct.any():
            numbers = correct.nonzero()[:, 0]
            for name in self.protocol.attacks:
                if not ATTACKS[name].within_eps:
                    for number in self._broken_by(name, images[numbers], labels[numbers], first + numbers):
                        flags[name][number] = False
        undecided = (correct if self.protocol.audit else correct & ~certified).nonzero()[:, 0]
        if self.protocol.bounded and self.protocol.eps and len(undecided):
            self.waiting.append((images[undecided], labels[undecided], first + undecided))

    def _broken_by(self, name: str, images: Tensor, labels: Tensor, numbers: Tensor) -> list[int]:
        within_eps, domain = ATTACKS[name].within_eps, Domain.of(self.protocol.domain, images)
        if not within_eps and not (images.ndim == 4 and domain.is_unit):
            raise UsageError(f"the {name} attack needs images in [0, 1]")
        eps = (self.protocol.eps or 0.0) if within_eps else 1.0
        broken = []
        with MatchedRandomness(images.device).replay(), frozen(self.model):
            torch.manual_seed(self.protocol.seed + int(numbers[0]))
            for attack in self.protocol.tries(name):
                with torch.enable_grad():
                    allowed = attacked(attack, self.model, images, labels, eps, domain)
                holds = _is_correct(self.model, allowed, labels).cpu()
                broken += numbers[~holds].tolist()
                if not holds.any():
                    break
                left = holds.nonzero()[:, 0]
                images, labels, numbers = images[left], labels[left], numbers[left]
        return broken

    def attack_waiting(self) -> None:
        images, labels, numbers = map(torch.cat, zip(*self.waiting, strict=True))
        flags, eps = self.outcomes.flags, self.protocol.eps
        for name in self.protocol.bounded:
            for number in self._broken_by(name, images, labels, numbers):
                if "certified" in flags and flags["certified"][number]:
                    raise BrokenCertificate(
                        f"CERTIFICATE BROKEN: {name} changed the prediction of image {number}, "
                        f"which was proved at eps {eps}. Please report this."
                    )
                flags[name][number] = flags["worst_case"][number] = False
        self.waiting.clear()


def evaluate(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    protocol: Protocol,
    resume: Outcomes | None = None,
    on_progress: Callable[[Outcomes, bool], None] = lambda outcomes, complete: None,
) -> Outcomes:
    """Evaluate a model in evaluation mode that takes [0, 1].

    `on_progress` is called after each batch, and told whether every image so far has its final verdict. Such
    outcomes can be passed back as `resume`, with the same batches, to go on from there.
    """
    protocol.check(model)
    if damaged := [name for name, weight in model.named_parameters() if weight.isnan().any()]:
        raise UsageError(f"the model's {damaged[0]} holds NaN, so its predictions mean nothing")
    measures = ["clean", *protocol.attacks]
    if protocol.bounded:
        measures.append("worst_case")
    if not is_certifiable(model):
        model = ClassLogits(model)
    elif protocol.eps is not None:
        measures.append("certified")
    evaluation = _Evaluation(model, protocol, resume or Outcomes({name: bytearray() for name in measures}))
    seen = 0
    for images, labels in batches:
        seen += len(images)
        if seen <= len(evaluation.outcomes):
            continue
        evaluation.settle(images, labels)
        if 2 * sum(len(numbers) for *_, numbers in evaluation.waiting) >= len(images):
            evaluation.attack_waiting()
        on_progress(evaluation.outcomes, not evaluation.waiting)
    if evaluation.waiting:
        evaluation.attack_waiting()
        on_progress(evaluation.outcomes, True)
    return evaluation.outcomes
