"""The base class of our attacks, which accept any model output and any labels, and leave the model unchanged."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torchattacks.attack import Attack

from ..layers import DualStatistics
from ..utils.errors import UsageError
from ..utils.logits import class_indices, class_logits, squeeze_labels
from ..utils.modules import eval_mode, freeze_parameters, preserve_modes

Loss = Callable[[Tensor, Tensor], Tensor]
"""A function of logits and labels that returns a loss, either for each input or for the batch."""
Labels = Tensor | ArrayLike | None
ROUND_OFF = 1e-5
"""How far undoing a normalisation may put a pixel outside [0, 1]."""
_LIMIT_CLEARANCE = 1e-5
"""How far an attack stays from a limit of the domain, as a fraction of the interval that it searches."""


def avoid_limits(
    lower: Tensor, upper: Tensor, low: Tensor | float = 0, high: Tensor | float = 1
) -> tuple[Tensor, Tensor]:
    """Return the interval from `lower` to `upper`, with any end on the domain's `low` or `high` moved just inside.

    Exactly on a limit, such as at a black pixel, a root or a power has a NaN gradient and a clamp may have none. An
    attack could never move such a pixel again.
    """
    clearance = _LIMIT_CLEARANCE * (upper - lower)
    return lower + clearance * (lower <= low), upper - clearance * (upper >= high)


def random_targets(labels: Tensor, classes: int) -> Tensor:
    """Draw a random wrong class for each image.

    With soft labels, every class that was mixed in is excluded, unless no other class remains.
    """
    labels = squeeze_labels(labels)
    if labels.ndim == 1:
        return (labels.long() + torch.randint(1, classes, labels.shape, device=labels.device)) % classes
    allowed = labels <= labels.amin(1, keepdim=True)
    return (torch.rand(labels.shape, device=labels.device) + allowed).argmax(1)


def _validate_labels(labels: Tensor, logits: Tensor) -> Tensor:
    """Return the labels as class indices, or as soft labels in the shape of the logits."""
    if labels.ndim != 2:
        return class_indices(labels, len(logits), logits.shape[1])
    if labels.shape != logits.shape:
        raise UsageError(f"soft labels must have the shape {tuple(logits.shape)}, but have {tuple(labels.shape)}")
    return labels.float()


class BaseAttack(Attack):
    """A torchattacks `Attack` that works under `no_grad` and restores the model, even after an exception.

    The stock base class fails under `no_grad`, and puts frozen submodules back in training mode.
    """

    _normalization_applied: bool | None

    def __init__(self, name: str, model: nn.Module, loss: Loss | None) -> None:
        super().__init__(name, model)
        if loss is not None and not callable(loss):
            raise UsageError(f"loss must be a function of logits and labels, but is {loss!r}")
        self.loss = loss
        self.supported_mode = ["default", "targeted"]

    def __call__(self, inputs: Tensor, labels: Labels = None, *args: Any, **kwargs: Any) -> Any:
        normalized = self._normalization_applied
        with self._attack_mode():
            inputs = inputs.detach().to(self.device or inputs.device, copy=True)
            images = self.inverse_normalize(inputs) if normalized else inputs
            result = self.forward(images, labels, *args, **kwargs)
            if not normalized:
                return result
            adversarial, *rest = result if isinstance(result, tuple) else (result,)
            moved = adversarial != images.clamp(0, 1)  # return the other pixels exactly as they were given
            adversarial = self.normalize(adversarial).where(moved, inputs).contiguous()
        return (adversarial, *rest) if rest else adversarial

    @contextmanager
    def _attack_mode(self) -> Iterator[None]:
        """Set the model up for an attack on unnormalised images, and restore its state afterwards."""
        model = self.model
        normalized = self._normalization_applied
        with (
            torch.inference_mode(False),
            preserve_modes(model),
            freeze_parameters(model),
            DualStatistics(model).in_use(),
        ):
            try:
                self._change_model_mode(model.training)
                self._normalization_applied = False if normalized else normalized
                yield
            finally:
                self._normalization_applied = normalized

    def get_logits(self, inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return class_logits(super().get_logits(inputs, *args, **kwargs), len(inputs))

    def label_function(self, images: Tensor, labels: Labels) -> Callable[[Tensor], Tensor]:
        """Return a function from the clean logits to the true labels or, in a targeted mode, the target labels.

        The attack's first forward pass then supplies the number of classes, and any missing labels, at no extra cost.
        """
        if labels is not None:
            labels = squeeze_labels(torch.as_tensor(labels).detach().to(images.device, copy=True))
            if labels.shape[:1] != images.shape[:1]:
                raise UsageError(f"there are {len(images)} images, but {labels.shape[:1].numel()} labels")
        elif self.attack_mode == "targeted(label)":
            raise UsageError("in by-label mode the labels are the targets, and must be given")
        has_random_targets = self.attack_mode == "targeted(random)"
        if self.targeted and not has_random_targets:
            labels = squeeze_labels(self.get_target_label(images, labels))

        def attack_labels(logits: Tensor) -> Tensor:
            known = logits.argmax(1) if labels is None else _validate_labels(labels, logits)
            return random_targets(known, logits.shape[1]) if has_random_targets else known

        return attack_labels

    def objective(self, loss: Loss, logits: Tensor, attack_labels: Tensor) -> Tensor:
        """Return the value that the attack maximises. `loss` is used unless the user passed a loss function."""
        total = (self.loss or loss)(logits.float(), attack_labels).sum()
        return -total if self.targeted else total

    def save(self, *args: Any, **kwargs: Any) -> Any:
        with preserve_modes(self.model):
            return super().save(*args, **kwargs)

    def get_output_with_eval_nograd(self, inputs: Tensor) -> Tensor:
        with eval_mode(self.model):
            return super().get_output_with_eval_nograd(inputs)
