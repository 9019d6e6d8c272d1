"""Sanity checks that guard against misleading evaluation results.

`probe_model` runs before the evaluation. `SpotCheck` and `check_class_order` run on its outcomes.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor, nn

from ..attacks.relaxed_pgd import negated_margin, smooth_gradients
from ..certification import BUILT_IN_LAYERS
from ..certification.rules import RULES
from ..layers.domain import Domain
from ..layers.sequential import has_relaxation
from ..utils.errors import UsageError
from ..utils.logits import ClassLogits, class_logits, predict_classes
from .attacks import Attacker, find_inputs_without_gradient, pgd, relaxed_pgd, run_attack

PROBE_IMAGES = 32
_REPEATED_IMAGES = 8
_RANDOM_CORNERS = 8
_MAX_STUCK_FRACTION = 0.1
_MAX_NARROWING_STEPS = 4
_MIN_HIDDEN_EFFECT = 0.05
"""How far features without a gradient must move the margin, as a fraction of how far all features move it."""
_MIN_PINNED_LOGITS = 4
_CANDIDATES_PER_SPOT_CHECK = 4
_MAX_PERMUTED_CLASSES = 2000
_MIN_PERMUTED_SCORE = 0.4
"""How far a permutation must raise balanced accuracy, on a scale from chance (0) to perfect (1)."""
_PERMUTATION_SIGNIFICANCE = 1e-6


class BrokenCertificate(Exception):
    """Raised when an attack changes a prediction that was certified.

    It means that a rule registered for a layer is unsound, or that this package has a bug. Every evaluation attacks a
    sample of the certified images, and `evaluate(..., audit=True)` attacks all of them.

    Args:
        *args: The message.

    Examples:
        >>> try:
        ...     results = linf_plugins.evaluate("linf_dist_tiny.e01_fmnist", attacks=["pgd"], audit=True, limit=20)
        ... except linf_plugins.BrokenCertificate as error:
        ...     print(error)
    """


def _logits_of(model: nn.Module, images: Tensor, batch_size: int) -> Tensor:
    logits = [class_logits(model(batch.clone()), len(batch)) for batch in images.split(batch_size)]
    return torch.cat(logits).nan_to_num()


def _check_outputs_are_repeatable(model: nn.Module, images: Tensor) -> None:
    """Refuse a model whose logits are random, or depend on the other images in the batch."""
    logits = _logits_of(model, images, len(images))
    repeated = _logits_of(model, images, len(images))
    if (logits - repeated).abs().max() > 1e-4 * logits.abs().max():  # a GPU may change the order of its sums
        raise UsageError(
            "the model's logits differ between calls, even in evaluation mode, so any figure would be one random "
            "draw; turn its randomness off, or seed it inside its forward method"
        )

    kept = max(1, len(images) // 4)
    atypical = images.clone()
    atypical[kept:] = images.amax(0)
    change = (_logits_of(model, atypical, len(images)) - logits)[:kept].abs().max()
    spread = (logits - logits.mean(1, keepdim=True)).abs().max()
    # The tolerance accepts dynamic quantisation, whose rounding depends on the range of the batch.
    if change > 0.05 * spread + 1e-4 * logits.abs().max():
        raise UsageError(
            "the model's logits for an image depend on the other images in its batch, even in evaluation mode, so "
            "any figure would depend on the batch size; use running statistics in every normalisation layer, as "
            "BatchNorm does with track_running_stats=True"
        )


def _check_single_output_is_a_logit(model: nn.Module, images: Tensor, logits: Tensor) -> None:
    """Refuse a binary model that returns one probability: read as a logit, it would always predict class 1."""

    def is_probability(logits: Tensor) -> bool:
        return bool(((logits >= 0) & (logits <= 1)).all())

    if logits.shape[1] != 2 or logits[:, 0].any() or not is_probability(logits):
        return
    # True logits may lie in [0, 1] by chance, but they leave that range on extreme inputs.
    if all(is_probability(_logits_of(model, scale * images, len(images))) for scale in (-100, 100)):
        raise UsageError(
            "the model's single output always lies in [0, 1], so it is a probability, but a logit is needed; "
            "remove the final sigmoid"
        )


def _saturation_error() -> UsageError:
    return UsageError(
        "the model returns probabilities or saturated scores, which hide its weaknesses from every attack; return "
        "the logits instead, without any final softmax, sigmoid, ReLU, clamp, quantisation or one-hot step, or "
        "measure only clean accuracy with --attacks none"
    )


def _is_distribution(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(1) - 1).abs() < 0.01).all())


def _is_saturated(margins: Tensor, predictions: Tensor, is_flat: Tensor) -> bool:
    """Return True if images of different classes share one margin, which no perturbation changes.

    A flat margin alone is no fault: a model that quantises its input is flat too, but its margins differ by image.
    """
    is_shared = (margins[:, None] == margins) & (predictions[:, None] != predictions) & is_flat[:, None] & is_flat
    return bool(is_shared.any(1).float().mean() > _MAX_STUCK_FRACTION)


def _piles_up_at_maximum(values: Tensor) -> Tensor:
    """Return a mask of each column's maximum, where it is far more common than the next value, unlike in rounding."""
    is_maximum = values == values.amax(0)
    is_next = values == values.masked_fill(is_maximum, -torch.inf).amax(0)
    count = is_maximum.sum(0)
    return is_maximum & (count >= _MIN_PINNED_LOGITS) & (count > 2 * is_next.sum(0))


def _find_logits_at_a_limit(logits: Tensor) -> Tensor:
    """Return a mask of the logits that pile up at a floor or a ceiling, of their own class or of all classes.

    Constant classes and repeated rows do not count: masked classes, duplicate images and dead ReLUs cause those.
    """
    rows, row_of_image = logits.unique(dim=0, return_inverse=True)
    varies = (rows != rows[0]).any(0)
    is_at_limit = torch.zeros_like(rows, dtype=torch.bool)
    if varies.any():
        # A confident log-probability rounds to 0, but the other classes still carry the margin.
        for sign in (-1,) if _is_distribution(logits.exp()) else (-1, 1):
            values = sign * rows[:, varies]
            is_at_limit[:, varies] |= _piles_up_at_maximum(values.reshape(-1, 1)).reshape(values.shape)
            by_class = _piles_up_at_maximum(values)
            if by_class.any(0).float().mean() > _MAX_STUCK_FRACTION:  # among many classes, a few tie by chance
                is_at_limit[:, varies] |= by_class
    return is_at_limit[row_of_image]


def _has_pinned_logits(model: nn.Module, images: Tensor, logits: Tensor, batch_size: int) -> bool:
    """Return True if many images have logits that sit at a limit and have no gradient, as after a ReLU or a clamp.

    No attack can tell how to move such a logit, even one that needs no gradient.
    """
    pinned = 0
    for batch, is_at_limit in zip(
        images.split(batch_size), _find_logits_at_a_limit(logits).split(batch_size), strict=True
    ):
        if is_at_limit.any():
            inputs = batch.detach().requires_grad_()
            (gradient,) = torch.autograd.grad(ClassLogits(model)(inputs)[is_at_limit].sum(), inputs)
            pinned += int((is_at_limit.any(1) & ~gradient.nan_to_num().flatten(1).any(1)).sum())
    return pinned > _MAX_STUCK_FRACTION * len(images)


def _attacks_to_back_up_pgd(
    attacker: Attacker, images: Tensor, logits: Tensor, batch_size: int, try_pgd: bool
) -> set[str]:
    """Return the attacks that are needed if PGD often fails for want of a useful gradient.

    Square is needed if PGD moves the margin no further than random corners of the ball do: with d features, a true
    gradient moves it about √d times as far.
    """
    model = attacker.model
    domain = Domain.of(attacker.domain, images)
    lower, upper = domain.ball(images, torch.tensor(attacker.eps, dtype=torch.float64))
    predictions = logits.argmax(1)
    with torch.no_grad():
        # Black pixels can only brighten, so from the image itself every corner would share one large change.
        margins = negated_margin(_logits_of(model, lower.lerp(upper, 0.5), batch_size), predictions)
        by_chance = torch.zeros_like(margins)
        for _ in range(_RANDOM_CORNERS):
            corners = lower.where(torch.rand(images.shape[1:]).to(images) < 0.5, upper)
            change = negated_margin(_logits_of(model, corners, batch_size), predictions) - margins
            by_chance = by_chance.maximum(change.abs())
    if _is_saturated(margins, predictions, by_chance == 0) or _has_pinned_logits(model, images, logits, batch_size):
        raise _saturation_error()
    if not try_pgd:
        return set()

    batches = zip(images.split(batch_size), predictions.split(batch_size), strict=True)
    adversarial = torch.cat([run_attack(pgd, model, *batch, attacker.eps, domain) for batch in batches])
    with torch.no_grad():
        reached = negated_margin(_logits_of(model, adversarial, batch_size), predictions)
    factor = min(max(math.sqrt(images[0].numel()) / 8, 0.5), 2.0)
    is_stuck = (reached < 0) & (reached - margins <= factor * by_chance)
    return {"square"} if is_stuck.float().mean() > _MAX_STUCK_FRACTION else set()


def _has_hidden_inputs(attacker: Attacker, images: Tensor, labels: Tensor, draws: Tensor) -> Tensor:
    """Return, for each image, whether the margin depends on features whose gradient is zero or not finite.

    Such features are moved between two random points of the ball, which `draws` gives as fractions. Behind a ReLU or a
    maximum, a feature that begins to matter also gains a gradient, so only those with none at either point are moved.
    """
    model = attacker.model
    lower, upper = Domain.of(attacker.domain, images).ball(images, torch.tensor(attacker.eps, dtype=torch.float64))
    start, end = (lower.lerp(upper, draw) for draw in draws)
    start_loss, is_moved = find_inputs_without_gradient(model, start, labels)
    if not is_moved.any():
        return torch.zeros_like(labels, dtype=torch.bool)
    for _ in range(_MAX_NARROWING_STEPS):
        loss, has_no_gradient = find_inputs_without_gradient(model, end.where(is_moved, start), labels)
        is_unexplained = (has_no_gradient | ~is_moved).flatten(1).all(1)
        if is_unexplained.all():
            break
        is_moved &= has_no_gradient
    with torch.no_grad():
        full_effect = (negated_margin(model(end), labels) - start_loss).abs().mean()
    return is_unexplained & ((loss - start_loss).abs() > _MIN_HIDDEN_EFFECT * full_effect)


def _gradients_are_incomplete(attacker: Attacker, images: Tensor, logits: Tensor, batch_size: int) -> bool:
    """Return True if many images have features that change the margin without having a gradient."""
    draws = torch.rand(2, *images.shape[1:]).to(images)
    batches = zip(images.split(batch_size), logits.argmax(1).split(batch_size), strict=True)
    with smooth_gradients(attacker.model, p=8):  # the exact gradients of distance layers are one-hot
        is_hidden = torch.cat([_has_hidden_inputs(attacker, *batch, draws) for batch in batches])
    return bool(is_hidden.float().mean() > _MAX_STUCK_FRACTION)


def probe_model(
    attacker: Attacker, images: Tensor, attacks: list[str], is_certifiable: bool, batch_size: int
) -> set[str]:
    """Refuse a model whose figures would be wrong, and return the attacks that it needs if its gradients mislead.

    Args:
        attacker: The model and the radius, which is 0 if no attack within a radius will run.
        images: Some of the images to evaluate.
        attacks: The names of the attacks that will run.
        is_certifiable: Whether every layer has rules.
        batch_size: The largest batch that the model should be attacked on.
    """
    model = attacker.model
    with torch.no_grad():
        _check_outputs_are_repeatable(model, images[:_REPEATED_IMAGES])
        logits = _logits_of(model, images, batch_size)
        _check_single_output_is_a_logit(model, images[:_REPEATED_IMAGES], logits)
    if attacks and not is_certifiable and _is_distribution(logits):
        raise _saturation_error()
    if not attacker.eps or (is_certifiable and has_relaxation(model)):  # the relaxed attack has its own gradients
        return set()
    with attacker.seeded(images.device):
        has_square = bool({"square", "autoattack"} & set(attacks))
        needed = _attacks_to_back_up_pgd(attacker, images, logits, batch_size, not has_square)
        relies_on_gradients = attacks != ["square"] and not is_certifiable
        if relies_on_gradients and _gradients_are_incomplete(attacker, images, logits, batch_size):
            needed |= {"search"} if has_square else {"search", "square"}
    return needed


def is_custom_layer(layer: nn.Module) -> bool:
    """Return True if the layer's rules were registered from outside this package."""
    kind = type(layer)
    return kind in RULES and kind not in BUILT_IN_LAYERS and not kind.__module__.startswith("linf_plugins.")


def broken_certificate(model: nn.Module, attack: str, index: int, eps: float) -> BrokenCertificate:
    """Return the error for a certified image that an attack has broken. It names the user's layers, if any."""
    names = sorted({type(layer).__name__ for layer in model.modules() if is_custom_layer(layer)})
    cause = "This is a bug in linf_plugins; please report it."
    if names:
        cause = (
            f"The rules registered for {' or '.join(names)} are probably unsound; test them with "
            "linf_plugins.extend.check_layer."
        )
    return BrokenCertificate(
        f"CERTIFICATE BROKEN: {attack} changed the prediction of image {index}, which was certified at eps {eps}. "
        + cause
    )


class _Candidate(NamedTuple):
    radius: float
    tie_breaker: float
    row: int
    image: Tensor


class SpotCheck:
    """Collects the certified images that are nearest to a decision boundary, and then attacks them.

    The check is brief for the built-in layers, whose rules the test suite covers, and longer for a user's layers.
    """

    def __init__(self, attacker: Attacker) -> None:
        has_custom_layers = any(map(is_custom_layer, attacker.model.modules()))
        self.attacker = attacker
        self.count = 32 if has_custom_layers else 8
        self.steps = 20 if has_custom_layers else 5
        self._candidates: list[_Candidate] = []
        self._generator = np.random.default_rng(0)

    def add(self, images: Tensor, radii: np.ndarray, rows: np.ndarray) -> None:
        """Offer certified images, with their certified radii and their rows in the outcomes."""
        tie_breakers = self._generator.random(len(rows))  # without a Lipschitz bound, every radius is eps
        self._candidates += map(_Candidate, radii.tolist(), tie_breakers.tolist(), rows.tolist(), images)
        self._candidates.sort(key=lambda candidate: (candidate.radius, candidate.tie_breaker))
        nearest = self._candidates[: _CANDIDATES_PER_SPOT_CHECK * self.count]
        self._candidates = [candidate._replace(image=candidate.image.clone()) for candidate in nearest]  # free batches

    def run(self, batch_size: int) -> int:
        """Return the number of images attacked, or raise `BrokenCertificate`."""
        attacker = self.attacker
        if not self._candidates or not attacker.eps:
            return 0
        model = ClassLogits(attacker.model)
        images = torch.stack([candidate.image for candidate in self._candidates])
        with torch.no_grad():
            logits = _logits_of(model, images, batch_size)
        labels = logits.argmax(1)
        chosen = negated_margin(logits, labels).argsort(descending=True, stable=True)[: self.count]
        domain = Domain.of(attacker.domain, images)
        attack = partial(relaxed_pgd if has_relaxation(model) else pgd, steps=self.steps)
        for batch in chosen.split(batch_size):
            with attacker.seeded(images.device):
                adversarial = run_attack(attack, model, images[batch], labels[batch], attacker.eps, domain)
            broken = batch[predict_classes(model, adversarial) != labels[batch]].tolist()
            if broken:
                raise broken_certificate(model, "the spot check", self._candidates[broken[0]].row, attacker.eps)
        return len(chosen)


def _better_permutation(labels: np.ndarray, predictions: np.ndarray) -> dict[int, int]:
    """Return a renumbering of some classes that scores far higher than the labels, beyond chance; or else {}."""
    classes, sizes = np.unique(labels, return_counts=True)
    classes = np.sort(classes[np.argsort(-sizes, kind="stable")[:_MAX_PERMUTED_CLASSES]])
    counted = np.isin(labels, classes) & (predictions >= 0)
    targets = np.union1d(classes, predictions[counted])
    counts = np.zeros((len(classes), len(targets)), np.int64)
    np.add.at(counts, (classes.searchsorted(labels[counted]), targets.searchsorted(predictions[counted])), 1)

    # Balanced accuracy gives a model that always predicts one class nothing to gain from a permutation.
    recall = counts / counts.sum(1, keepdims=True).clip(1)
    own = targets.searchsorted(classes)
    _, best = optimize.linear_sum_assignment(recall + 1e-9 * (targets == classes[:, None]), maximize=True)
    moved = np.flatnonzero(best != own)
    # One class may simply be mistaken for an absent one. But the last of the labels 0, 1, ... also moves up alone
    # when the data lacks the class before it.
    last = len(classes) - 1
    is_shift = moved.tolist() == [last] and classes[last] == last > 0
    if len(moved) < 2 and not is_shift:
        return {}
    given_accuracy = recall[moved, own[moved]].mean()
    permuted_accuracy = recall[moved, best[moved]].mean()
    chance = 1 / len(classes)
    if permuted_accuracy < max(2 * given_accuracy, chance + _MIN_PERMUTED_SCORE * (1 - chance)):
        return {}

    # A sign test on the images whose verdicts change, by Chernoff's bound, corrected for the search.
    gained = counts[moved, best[moved]].sum()
    lost = counts[moved, own[moved]].sum()
    log_p_value = -special.rel_entr([gained, lost], (gained + lost) / 2).sum()
    if recall[np.arange(len(classes)), own].mean() <= chance:
        # If the labels are right, the model is guessing. So far fewer images suffice: they need only show that its
        # predictions depend on the labels.
        images = counts[moved].sum()
        expected = counts[moved].sum(1) @ counts.sum(0)[best[moved]] / counts.sum()
        if gained > expected:
            divergence = special.rel_entr([gained, images - gained], [expected, images - expected]).sum()
            log_p_value = min(log_p_value, -divergence)
    if gained <= lost or log_p_value + len(moved) * math.log(len(targets)) > math.log(_PERMUTATION_SIGNIFICANCE):
        return {}
    return dict(zip(classes[moved].tolist(), targets[best[moved]].tolist(), strict=True))


def check_class_order(labels: np.ndarray, predictions: np.ndarray, class_name: Callable[[int], str]) -> None:
    """Refuse labels whose classes appear to be numbered differently from the model's."""
    permutation = _better_permutation(labels, predictions)
    if not permutation:
        return
    permuted = np.array([permutation.get(label, label) for label in labels.tolist()])
    moves = [f"{class_name(label)} → {class_name(target)}" for label, target in permutation.items()]
    shown = ", ".join(moves[:12]) + (", ..." if len(moves) > 12 else "")
    raise UsageError(
        f"the data and the model appear to number their classes differently: accuracy is "
        f"{np.mean(labels == predictions):.1%} as labelled, but {np.mean(permuted == predictions):.1%} with the "
        f"labels changed as follows: {shown}. Correct the labels, or give --class-map. If the labels are right, "
        "give --no-check-class-order"
    )
