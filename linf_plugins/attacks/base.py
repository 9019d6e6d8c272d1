"""What our torchattacks attacks share: they take any model's output and any labels, and leave the model as it was."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchattacks.attack import Attack

from ..layers import DualStatistics
from ..utils.errors import UsageError
from ..utils.logits import class_indices, class_logits, squeeze_labels
from ..utils.modules import eval_mode, freeze_parameters, preserve_modes
from .pyramid import random_targets

Loss = Callable[[Tensor, Tensor], Tensor]
"""From logits and labels to a loss, for each input or for the batch."""
ROUND_OFF = 1e-5
"""How far undoing a normalisation may put a pixel outside [0, 1]."""


def _checked(labels: Tensor, logits: Tensor) -> Tensor:
    """Class indices, or soft labels in the shape of the logits."""
    if labels.ndim != 2:
        return class_indices(labels, len(logits), logits.shape[1])
    if labels.shape != logits.shape:
        raise UsageError(f"soft labels must have the shape {tuple(logits.shape)}, but have {tuple(labels.shape)}")
    return labels.float()


class BaseAttack(Attack):
    """torchattacks' own base fails under `no_grad`, wakes frozen layers, and leaves things amiss after an exception."""

    _normalization_applied: bool | None

    def __init__(self, name: str, model: nn.Module, loss: Loss | None) -> None:
        super().__init__(name, model)
        if loss is not None and not callable(loss):
            raise UsageError(f"loss must be a function of logits and labels, but is {loss!r}")
        self.loss = loss
        self.supported_mode = ["default", "targeted"]

    def __call__(self, inputs: Tensor, labels: Any = None, *args: Any, **kwargs: Any) -> Any:
        normalized = self._normalization_applied
        with self._borrowing():
            inputs = inputs.detach().to(self.device or inputs.device, copy=True)
            images = self.inverse_normalize(inputs) if normalized else inputs
            result = self.forward(images, labels, *args, **kwargs)
            if not normalized:
                return result
            adversarial, *rest = result if isinstance(result, tuple) else (result,)
            moved = adversarial != images.clamp(0, 1)  # the other pixels come back as they were, with no round-off
            adversarial = self.normalize(adversarial).where(moved, inputs).contiguous()
        return (adversarial, *rest) if rest else adversarial

    @contextmanager
    def _borrowing(self) -> Iterator[None]:
        model, normalized = self.model, self._normalization_applied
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
        return class_logits(super().get_logits(inputs, *args, **kwargs))

    def goal_for(self, images: Tensor, labels: Any) -> Callable[[Tensor], Tensor]:
        """A function from the clean logits to the labels to leave, or in a targeted mode those to reach.

        The attack's own first pass then tells the number of classes, and missing labels, at no cost.
        """
        if labels is not None:
            labels = squeeze_labels(torch.as_tensor(labels).detach().to(images.device, copy=True))
            if labels.shape[:1] != images.shape[:1]:
                raise UsageError(f"there are {len(images)} images, but {labels.shape[:1].numel()} labels")
        elif self.attack_mode == "targeted(label)":
            raise UsageError("in by-label mode the labels are the targets, and must be given")
        at_random = self.attack_mode == "targeted(random)"
        if self.targeted and not at_random:
            labels = squeeze_labels(self.get_target_label(images, labels))

        def goal(logits: Tensor) -> Tensor:
            known = logits.argmax(1) if labels is None else _checked(labels, logits)
            return random_targets(known, logits.shape[1]) if at_random else known

        return goal

    def objective(self, loss: Loss, logits: Tensor, goal: Tensor) -> Tensor:
        """What the attack raises. `loss` is the attack's own, unless the user gave one."""
        total = (self.loss or loss)(logits.float(), goal).sum()
        return -total if self.targeted else total

    def save(self, *args: Any, **kwargs: Any) -> Any:
        with preserve_modes(self.model):
            return super().save(*args, **kwargs)

    def get_output_with_eval_nograd(self, inputs: Tensor) -> Tensor:
        with eval_mode(self.model):
            return super().get_output_with_eval_nograd(inputs)
