"""Each value of `--adversary`, as a method that makes a `PyramidTask`."""

from functools import partial
from typing import Any

from torch import nn

from ..attacks.pyramid import one_or_each
from .methods import Plan, register_method
from .pyramid_task import PyramidTask

_KEYWORDS = {
    "adversarial_weight": "weight",
    "matched_dropout": "matched",
    "pyramid_scales": "scales",
    "pyramid_multipliers": "multipliers",
    "pyramid_eps": "eps",
    "pixel_eps": "eps",
    "attack_alpha": "alpha",
    "attack_steps": "steps",
    "attack_targeted": "targeted",
    "attack_strength": "strength",
    "attack_warmup": "warmup",
    "attack_cooldown": "cooldown",
}
"""Each flag, and the task's keyword for it."""

_ALL = ("adversarial_weight", "matched_dropout", "attack_alpha", "attack_strength", "attack_warmup", "attack_cooldown")
_PYRAMID = (*_ALL, "pyramid_scales", "pyramid_multipliers", "pyramid_eps")
_PIXEL = (*_ALL, "pixel_eps")
_ONE_LEVEL: dict[str, Any] = {"scales": (1,), "multipliers": (1,)}


def _create(model: nn.Module, plan: Plan, **settings: Any) -> PyramidTask:
    keywords = {_KEYWORDS.get(name, name): value for name, value in settings.items()}
    if "pyramid_eps" in settings:
        keywords["eps"] = one_or_each(settings["pyramid_eps"])
    return PyramidTask(model, plan.criterion, total_steps=plan.steps, **keywords)


register_method("pyramid", _create, (*_PYRAMID, "attack_steps", "attack_targeted"))
register_method("pixel", partial(_create, **_ONE_LEVEL), (*_PIXEL, "attack_steps", "attack_targeted"))
register_method("universal-pyramid", partial(_create, universal=True), _PYRAMID)
register_method("random-pyramid", partial(_create, random=True), (*_PYRAMID, "attack_steps"))
register_method("random-pixel", partial(_create, random=True, **_ONE_LEVEL), (*_PIXEL, "attack_steps"))
