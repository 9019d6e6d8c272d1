"""The attacks of an evaluation: their registry, the code that runs them, and the journal of their verdicts.

An attack only proposes inputs. Its proposals are clipped to the budget and classified by the exact model, so a faulty
attack can be too weak, but never too strong.
"""

import hashlib
import inspect
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from pyautoattack import AutoAttack
from pyautoattack.square import SquareAttack
from torch import Tensor, nn
from torch.autograd.graph import Node

from ..attacks import PyramidAttack, RelaxedPGD
from ..attacks.base import avoid_limits
from ..attacks.pyramid import scales_for
from ..attacks.relaxed_pgd import negated_margin
from ..layers.domain import Domain
from ..layers.sequential import has_relaxation
from ..utils.errors import UsageError
from ..utils.files import cache_folder, write_text
from ..utils.logits import count_classes, predict_classes
from ..utils.modules import MatchedRandomness, freeze_parameters
from ..version import __version__

AttackFunction = Callable[[nn.Module, Tensor, Tensor, float], Tensor]
"""Maps a model, images, labels and a radius to adversarial images."""

PGD_STEPS = 20
RELAXED_STEPS = 100
_LINEAR_NODES = ("AddmmBackward", "MmBackward", "ConvolutionBackward", "LinearBackward")
_MAX_OUTPUT_NODES = 64
_TRIAL_IMAGES = 32
_MIN_TRIAL_GAIN = 0.01
"""As a fraction of the median margin."""
_SEARCH_ROUNDS = 2
_MAX_SEARCH_GROUPS = 400
_RESERVED_NAMES = (
    "clean certified worst_case corrupted mce eps images model dataset classes settings audited source none "
    "seeds runs pgd_steps pgd_restarts split balanced per_class confusion index file label prediction radius "
    "spot_checked"
)


@dataclass(frozen=True)
class Attack:
    """A registered attack. The fields are the arguments of `register_attack`."""

    run: AttackFunction
    label: str
    suits: Callable[[nn.Module], bool]
    by_default: bool
    within_eps: bool


ATTACKS: dict[str, Attack] = {}


def register_attack(
    name: str,
    run: AttackFunction,
    *,
    label: str | None = None,
    suits: Callable[[nn.Module], bool] = lambda model: True,
    by_default: bool = False,
    within_eps: bool = True,
) -> None:
    """Add an attack to `--attacks`, to the results and to the tables.

    Args:
        name: The value for `--attacks` and the key in the results, in lower case.
        run: `(model, images, labels, eps) -> images`. It receives images in [0, 1] that are neither misclassified
            nor certified. Its output is clipped to the budget and then classified by the model.
        label: The column heading in a table. Defaults to the name.
        suits: `(model) -> bool`, for an attack that applies only to some models.
        by_default: Whether `train` and `evaluate` run it when no attacks are named. `compare` runs every attack that
            applies.
        within_eps: False for an attack with its own budget. Such an attack needs no radius, also runs on certified
            images, does not count towards the worst case, and runs only when it is named.

    Examples:
        >>> import torchattacks
        >>> register_attack("fgsm", lambda model, x, y, eps: torchattacks.FGSM(model, eps)(x, y), label="FGSM")
        >>> results = linf_plugins.evaluate("linf_dist_tiny.e01_fmnist", attacks=["fgsm"], limit=20)
        >>> results["certified"] <= results["fgsm"] <= results["clean"]
        True
    """
    if name in ATTACKS or name in _RESERVED_NAMES.split() or not re.fullmatch(r"[a-z][a-z0-9_-]*", name):
        raise UsageError(
            f"an attack needs a name of its own, in lower case and without spaces, and {name!r} is not one"
        )
    ATTACKS[name] = Attack(run, label or name, suits, by_default, within_eps)


def attacks_within_eps(names: Sequence[str]) -> list[str]:
    """Return the attacks that stay within the radius, and so count towards the worst case."""
    return [name for name in names if ATTACKS[name].within_eps]


def _search_interval(images: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return avoid_limits((images - eps).clamp_min(0), (images + eps).clamp_max(1))


class _SlopeEqualizer:
    """Cancels, in the backward pass, any increasing function that a model applies to each of its logits.

    Such a function, as a leaky ReLU is, changes no prediction. But its slope differs between the two logits of the
    margin, so the gradient follows one of them and neglects the other.
    """

    def __init__(self) -> None:
        self.is_enabled = False
        self.has_unequal_slopes = False

    def attach(self, logits: Tensor) -> None:
        """Watch the gradient that reaches the last linear layer before `logits`."""
        nodes: list[Node] = [logits.grad_fn] if logits.grad_fn else []
        for node in islice(nodes, _MAX_OUTPUT_NODES):
            if node.name().startswith(_LINEAR_NODES):
                node.register_prehook(self._equalize)
                return
            nodes += [parent for parent, _ in node.next_functions if parent]

    def _equalize(self, gradients: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        gradient = gradients[0]
        if gradient is None or (gradient.flatten(1).count_nonzero(1) > 2).any():  # these outputs are not the logits
            return None
        rows = gradient.flatten(1)
        self.has_unequal_slopes |= rows.shape[1] > 1 and bool((rows.sum(1).abs() > 0.05 * rows.abs().sum(1)).any())
        return (gradient.sign(),) if self.is_enabled else None


def pgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int = PGD_STEPS) -> Tensor:
    """Run PGD on the margin, and return the best step for each image.

    The sign of the margin's gradient does not depend on the scale of the logits. All images share one random start,
    so a verdict does not depend on the order or the size of the batches. If the model ends in an activation, the
    survivors are attacked again along the gradient of the logits before it.
    """
    start = images + eps * (2 * torch.rand(images.shape[1:]).to(images) - 1)
    equalizer = _SlopeEqualizer()
    best, loss = _pgd_from(start, model, images, labels, eps, steps, equalizer)
    rows = loss <= 0
    if equalizer.has_unequal_slopes and rows.any():
        equalizer.is_enabled = True
        best[rows], loss[rows] = _pgd_from(start[rows], model, images[rows], labels[rows], eps, steps, equalizer)
        rows = loss <= 0
    if rows.any() and not has_relaxation(model):  # the gradients of distance layers are always sparse
        best[rows] = _leave_flat_regions(model, images[rows], labels[rows], eps, best[rows])
    return best


def _leave_flat_regions(model: nn.Module, images: Tensor, labels: Tensor, eps: float, adversarial: Tensor) -> Tensor:
    """Move the features that PGD left without a gradient to an end of their interval, if that lowers the margin.

    A feature can be stranded in a flat region, as of a steep sigmoid. The gradients at the image and at both ends of
    the interval show which way it should go. To save time, the other images are tried only if one of the first gains.
    """
    lower, upper = _search_interval(images, eps)
    best = adversarial.clone()
    rows = torch.arange(len(images), device=images.device)
    for part in rows.tensor_split([_TRIAL_IMAGES]):
        if not len(part):
            break
        reached, has_no_gradient = find_inputs_without_gradient(model, adversarial[part], labels[part])
        if not has_no_gradient.any():
            break
        gradients = [margin_gradient(model, point[part], labels[part])[1] for point in (lower, images, upper)]
        gradient = torch.stack(gradients).sum(0)
        ends = upper[part].where(gradient > 0, lower[part])
        proposed = ends.where(has_no_gradient & (gradient != 0), adversarial[part])
        with torch.no_grad():
            gain = negated_margin(model(proposed), labels[part]) - reached
        best[part[gain > 0]] = proposed[gain > 0]
        if not (gain > _MIN_TRIAL_GAIN * reached.abs().median()).any():
            break
    return best


def _pgd_from(
    start: Tensor,
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    steps: int = PGD_STEPS,
    equalizer: _SlopeEqualizer | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the best step for each image, and its negated margin."""
    lower, upper = _search_interval(images, eps)
    step_size = eps * max(0.25, 2.5 / steps)  # fewer than ten steps must still be able to cross the ball
    current = start.clamp(lower, upper)
    best = current.clone()
    best_loss = images.new_full(labels.shape, -torch.inf)
    unbroken = torch.arange(len(images), device=images.device)
    for step in range(steps + 1):
        logits = model(current.requires_grad_(step < steps))
        loss = negated_margin(logits, labels[unbroken])
        is_better = loss.detach() > best_loss[unbroken]
        best[unbroken[is_better]] = current.detach()[is_better]
        best_loss[unbroken[is_better]] = loss.detach()[is_better]
        is_unbroken = loss.detach() <= 0
        if step == steps or not is_unbroken.any():
            break
        if equalizer:
            equalizer.attach(logits)
        (gradient,) = torch.autograd.grad(loss.sum(), current)
        moved = current.detach() + step_size * gradient.nan_to_num().sign()
        unbroken = unbroken[is_unbroken]
        current = moved[is_unbroken].clamp(lower[unbroken], upper[unbroken])
    return best, best_loss


def margin_gradient(model: nn.Module, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the negated margins and their gradient, with zero wherever it is not finite."""
    inputs = inputs.detach().requires_grad_()
    loss = negated_margin(model(inputs), labels)
    (gradient,) = torch.autograd.grad(loss.sum(), inputs)
    return loss.detach(), gradient.nan_to_num(0, 0, 0)


def find_inputs_without_gradient(model: nn.Module, inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the negated margins, and a mask of the features whose gradient is zero or not finite."""
    loss, gradient = margin_gradient(model, inputs, labels)
    return loss, gradient == 0


@torch.no_grad()
def _flip_greedily(
    model: nn.Module, start: Tensor, labels: Tensor, is_searched: Tensor, lower: Tensor, upper: Tensor
) -> Tensor:
    """Move each group of searched features to whichever end of its interval gives the smaller margin."""
    ranks = is_searched.flatten(1).cumsum(1)
    counts = ranks[:, -1:].clamp_min(_MAX_SEARCH_GROUPS)
    groups = ((ranks - 1) * _MAX_SEARCH_GROUPS // counts).reshape(start.shape).where(is_searched, -1)
    is_nearer_lower = start - lower < upper - start
    current = lower.where(is_nearer_lower, upper).where(is_searched, start)
    flipped = upper.where(is_nearer_lower, lower)
    loss = negated_margin(model(current), labels)
    for group in range(int(groups.max()) + 1):
        proposed = flipped.where(groups == group, current)
        proposed_loss = negated_margin(model(proposed), labels)
        is_better = proposed_loss > loss
        current[is_better] = proposed[is_better]
        loss = proposed_loss.where(is_better, loss)
    return current


def _pgd_with_search(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Alternate PGD with a search by finite differences over the features that have no gradient."""
    best = pgd(model, images, labels, eps)
    # A random start may lie in a flat region that the clean image is outside of.
    from_clean, clean_loss = _pgd_from(images, model, images, labels, eps)
    with torch.no_grad():
        is_better = clean_loss > negated_margin(model(best), labels)
    best[is_better] = from_clean[is_better]
    for _ in range(_SEARCH_ROUNDS):
        loss, has_no_gradient = find_inputs_without_gradient(model, best, labels)
        unbroken = loss <= 0
        if not unbroken.any():
            break
        interval = _search_interval(images[unbroken], eps)
        start = _flip_greedily(model, best[unbroken], labels[unbroken], has_no_gradient[unbroken], *interval)
        best[unbroken], _ = _pgd_from(start, model, images[unbroken], labels[unbroken], eps)
    return best


def relaxed_pgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int = RELAXED_STEPS) -> Tensor:
    """Run `RelaxedPGD` on the images sorted by class, because the CPU kernels are faster on similar neighbours."""
    order = labels.argsort(stable=True)
    return RelaxedPGD(model, eps, steps)(images[order], labels[order])[order.argsort()]


def _draw_seed() -> int:
    return int(torch.randint(2**31, ()))


@torch.no_grad()
def _square(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Run the Square attack, which makes 5,000 queries and needs no gradient."""
    padded = nn.functional.pad(images, (0, 1, 0, 1)).contiguous()  # the library never changes the last row or column
    attack = SquareAttack(
        lambda x: model(x[..., :-1, :-1].contiguous()), eps=eps, seed=_draw_seed(), resc_schedule=False
    )
    return attack.perturb(padded, labels)[..., :-1, :-1]


def skipped_by_autoattack(classes: int) -> list[str]:
    """Return the parts of AutoAttack that cannot run. The targeted DLR loss needs four logits."""
    return ["apgd-t"] if classes < 4 else []


def _autoattack(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Run the standard version of AutoAttack, with no more target classes than the model has."""
    classes = count_classes(model, images)
    suite = AutoAttack(model, eps=eps, version="standard", device=images.device, seed=_draw_seed())
    suite.apgd_targeted.n_target_classes = suite.fab.n_target_classes = min(9, classes - 1)
    suite.attacks_to_run = [name for name in suite.attacks_to_run if name not in skipped_by_autoattack(classes)]
    # The library's warnings treat one batch of undecided images as the whole test set. `probe_model` has already
    # refused random and saturated outputs, and the suite's own Square attack covers zero gradients.
    logger = logging.getLogger(__name__).getChild("autoattack")
    logger.setLevel(logging.ERROR)
    suite.logger = suite.apgd.logger = suite.apgd_targeted.logger = logger
    return suite.run_standard_evaluation(images.float().contiguous(), labels.long(), batch_size=len(images))[0]


def _pyramid(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Run the untargeted pyramid attack at the authors' strength, which is fixed so that models are comparable."""
    return PyramidAttack(model, scales_for(min(images.shape[2:])), eps=3 / 255, alpha=0.5 / 255)(images, labels)


register_attack("pgd", pgd, label=f"PGD-{PGD_STEPS}", by_default=True)
register_attack("relaxed", relaxed_pgd, label="relaxed PGD", suits=has_relaxation, by_default=True)
register_attack("square", _square, label="Square")
register_attack("search", _pgd_with_search, label="PGD + search")
register_attack("autoattack", _autoattack, label="AutoAttack")
register_attack("pyramid", _pyramid, within_eps=False)


class _OffsetModel(nn.Module):
    """Present the offsets from a batch of arbitrary inputs as images in [0, 1], the only form that attacks accept.

    A change of `EPS` in a pixel moves its feature by `eps`, however large the feature is, so float32 never rounds the
    budget away. Attacks drop and reorder images, so extra columns hold the digits of each image's index in the batch.
    The digits are too far apart for a change of `EPS` to alter them.
    """

    EPS = 1 / 32
    BASE = 8
    DIGITS = 4
    MAX_INPUTS = BASE**DIGITS

    def __init__(self, module: nn.Module, inputs: Tensor, eps: float, domain: Domain) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self.inputs = inputs
        self.scale = eps / self.EPS
        self.low = domain.low.to(inputs)
        self.high = domain.high.to(inputs)
        self.place_values = self.BASE ** torch.arange(self.DIGITS, device=inputs.device)

        # A feature near a limit of the domain starts equally near 0 or 1, so the attack's clipping enforces it.
        room_below = (inputs - self.low) / self.scale
        room_above = (self.high - inputs) / self.scale
        origins = torch.where(room_above < self.EPS, 1 - room_above, 0.5)
        origins = torch.where(room_below < self.EPS, room_below, origins)
        self.origins = origins if inputs.ndim == 4 else origins.reshape(len(inputs), 1, 1, -1)

    def clean_images(self) -> Tensor:
        """Return the images that stand for the unchanged inputs."""
        indices = torch.arange(len(self.inputs), device=self.inputs.device)
        digits = indices[:, None] // self.place_values % self.BASE
        columns = ((digits + 0.5) / self.BASE)[:, None, None].expand(*self.origins.shape[:3], -1)
        return torch.cat([self.origins, columns.to(self.origins)], -1)

    def to_inputs(self, images: Tensor, indices: Tensor | slice = slice(None)) -> Tensor:
        """Return the model's inputs that the images stand for."""
        inputs = self.inputs[indices]
        offsets = self.scale * (images[..., : -self.DIGITS] - self.origins[indices]).reshape(inputs.shape)
        moved = (inputs + offsets.detach()).clamp(self.low, self.high)
        return moved + (offsets - offsets.detach())  # clipping must not zero the gradient

    def forward(self, images: Tensor) -> Tensor:
        digits = (self.BASE * images.detach()[:, 0, 0, -self.DIGITS :]).long().clamp(0, self.BASE - 1)
        indices = (digits * self.place_values).sum(1).clamp_max(len(self.inputs) - 1)
        return self.module(self.to_inputs(images, indices))


def run_attack(
    attack: AttackFunction, model: nn.Module, inputs: Tensor, labels: Tensor, eps: float, domain: Domain
) -> Tensor:
    """Return the attack's proposals, clipped to the budget and the domain."""
    if inputs.ndim == 4 and domain.is_unit:
        proposed = attack(model, inputs.clone(), labels, eps).detach()
    else:
        parts = []
        for start in range(0, len(inputs), _OffsetModel.MAX_INPUTS):
            chunk = slice(start, start + _OffsetModel.MAX_INPUTS)
            offset_model = _OffsetModel(model, inputs[chunk], eps, domain)
            images = attack(offset_model, offset_model.clean_images(), labels[chunk], _OffsetModel.EPS)
            parts.append(offset_model.to_inputs(images.detach()))
        proposed = torch.cat(parts)
    lower, upper = domain.ball(inputs, torch.tensor(eps, dtype=torch.float64))
    return proposed.where(proposed.isfinite(), inputs).clamp(lower, upper)


@dataclass(frozen=True)
class Attacker:
    """Runs attacks on one model at one radius, without changing its gradients or the global random state."""

    model: nn.Module
    eps: float
    domain: Sequence[float] | None
    seed: int
    pgd_steps: int
    pgd_restarts: int

    @contextmanager
    def seeded(self, device: torch.device) -> Iterator[None]:
        with MatchedRandomness(device).replay(), freeze_parameters(self.model), torch.enable_grad():
            torch.manual_seed(self.seed)
            yield

    def attack(self, name: str, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return an adversarial example for each image, and its predicted class.

        The example is the first proposal that changes the prediction, or else the last proposal.
        """
        attack = ATTACKS[name]
        domain = Domain.of(self.domain, images)
        if not attack.within_eps and not (images.ndim == 4 and domain.is_unit):
            raise UsageError(f"the {name} attack needs images in [0, 1]")
        run = partial(pgd, steps=self.pgd_steps) if attack.run is pgd else attack.run
        eps = self.eps if attack.within_eps else 1.0
        adversarial = images.clone()
        predictions = labels.clone()
        with self.seeded(images.device):
            for _ in range(self.pgd_restarts if name == "pgd" else 1):
                unbroken = (predictions == labels).nonzero()[:, 0]
                if not len(unbroken):
                    break
                adversarial[unbroken] = run_attack(run, self.model, images[unbroken], labels[unbroken], eps, domain)
                predictions[unbroken] = predict_classes(self.model, adversarial[unbroken])
        return adversarial, predictions


def _digest(text: str, *tensors: Tensor) -> str:
    digest = hashlib.sha256(text.encode(errors="replace"))
    for tensor in tensors:
        digest.update(tensor.cpu().contiguous().numpy().data)
    return digest.hexdigest()[:32]


def _source_of(function: AttackFunction) -> str:
    """Return the source of a function and of its module, as far as Python can find them."""
    source = ""
    with suppress(OSError, TypeError):
        source += inspect.getsource(function)
    with suppress(OSError, TypeError):
        source += inspect.getsource(inspect.getmodule(function))  # type: ignore[arg-type]
    return source


class Journal:
    """Stores verdicts in the cache folder, so that an interrupted evaluation resumes. It tolerates any I/O error.

    There is one file for each attack and batch, named by a hash of everything that decides the verdicts. A user's
    attack may depend on any code or variable, so its first batch always runs, and the output is part of the hash.
    """

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._attack_digests: dict[tuple[str, float], str] = {}

    def attack(
        self, attacker: Attacker, name: str, model_identity: str, images: Tensor, labels: Tensor
    ) -> tuple[np.ndarray, tuple[Tensor, Tensor] | None]:
        """Return which images survive, and the result of `attacker.attack` unless the verdicts were stored."""
        run = ATTACKS[name].run
        key = name, attacker.eps
        attacked = None
        if key not in self._attack_digests:
            if getattr(run, "__module__", None) != __name__:
                attacked = attacker.attack(name, images, labels)
            self._attack_digests[key] = _digest(_source_of(run), *attacked or ())

        settings = [value for value in vars(attacker).values() if value is not attacker.model]
        description = f"{__version__} {model_identity} {name} {self._attack_digests[key]} {settings}"
        with torch.no_grad():
            logits = attacker.model(images.clone())  # the weights alone do not determine a model
        path = cache_folder("evaluations") / _digest(description, images, labels, logits)
        self.paths.append(path)
        if attacked is None:
            with suppress(OSError):
                stored = path.read_bytes()
                if len(stored) == len(labels) and not stored.strip(b"01"):
                    return np.frombuffer(stored, np.uint8) == ord("1"), None
            attacked = attacker.attack(name, images, labels)

        survives = (attacked[1] == labels).cpu().numpy()
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, "".join(str(int(verdict)) for verdict in survives))
        return survives, attacked

    def discard(self) -> None:
        """Delete the stored verdicts."""
        for path in self.paths:
            with suppress(OSError):
                path.unlink()
