"""Each value of `--adversary`, as a method that makes a `PyramidTask`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import nn

from ...attacks.pyramid import per_level
from ...utils.errors import UsageError
from ...utils.options import flag
from ...utils.values import ListOf, boolean, fraction, integer, number, radius
from .default_pyramid import pyramid_for
from .pyramid import PyramidTask
from .task import Method, MethodConfig, Plan, add_method


@dataclass(frozen=True)
class AdversaryConfig(MethodConfig):
    """The defaults are `PyramidTask`'s."""

    adversarial_weight: float = flag(1.0, number(), "λ in clean + λ · adversarial")
    matched_dropout: bool = flag(True, boolean, "the same masks in every pass; otherwise only the clean pass has any")
    pyramid_scales: Sequence[int] | None = flag(
        None,
        ListOf(integer(1)),
        "each level's block size; by default 32 16 1, or under 128 pixels the side, a quarter and 1",
    )
    pyramid_multipliers: Sequence[float] | None = flag(
        None, ListOf(number()), "how much each level is amplified; by default 20 10 1, or under 128 pixels 4 1.6 1.6"
    )
    pyramid_eps: Sequence[float] = flag(
        (3 / 255,), ListOf(radius), "the limit of each level: one for all, or one for each"
    )
    pixel_eps: float = flag(2 / 255, radius, "the limit of the pixel adversary")
    attack_alpha: float | None = flag(
        None, radius, "the adversary's step size; by default 0.5/255, or under 128 pixels its limit over its steps"
    )
    attack_steps: int | None = flag(
        None, integer(0), "the adversary's number of steps; by default 5, or under 128 pixels 1"
    )
    attack_targeted: bool = flag(True, boolean, "attack toward a random class; otherwise away from the true one")
    attack_strength: float = flag(1.0, number(), "multiplies the whole perturbation")
    attack_warmup: float = flag(0.0, fraction, "the share of the run over which the strength grows from 0")
    attack_cooldown: float = flag(0.0, fraction, "the share of the run, at its end, over which it falls to 0")

    def complete(self, model: nn.Module, input_size: tuple[int, ...] | None) -> Self:
        """Fill in the defaults that depend on the size of the images."""
        if input_size is None:
            return self
        if len(input_size) != 3:
            raise UsageError(f"--adversary needs images, but the inputs have the shape {input_size}")
        pyramid = pyramid_for(
            min(input_size[1:]),
            scales=self.pyramid_scales,
            multipliers=self.pyramid_multipliers,
            eps=per_level(self.pyramid_eps),
            alpha=self.attack_alpha,
            steps=self.attack_steps,
        )
        return replace(
            self,
            pyramid_scales=pyramid.scales,
            pyramid_multipliers=pyramid.multipliers,
            attack_alpha=pyramid.alpha,
            attack_steps=pyramid.steps,
        )

    def summary(self) -> dict[str, object]:
        return {
            "pyramid_scales": self.pyramid_scales,
            "attack_alpha": self.attack_alpha,
            "attack_steps": self.attack_steps,
        }


@dataclass(frozen=True)
class PixelConfig(AdversaryConfig):
    """The pixel adversary is a pyramid with one level."""

    def complete(self, model: nn.Module, input_size: tuple[int, ...] | None) -> Self:
        one_level = replace(self, pyramid_scales=[1], pyramid_multipliers=[1], pyramid_eps=[self.pixel_eps])
        return AdversaryConfig.complete(one_level, model, input_size)


def _create(model: nn.Module, plan: Plan, config: AdversaryConfig) -> PyramidTask:
    name = plan.run.adversary
    return PyramidTask(
        model,
        plan.criterion,
        total_steps=plan.steps,
        scales=config.pyramid_scales,
        multipliers=config.pyramid_multipliers,
        eps=per_level(config.pyramid_eps),
        alpha=config.attack_alpha,
        steps=config.attack_steps,
        weight=config.adversarial_weight,
        matched=config.matched_dropout,
        targeted=config.attack_targeted,
        strength=config.attack_strength,
        warmup=config.attack_warmup,
        cooldown=config.attack_cooldown,
        universal=name.startswith("universal"),
        random=name.startswith("random"),
    )


_ALL = ("adversarial_weight", "matched_dropout", "attack_alpha", "attack_strength", "attack_warmup", "attack_cooldown")
_PYRAMID = (*_ALL, "pyramid_scales", "pyramid_multipliers", "pyramid_eps")
_PIXEL = (*_ALL, "pixel_eps")
for name, kind, flags in (
    ("pixel", PixelConfig, (*_PIXEL, "attack_steps", "attack_targeted")),
    ("pyramid", AdversaryConfig, (*_PYRAMID, "attack_steps", "attack_targeted")),
    ("universal-pyramid", AdversaryConfig, _PYRAMID),
    ("random-pixel", PixelConfig, (*_PIXEL, "attack_steps")),
    ("random-pyramid", AdversaryConfig, (*_PYRAMID, "attack_steps")),
):
    add_method(Method(name, kind, _create, flags, is_adversary=True))
