"""Each value of `--adversary`, as a method that makes a `PyramidTask`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from ...attacks.pyramid import per_level
from ...utils.errors import UsageError
from ...utils.options import Options, flag
from ...utils.values import ListOf, boolean, fraction, integer, number, radius
from .pyramid import PyramidTask
from .registry import Plan, register_method


@dataclass(frozen=True)
class AdversaryConfig(Options):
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


def _create(model: nn.Module, plan: Plan, *, is_pyramid: bool, **settings: Any) -> PyramidTask:
    if len(plan.input_size) != 3:
        raise UsageError(f"--adversary needs images, but the inputs have the shape {plan.input_size}")
    config = AdversaryConfig.from_mapping(settings)
    keywords: dict[str, Any] = {
        "scales": config.pyramid_scales if is_pyramid else [1],
        "multipliers": config.pyramid_multipliers if is_pyramid else [1],
        "eps": per_level(config.pyramid_eps) if is_pyramid else config.pixel_eps,
        "alpha": config.attack_alpha,
        "steps": config.attack_steps,
        "weight": config.adversarial_weight,
        "matched": config.matched_dropout,
        "targeted": config.attack_targeted,
        "strength": config.attack_strength,
        "warmup": config.attack_warmup,
        "cooldown": config.attack_cooldown,
    }
    keywords |= {name: value for name, value in settings.items() if name not in config.flags()}
    task = PyramidTask(model, plan.criterion, total_steps=plan.steps, **keywords)
    pyramid = task.pyramid_for(min(plan.input_size[1:]))
    used = {
        "pyramid_scales": pyramid.scales,
        "pyramid_multipliers": pyramid.multipliers,
        "attack_alpha": pyramid.alpha,
        "attack_steps": pyramid.steps,
    }
    task.settled = {name: value for name, value in used.items() if name in settings and settings[name] is None}
    return task


_ALL = ("adversarial_weight", "matched_dropout", "attack_alpha", "attack_strength", "attack_warmup", "attack_cooldown")
_PYRAMID = (*_ALL, "pyramid_scales", "pyramid_multipliers", "pyramid_eps")
_PIXEL = (*_ALL, "pixel_eps")
ADVERSARIES = {
    "pixel": (partial(_create, is_pyramid=False), (*_PIXEL, "attack_steps", "attack_targeted")),
    "pyramid": (partial(_create, is_pyramid=True), (*_PYRAMID, "attack_steps", "attack_targeted")),
    "universal-pyramid": (partial(_create, is_pyramid=True, universal=True), _PYRAMID),
    "random-pixel": (partial(_create, is_pyramid=False, random=True), (*_PIXEL, "attack_steps")),
    "random-pyramid": (partial(_create, is_pyramid=True, random=True), (*_PYRAMID, "attack_steps")),
}
for name, (create, flags) in ADVERSARIES.items():
    register_method(name, create, flags)
