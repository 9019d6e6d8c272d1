"""The pyramid perturbation (Herrmann et al., CVPR 2022).

x' = clip(x + Σ m · clip(δ, ±ε)), with one δ for each block size.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ..utils.errors import UsageError
from ..utils.logits import squeeze_labels


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Summed over the batch: in float16, a mean's gradient underflows."""
    return F.cross_entropy(logits, labels, reduction="sum")


def sigmoid_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """The loss of the authors' code, summed over the classes and the batch."""
    wanted = labels if labels.ndim == 2 else torch.zeros_like(logits).scatter_(1, labels[:, None], 1.0)
    return F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")


def random_targets(labels: Tensor, classes: int) -> Tensor:
    """For each image, a class that is not its own.

    Soft labels rule out every class that was mixed in, if others remain.
    """
    labels = squeeze_labels(labels)
    if labels.ndim == 1:
        return (labels.long() + torch.randint(1, classes, labels.shape, device=labels.device)) % classes
    allowed = labels <= labels.amin(1, keepdim=True)
    return (torch.rand(labels.shape, device=labels.device) + allowed).argmax(1)


def scales_for(side: int) -> tuple[int, int, int]:
    """The paper's blocks, or for small images a half and a quarter of the side."""
    return (32, 16, 1) if side >= 128 else (max(1, side // 2), max(1, side // 4), 1)


def per_level(limits: Sequence[float]) -> float | Sequence[float]:
    """`--pyramid-eps` is always a list, and a list of one is meant for every level."""
    return limits[0] if len(limits) == 1 else limits


class Pyramid:
    """Levels are coarse tensors δ, with one value for each channel and block.

    Blocks at the right and bottom edges may be cut short.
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
                f"multipliers and a whole number of steps must not be negative, but got {multipliers=}, {steps=}"
            )
        self.scales, self.multipliers = [int(scale) for scale in scales], [float(value) for value in multipliers]
        self.limits, self.alpha, self.steps = [float(limit) for limit in limits], alpha, int(steps)

    def scaled(self, strength: float) -> "Pyramid":
        """The same pyramid, with every level amplified by `strength` more."""
        multipliers = [strength * multiplier for multiplier in self.multipliers]
        return Pyramid(self.scales, multipliers, self.limits, self.alpha, self.steps)

    def random(self, like: Tensor) -> list[Tensor]:
        """Levels of random signs, as large as the attack's steps could make them."""
        sizes = [min(limit, self.alpha * self.steps) for limit in self.limits]
        return [size * (2 * level.bernoulli_(0.5) - 1) for size, level in zip(sizes, self.zeros(like), strict=True)]

    def zeros(self, like: Tensor) -> list[Tensor]:
        *leading, height, width = like.shape
        return [like.new_zeros(*leading, math.ceil(height / scale), math.ceil(width / scale)) for scale in self.scales]

    def perturbations(self, levels: Sequence[Tensor], like: Tensor) -> list[Tensor]:
        """What each level adds to the pixels."""
        rows, columns = (torch.arange(side, device=like.device) for side in like.shape[-2:])
        return [
            multiplier * level
            if scale == 1
            else (multiplier * level).index_select(-1, columns // scale).index_select(-2, rows // scale)
            for level, scale, multiplier in zip(levels, self.scales, self.multipliers, strict=True)
        ]

    def apply(self, images: Tensor, levels: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """The perturbed images, and where a gradient passes the clip.

        It passes at exactly 0 and 1, unlike autograd's: otherwise no black or white pixel would ever start to move.
        A pixel that lay outside [0, 1] already, as timm's random erasing leaves some, moves no further out.
        """
        unclipped = sum(self.perturbations(levels, images), images)
        clipped = unclipped.clamp(images.clamp_max(0), images.clamp_min(1))
        return clipped, clipped == unclipped

    def ascend(self, levels: Sequence[Tensor], gradient: Tensor) -> list[Tensor]:
        """One sign step up the gradient with respect to the pixels."""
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
        """Images that raise `loss`, and their levels. The gradient at the clean images may be given, to save a pass.

        The loss should be a sum over the batch: in float16, a mean's gradient underflows.
        """
        images, levels = images.detach(), self.zeros(images)
        for step in range(self.steps):
            if step == 0 and first_gradient is not None:
                gradient = first_gradient
            else:
                perturbed, passes = self.apply(images, levels)
                with torch.enable_grad():
                    gradient = torch.autograd.grad(loss(perturbed.requires_grad_()), perturbed)[0] * passes
            levels = self.ascend(levels, gradient)
        return self.apply(images, levels)[0], levels
