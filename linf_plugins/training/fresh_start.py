"""`linf train` builds a family's model with tuned initial weights and the data's own mean and std.

A model from plain `timm.create_model` has neither, and certifies several points less. So a task gives it whichever of
them its user left unsaid, provided that its weights are still the very ones that it was built with.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..models.family import family_of
from ..options import field_name


def is_untouched(model: Any) -> bool:
    """Whether the weights and the normalisation are still those that the model was built with."""
    own, built = model.state_dict(), model.origin.build_again().state_dict()
    keys = [key for key in own if not key.endswith(("running_mean", "running_var"))]  # a trial pass moves those
    return own.keys() == built.keys() and all(torch.equal(own[key], built[key].to(own[key])) for key in keys)


def retune(model: nn.Module) -> set[str]:
    """Set the initial weights as the family's tuned arguments would have. Returns which of mean and std are unsaid."""
    origin, family = getattr(model, "origin", None), family_of(model)
    if origin is None or family is None:
        return set()
    tuned: Any = next((value for key, value in family.defaults.items() if field_name(key) == "model_kwargs"), {})
    changes = {name: value for name, value in tuned.items() if name not in origin.kwargs}
    unsaid = {name for name in ("mean", "std") if origin.kwargs.get(name) is None}
    if not (changes or unsaid) or not is_untouched(model):
        return set()
    with torch.no_grad():
        for own, tuned_weight in zip(model.parameters(), origin.build_again(**changes).parameters(), strict=True):
            own.copy_(tuned_weight)
    origin.kwargs.update(changes)
    return unsaid


@torch.no_grad()
def fit_normalization(normalize: Any, inputs: Tensor, unsaid: set[str]) -> None:
    """A mean for each channel, and one std for all, so that the ℓ∞ ball keeps its shape."""
    by_channel = inputs.float().transpose(0, 1).flatten(1)
    if "mean" in unsaid:
        normalize.mean.copy_(by_channel.mean(1).view_as(normalize.mean))
    if "std" in unsaid:
        spread = by_channel.var(1, correction=0).mean().sqrt()
        normalize.scale.copy_(torch.where(spread > 0, 1 / spread, normalize.scale))
