"""The pyramid as a torchattacks attack."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchattacks.attack import Attack

from ..errors import UsageError
from ..layers import DualStatistics, check_pixels
from .pyramid import Pyramid, random_targets
from .state import frozen, kept_modes

_ROUND_OFF = 1e-5
"""How far undoing a normalisation may put a pixel outside [0, 1]."""


class PyramidAttack(Attack):
    """The attack of "Pyramid Adversarial Training Improves ViT Performance" (Herrmann et al., CVPR 2022).

    Arguments:
        model: takes images in [0, 1], unless `set_normalization_used` is called.
        scales: each level's block size, in pixels.
        multipliers: how much each level is amplified.
        eps: the limit of each level before it is amplified; one number, or one for each level.
        alpha: the step size.
        steps: the number of steps.

    A pixel can move by up to Σ multiplier · eps. `attack(images, labels, return_levels=True)` also returns
    what each level added, before the clip to [0, 1], in pixel units and the shape of `images`.
    """

    _normalization_applied: bool | None

    def __init__(
        self,
        model: nn.Module,
        scales: Sequence[int] = (32, 16, 1),
        multipliers: Sequence[float] = (20, 10, 1),
        eps: float | Sequence[float] = 6 / 255,
        alpha: float = 1 / 255,
        steps: int = 5,
    ) -> None:
        super().__init__("PyramidAttack", model)
        self.scales, self.multipliers, self.alpha, self.steps = tuple(scales), tuple(multipliers), alpha, steps
        self.eps = tuple(eps) if isinstance(eps, Sequence) else eps
        self.supported_mode = ["default", "targeted"]
        self._pyramid()

    def _pyramid(self) -> Pyramid:
        return Pyramid(
            self.scales, self.multipliers, self.eps, self.alpha, self.steps
        )  # users change these between calls

    def __call__(self, inputs: Tensor, labels: Tensor | None = None, return_levels: bool = False) -> Any:
        normalized = self._normalization_applied
        with (
            torch.inference_mode(False),
            kept_modes(self.model),
            frozen(self.model),
            DualStatistics(self.model).in_use(),
        ):
            inputs = inputs.detach().to(self.device or inputs.device, copy=True)
            images = self.inverse_normalize(inputs) if normalized else inputs
            try:
                self._change_model_mode(self.model.training)
                self._normalization_applied = False if normalized else normalized
                adversarial, levels = self.forward(images, labels, return_levels=True)
            finally:
                self._normalization_applied = normalized
            if normalized:  # a pixel that did not move comes back as it was, with no round-off
                adversarial = self.normalize(adversarial).where(adversarial != images.clamp(0, 1), inputs).contiguous()
        return (adversarial, levels) if return_levels else adversarial

    def forward(self, images: Tensor, labels: Tensor | None = None, return_levels: bool = False) -> Any:
        check_pixels(images, _ROUND_OFF)
        images, pyramid = images.clamp(0, 1), self._pyramid()
        if labels is not None:
            if len(labels) != len(images):
                raise UsageError(f"there are {len(images)} images, but {len(labels)} labels")
            labels = labels.detach().to(images.device, torch.float32 if labels.ndim == 2 else torch.int64, copy=True)
        elif self.attack_mode == "targeted(label)":
            raise UsageError("in by-label mode the labels are the targets, and must be given")
        at_random = self.attack_mode == "targeted(random)"
        goal = self.get_target_label(images, labels) if self.targeted and not at_random else None

        def loss(perturbed: Tensor) -> Tensor:
            nonlocal goal
            logits = self.get_logits(perturbed).float()
            if goal is None:  # the first pass tells the number of classes, and missing labels, at no cost
                truth = logits.argmax(1) if labels is None else labels
                goal = random_targets(truth, logits.shape[1]) if at_random else truth
            return (-1 if self.targeted else 1) * F.cross_entropy(logits, goal, reduction="sum")

        adversarial, levels = pyramid.attack(loss, images)
        adversarial = adversarial.contiguous()  # save() cannot take channels_last
        return (adversarial, tuple(pyramid.perturbations(levels, images))) if return_levels else adversarial

    def save(self, *args: Any, **kwargs: Any) -> Any:
        with kept_modes(self.model):
            return super().save(*args, **kwargs)

    def get_output_with_eval_nograd(self, inputs: Tensor) -> Tensor:
        with kept_modes(self.model):
            self.model.eval()
            return super().get_output_with_eval_nograd(inputs)
