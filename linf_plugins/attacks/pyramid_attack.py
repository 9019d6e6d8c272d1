"""The pyramid as a torchattacks attack."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from ..layers import check_pixels
from .base import ROUND_OFF, BaseAttack, Loss
from .pyramid import Pyramid, cross_entropy


class PyramidAttack(BaseAttack):
    """The attack of "Pyramid Adversarial Training Improves ViT Performance" (Herrmann et al., CVPR 2022).

    A pixel can move by up to Σ multiplier · eps. `attack(images, labels, return_levels=True)` also returns
    what each level added, before the clip to [0, 1], in pixel units and the shape of `images`.

    The defaults are the paper's numbers in [0, 1] units, which is twice the strength of the authors' code: its images
    lie in [−1, 1]. For theirs, pass `eps=3 / 255, alpha=0.5 / 255`.

    Args:
        model: It takes images in [0, 1], unless `set_normalization_used` is called. A single logit speaks for class 1.
        scales: Each level's block size, in pixels.
        multipliers: How much each level is amplified.
        eps: The limit of each level before it is amplified: one number, or one for each level.
        alpha: The step size.
        steps: The number of steps.
        loss: `loss(logits, labels)`, by default cross-entropy. It is raised, or in a targeted mode lowered.

    Example:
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
        self.scales, self.multipliers, self.alpha, self.steps = tuple(scales), tuple(multipliers), alpha, steps
        self.eps = tuple(eps) if isinstance(eps, Sequence) else eps
        self._pyramid()

    def _pyramid(self) -> Pyramid:
        """Made for each call, since users change the attributes in between."""
        return Pyramid(self.scales, self.multipliers, self.eps, self.alpha, self.steps)

    def forward(self, images: Tensor, labels: Any = None, return_levels: bool = False) -> Any:
        check_pixels(images, ROUND_OFF)
        images, pyramid = images.clamp(0, 1), self._pyramid()
        find_goal, goal = self.goal_for(images, labels), None

        def objective(perturbed: Tensor) -> Tensor:
            nonlocal goal
            logits = self.get_logits(perturbed)
            if goal is None:
                goal = find_goal(logits)
            return self.objective(cross_entropy, logits, goal)

        adversarial, levels = pyramid.attack(objective, images)
        adversarial = adversarial.contiguous()  # save() cannot take channels_last
        return (adversarial, tuple(pyramid.perturbations(levels, images))) if return_levels else adversarial
