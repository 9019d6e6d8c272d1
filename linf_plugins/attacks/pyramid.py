"""The pyramid perturbation (Herrmann et al., CVPR 2022), and `PyramidAttack`, its torchattacks interface.

x' = clip(x + Σ m · clip(δ, ±ε)), with one δ for each block size.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..layers import check_pixels
from ..utils.errors import UsageError
from .base import ROUND_OFF, BaseAttack, Labels, Loss, avoid_limits


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the cross-entropy summed over the batch, because the gradient of a mean underflows in float16."""
    return F.cross_entropy(logits, labels, reduction="sum")


def sigmoid_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the loss of the authors' code, summed over the classes and the batch."""
    targets = labels if labels.ndim == 2 else torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
    return F.binary_cross_entropy_with_logits(logits, targets, reduction="sum")


def scales_for(side: int) -> tuple[int, int, int]:
    """Return the paper's block sizes or, for small images, half the side, a quarter of it, and one pixel."""
    return (32, 16, 1) if side >= 128 else (max(1, side // 2), max(1, side // 4), 1)


def per_level(limits: Sequence[float]) -> float | Sequence[float]:
    """Convert `--pyramid-eps`, which is always a list, to the `eps` of `Pyramid`. One value applies to every level."""
    return limits[0] if len(limits) == 1 else limits


class Pyramid:
    """The settings and operations of a pyramid perturbation. See `PyramidAttack` for the arguments.

    Each level is a tensor δ with one value for each channel and block. Blocks at the right and bottom edges may be
    smaller than the others.
    """

    def __init__(
        self,
        scales: Sequence[int],
        multipliers: Sequence[float],
        eps: float | Sequence[float],
        alpha: float,
        steps: int,
    ) -> None:
        given = torch.as_tensor(eps, dtype=torch.float64, device="cpu")
        limits = given.tolist() if given.ndim else [float(given)] * len(scales)
        if not len(scales) or not len(scales) == len(multipliers) == len(limits):
            raise UsageError(
                f"expected a multiplier and an eps for each scale, but got {scales=}, {multipliers=}, {eps=}"
            )
        if not all(scale >= 1 and scale == int(scale) for scale in scales):
            raise UsageError(f"scales are block sizes in whole pixels, but are {scales}")
        if not all(0 <= value <= 1 for value in (*limits, alpha)):
            raise UsageError(f"eps and alpha are in [0, 1] pixel units, such as 6 / 255, but got {eps=}, {alpha=}")
        if not all(0 <= value < math.inf for value in (*multipliers, steps)) or steps != int(steps):
            raise UsageError(
                f"multipliers must not be negative, and steps must be a whole number, but got {multipliers=}, {steps=}"
            )
        self.scales = [int(scale) for scale in scales]
        self.multipliers = [float(value) for value in multipliers]
        self.limits = [float(limit) for limit in limits]
        self.alpha = alpha
        self.steps = int(steps)

    def scaled(self, strength: float) -> "Pyramid":
        """Return a copy in which every multiplier is multiplied by `strength`."""
        multipliers = [strength * multiplier for multiplier in self.multipliers]
        return Pyramid(self.scales, multipliers, self.limits, self.alpha, self.steps)

    def random(self, like: Tensor) -> list[Tensor]:
        """Return levels with random signs, as large as the attack's steps could make them."""
        sizes = [min(limit, self.alpha * self.steps) for limit in self.limits]
        return [size * (2 * level.bernoulli_(0.5) - 1) for size, level in zip(sizes, self.zeros(like), strict=True)]

    def zeros(self, like: Tensor) -> list[Tensor]:
        """Return levels of zeros for images in the shape of `like`."""
        *leading, height, width = like.shape
        return [like.new_zeros(*leading, math.ceil(height / scale), math.ceil(width / scale)) for scale in self.scales]

    def perturbations(self, levels: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        """Return what each level adds to the pixels, at the resolution of `like`."""
        rows, columns = (torch.arange(side, device=like.device) for side in like.shape[-2:])
        return [
            multiplier * level
            if scale == 1
            else (multiplier * level).index_select(-1, columns // scale).index_select(-2, rows // scale)
            for level, scale, multiplier in zip(levels, self.scales, self.multipliers, strict=True)
        ]

    def apply(self, images: Tensor, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the perturbed images, and a mask of the pixels whose gradient passes through the clipping.

        Unlike in autograd, it passes at exactly 0 and 1. Otherwise black and white pixels would never start to move.
        A pixel that is already outside [0, 1], as timm's random erasing can leave it, moves no further out.
        """
        unclipped = sum(self.perturbations(levels, images), images)
        clipped = unclipped.clamp(images.clamp_max(0), images.clamp_min(1))
        return clipped, clipped == unclipped

    def ascend(self, levels: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        """Return the levels after one step of sign gradient ascent. `gradient` is with respect to the pixels."""
        gradient = gradient.nan_to_num()  # one NaN would otherwise stop its whole block
        sums = (
            gradient if scale == 1 else F.avg_pool2d(gradient, scale, ceil_mode=True, divisor_override=1)
            for scale in self.scales
        )
        return [
            level.add(total.nan_to_num().sign(), alpha=self.alpha).clamp_(-limit, limit)
            for level, total, limit in zip(levels, sums, self.limits, strict=True)
        ]

    def attack(
        self, loss: Callable[[Tensor], Tensor], images: Tensor, first_gradient: Tensor | None = None
    ) -> tuple[Tensor, list[Tensor]]:
        """Return images that maximise `loss`, and their levels. Pass the gradient at the clean images to save a pass.

        The loss should be a sum over the batch, because the gradient of a mean underflows in float16.
        """
        images = images.detach()
        levels = self.zeros(images)
        for step in range(self.steps):
            if step == 0 and first_gradient is not None:
                gradient = first_gradient
            else:
                perturbed, passes = self.apply(images, levels)
                with torch.enable_grad():
                    gradient = torch.autograd.grad(loss(perturbed.requires_grad_()), perturbed)[0] * passes
            levels = self.ascend(levels, gradient)
        return self.apply(images, levels)[0], levels


class PyramidAttack(BaseAttack):
    """The attack of "Pyramid Adversarial Training Improves ViT Performance" (Herrmann et al., CVPR 2022).

    A pixel can move by up to Σ multiplier · eps. `attack(images, labels, return_levels=True)` also returns
    what each level added, before the clip to [0, 1], in pixel units and the shape of `images`.

    The defaults are the paper's numbers in [0, 1] units, which is twice the strength of the authors' code: its images
    lie in [−1, 1]. For theirs, pass `eps=3 / 255, alpha=0.5 / 255`.

    Args:
        model: It takes images in [0, 1], unless `set_normalization_used` is called. A single logit is that of class 1.
        scales: Each level's block size, in pixels.
        multipliers: How much each level is amplified.
        eps: The limit of each level before it is amplified: one number, or one for each level.
        alpha: The step size.
        steps: The number of steps.
        loss: `loss(logits, labels)`, by default cross-entropy. It is maximised, or minimised if targeted.

    Examples:
        >>> resnet = linf_plugins.with_normalization(timm.create_model("test_resnet"))
        >>> attack = linf_plugins.PyramidAttack(resnet, scales=(8, 4, 1), steps=2)
        >>> attack(torch.rand(2, 3, 32, 32), torch.tensor([3, 7])).shape
        torch.Size([2, 3, 32, 32])
    """

    def __init__(
        self,
        model: nn.Module,
        scales: Sequence[int] = (32, 16, 1),
        multipliers: Sequence[float] = (20, 10, 1),
        eps: float | Sequence[float] = 6 / 255,
        alpha: float = 1 / 255,
        steps: int = 5,
        loss: Loss | None = None,
    ) -> None:
        super().__init__("PyramidAttack", model, loss)
        self.scales = tuple(scales)
        self.multipliers = tuple(multipliers)
        self.alpha = alpha
        self.steps = steps
        self.eps = tuple(eps) if isinstance(eps, Sequence) else eps
        self._pyramid()  # validates the settings

    def _pyramid(self) -> Pyramid:
        """Build the pyramid from the current attributes, which users may change between calls."""
        return Pyramid(self.scales, self.multipliers, self.eps, self.alpha, self.steps)

    def forward(
        self, images: Tensor, labels: Labels = None, return_levels: bool = False
    ) -> Tensor | tuple[Tensor, tuple[Tensor, ...]]:
        check_pixels(images, ROUND_OFF)
        images = images.clamp(0, 1)
        pyramid = self._pyramid()
        find_labels = self.label_function(images, labels)
        attack_labels = None
        interior = avoid_limits(images.new_zeros(()), images.new_ones(()))

        def objective(perturbed: Tensor) -> Tensor:
            nonlocal attack_labels
            logits = self.get_logits(perturbed + (perturbed.clamp(*interior) - perturbed).detach())
            if attack_labels is None:
                attack_labels = find_labels(logits)
            return self.objective(cross_entropy, logits, attack_labels)

        adversarial, levels = pyramid.attack(objective, images)
        adversarial = adversarial.contiguous()  # save() cannot take channels_last
        return (adversarial, tuple(pyramid.perturbations(levels, images))) if return_levels else adversarial
