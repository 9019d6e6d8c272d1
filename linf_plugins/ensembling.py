"""`ensemble`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .evaluation import EvalConfig
from .evaluation.models import ready_models
from .loading import LoadedModel, Model
from .models.creation import create_model
from .models.description import describe, shared_description
from .models.family import family_of
from .runs.saved_model import timm_config, write_model
from .utils.errors import UsageError, refusals_of


def _recipe(loaded: LoadedModel) -> dict[str, Any]:
    """How `create_model` builds the member again."""
    if not (family_of(loaded.on_pixels) and (config := timm_config(loaded.network, loaded.description))):
        raise UsageError(
            f"{loaded.name} is not a timm model of a certifiable family; "
            "for networks of your own, use linf_plugins.layers.Ensemble"
        )
    return {"architecture": config["architecture"], **config.get("model_args", {})}


@torch.no_grad()
def _copy(loaded: LoadedModel, member: nn.Module) -> None:
    refusal = f"{loaded.name} has been changed since it was built, so timm cannot build it again"
    with refusals_of(refusal):
        member.load_state_dict(loaded.network.state_dict())
    if str(member) != str(loaded.network):
        raise UsageError(refusal)


def ensemble(models: Sequence[Model], output: str | os.PathLike | None = None) -> nn.Module:
    """Join trained networks into one model whose logits are their mean, as `linf ensemble` does.

    Args:
        models: Run folders, timm names or timm models, of certifiable families, for the same inputs and classes.
        output: A new folder to save it in, for `evaluate` and for `timm.create_model("local-dir:...")`.

    Returns:
        A `linf_ensemble` on the CPU, in evaluation mode, with its own copy of the weights.

    Example:
        >>> both = linf_plugins.ensemble(["linf_dist_tiny.e01_fmnist", "linf_dist_mini.e01_fmnist_cpu"], "both")
        >>> linf_plugins.evaluate("both", attacks="none", limit=20)["eps"]
        0.1
    """
    if not isinstance(models, list | tuple) or len(models) < 2:
        raise UsageError("an ensemble needs a list of two models or more")
    folder = Path(output).expanduser() if output else None
    if folder and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and would be overwritten")
    with ready_models(models, None, EvalConfig(device="cpu")) as members:
        recipes = [_recipe(loaded) for loaded in members]
        description = shared_description([loaded.network for loaded in members])
        if len(classes := sorted({loaded.num_classes for loaded in members})) > 1:
            raise UsageError(f"an ensemble's members have different numbers of classes: {classes[0]} and {classes[1]}")
        channels, *sides = description.input_size or ()
        shape = {"in_chans": channels, "img_size": sides} if sides else {}
        model = create_model("linf_ensemble", members=recipes, num_classes=classes[0], **shape).eval()
        for loaded, member in zip(members, model.members, strict=True):
            _copy(loaded, member)
    describe(model, description)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        write_model(folder, model, description)
    return model
