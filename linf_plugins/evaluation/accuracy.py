"""A verdict for each image: clean, certified, and under attacks where neither settles it."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ..certification import prove
from ..data import Batch, Shard
from ..layers.domain import Domain
from ..layers.sequential import has_relaxation
from ..utils.errors import UsageError
from ..utils.modules import MatchedRandomness, freeze_parameters
from ..utils.options import check_radius
from .attacks import ATTACKS, PGD_STEPS, pgd
from .config import AttackConfig
from .journal import Journal
from .probes import check_is_deterministic, gradients_mislead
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


def _from_all(value: Any, shard: Shard) -> list[Any]:
    """Each process's value. All of them must call this."""
    values = [value] * shard.world_size
    if shard.world_size > 1:
        distributed.all_gather_object(values, value)
    return values


@dataclass
class Verdicts:
    """Each list has an entry for each image."""

    flags: dict[str, list[bool]]
    """For each measure, whether the image counts as correct. One that is not attacked keeps its clean verdict."""
    labels: list[int] = field(default_factory=list)
    predictions: list[int] = field(default_factory=list)
    radii: list[float] = field(default_factory=list)
    """Those of `Proof`. Empty where there are no proofs."""

    def __len__(self) -> int:
        return len(self.labels)

    def gathered(self, shard: Shard) -> "Verdicts":
        parts = _from_all(self, shard)
        flags = {name: list(chain.from_iterable(part.flags[name] for part in parts)) for name in self.flags}
        lists = (
            chain.from_iterable(getattr(part, name) for part in parts) for name in ("labels", "predictions", "radii")
        )
        return Verdicts(flags, *map(list, lists))

    def percentages(self) -> dict[str, Any]:
        if not self.labels:
            raise UsageError("there are no images to evaluate")
        return {"images": len(self), **{name: 100 * sum(flags) / len(self) for name, flags in self.flags.items()}}


@torch.no_grad()
def _predictions(model: nn.Module, images: Tensor) -> Tensor:
    """−1 where a logit is NaN, which argmax would take for the largest."""
    logits = model(images)
    is_number = ~logits.isnan().any(1)
    if not is_number.all():
        warnings.warn("some logits are NaN, and their images count as misclassified", stacklevel=1)
    return logits.argmax(1).where(is_number, -1)


@dataclass
class Judge:
    """It judges a model that is in evaluation mode, and takes [0, 1]. Creating one checks that the attacks can run."""

    model: nn.Module
    config: AttackConfig
    eps: float | None
    domain: Sequence[float] | None
    can_prove: bool
    journal: Journal
    identity: str
    """What tells the model from others with the same weights."""
    attacks: list[str] = field(init=False)
    first_batch: Batch | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.attacks = list(self.config.attacks or ())
        check_radius("eps", self.eps, self.domain)
        if self.bounded and self.eps is None:
            raise UsageError("attacks need a radius: give --eps, such as 0.1 or 8/255")
        if self.config.audit and not self.can_prove:
            raise UsageError("--audit checks certificates, and this model has none")
        if self.config.audit and not self.bounded:
            raise UsageError("--audit needs at least one attack within --eps")
        if "pgd" not in self.attacks and (self.config.pgd_steps, self.config.pgd_restarts) != (PGD_STEPS, 1):
            raise UsageError("--pgd-steps and --pgd-restarts are for the pgd attack, which does not run")
        if unsuited := [name for name in self.attacks if not ATTACKS[name].suits(self.model)]:
            raise UsageError(f"the {unsuited[0]} attack does not suit this model")

    @property
    def bounded(self) -> list[str]:
        """The attacks that keep within eps."""
        return [name for name in self.attacks if ATTACKS[name].within_eps]

    def inspect(self, images: Tensor | None, shard: Shard) -> None:
        """Refuse a random model, and where gradients mislead add an attack that needs none."""
        has_own_remedy = self.can_prove and has_relaxation(self.model)  # the relaxed attack
        may_need_it = self.bounded and not has_own_remedy and not {"square", "autoattack"} & set(self.attacks)
        mislead = False
        if images is not None and not self.can_prove:
            check_is_deterministic(self.model, images)
        if images is not None and may_need_it and self.eps:
            with self._seeded(images):
                mislead = gradients_mislead(self.model, images, self.eps, Domain.of(self.domain, images))
        if any(_from_all(mislead, shard)):
            self.attacks.append("square")

    @contextmanager
    def _seeded(self, images: Tensor) -> Iterator[None]:
        with MatchedRandomness(images.device).replay(), freeze_parameters(self.model), torch.enable_grad():
            torch.manual_seed(self.config.seed)
            yield

    def _attacked(self, names: Sequence[str], images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """For each image, the first proposal that breaks it, or else the last one; and whether it holds."""
        domain, twins, holds = Domain.of(self.domain, images), images.clone(), torch.ones_like(labels, dtype=torch.bool)
        for name in names:
            attack = ATTACKS[name]
            if not attack.within_eps and not (images.ndim == 4 and domain.is_unit):
                raise UsageError(f"the {name} attack needs images in [0, 1]")
            run = partial(pgd, steps=self.config.pgd_steps) if attack.run is pgd else attack.run
            eps = (self.eps or 0.0) if attack.within_eps else 1.0
            with self._seeded(images):
                for _ in range(self.config.pgd_restarts if name == "pgd" else 1):
                    if len(left := holds.nonzero()[:, 0]):
                        twins[left] = attacked(run, self.model, images[left], labels[left], eps, domain)
                        holds[left] = _predictions(self.model, twins[left]) == labels[left]
        return twins, holds

    def _survivors(self, name: str, images: Tensor, labels: Tensor) -> list[bool]:
        return self._attacked([name], images, labels)[1].tolist()

    def adversarial(self, images: Tensor, labels: Tensor) -> Tensor:
        """The best that the attacks within eps can do."""
        return self._attacked(self.bounded, images, labels)[0]

    def _attack(self, names: list[str], verdicts: Verdicts, images: Tensor, labels: Tensor, numbers: Tensor) -> None:
        flags = verdicts.flags
        for name in names:
            what = f"{self.identity} {name} {self.eps} {self.domain} {self.config}"
            survivors = self.journal.remembered(what, self.model, images, labels, partial(self._survivors, name))
            for number in (n for n, holds in zip(numbers.tolist(), survivors, strict=True) if not holds):
                flags[name][number] = False
                if not ATTACKS[name].within_eps:
                    continue
                if "certified" in flags and flags["certified"][number]:
                    raise BrokenCertificate(
                        f"CERTIFICATE BROKEN: {name} changed the prediction of image {number}, "
                        f"which was proved at eps {self.eps}. Please report this."
                    )
                flags["worst_case"][number] = False

    def _settle(self, verdicts: Verdicts, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Add the batch's verdicts before any attack. Returns which images are correct, and which certified."""
        if "certified" in verdicts.flags:
            predictions, certified, radii = prove(self.model, images, labels, self.eps, self.domain)
            verdicts.radii += radii.tolist()
        else:
            predictions, certified = _predictions(self.model, images), torch.zeros_like(labels, dtype=torch.bool)
        correct, certified = (predictions == labels).cpu(), certified.cpu()
        verdicts.labels += labels.tolist()
        verdicts.predictions += predictions.tolist()
        for name, flags in verdicts.flags.items():
            flags.extend((certified if name == "certified" else correct).tolist())
        return correct, certified

    def verdicts(self, batches: Iterable[Batch], show: Callable[[int], None] = lambda done: None) -> Verdicts:
        """`show` is told how many images have their final verdicts."""
        measures = ["clean", *self.attacks]
        if self.bounded:
            measures.append("worst_case")
        if self.can_prove and self.eps is not None:
            measures.append("certified")
        verdicts = Verdicts({name: [] for name in measures})
        unbounded = [name for name in self.attacks if name not in self.bounded]
        waiting: list[tuple[Tensor, ...]] = []  # attacks are costly for each call, so they get full batches
        for images, labels in batches:
            self.first_batch = self.first_batch or (images, labels)
            first = len(verdicts)
            correct, certified = self._settle(verdicts, images, labels)
            if unbounded and len(chosen := correct.nonzero()[:, 0]):
                self._attack(unbounded, verdicts, images[chosen], labels[chosen], first + chosen)
            undecided = (correct if self.config.audit else correct & ~certified).nonzero()[:, 0]
            if self.bounded and self.eps and len(undecided):
                waiting.append((images[undecided], labels[undecided], first + undecided))
            if 2 * sum(len(part[0]) for part in waiting) >= len(images):
                self._attack(self.bounded, verdicts, *map(torch.cat, zip(*waiting, strict=True)))
                waiting.clear()
            if not waiting:
                show(len(verdicts))
        if waiting:
            self._attack(self.bounded, verdicts, *map(torch.cat, zip(*waiting, strict=True)))
        return verdicts
