"""`ensemble`."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .evaluation import EvalConfig
from .evaluation.models import load_models, training_inputs
from .layers import DistanceHead
from .loading import LoadedModel, Model
from .models.creation import create_model
from .models.description import set_description, shared_description
from .models.family import family_of
from .runs.saved_model import timm_config, write_model
from .utils.errors import UsageError, as_usage_error
from .utils.values import boolean, parse_value


def _recipe(loaded: LoadedModel) -> dict[str, Any]:
    """How `create_model` builds the member again."""
    if not (family_of(loaded.on_pixels) and (config := timm_config(loaded.model, loaded.description))):
        raise UsageError(
            f"{loaded.name} is not a timm model of a certifiable family; "
            "for networks of your own, use linf_plugins.layers.Ensemble"
        )
    return {"architecture": config["architecture"], **config.get("model_args", {})}


@torch.no_grad()
def _copy(loaded: LoadedModel, member: nn.Module) -> None:
    refusal = f"{loaded.name} has been changed since it was built, so timm cannot build it again"
    with as_usage_error(refusal):
        member.load_state_dict(loaded.model.state_dict())
    if str(member) != str(loaded.model):
        raise UsageError(refusal)


@torch.no_grad()
def _level(members: Sequence[Any], batches: Iterable[Tensor]) -> None:
    """Shift each member's logits, all by one amount, to a mean of 0. That changes none of its own predictions.

    No loss sees that level, so it differs from run to run, and the median would always be the same member's.
    """
    totals, count = torch.zeros(len(members), dtype=torch.float64), 0
    for batch in batches:
        totals += torch.stack([member(batch).double().mean(1).sum() for member in members])
        count += len(batch)
    for member, total in zip(members, totals, strict=True):
        member.head.bias += total / count  # a logit is −(distance + bias)


def ensemble(
    models: Sequence[Model], output: str | os.PathLike | None = None, *, median: bool = False, data: Any = None
) -> nn.Module:
    """Join trained networks into one model whose logits are their mean or median, as `linf ensemble` does.

    Args:
        models: Run folders, timm names or timm models, of certifiable families, for the same inputs and classes.
        output: A new folder to save it in, for `evaluate` and for `timm.create_model("local-dir:...")`.
        median: Take each class's median, which certifies more. It needs three plain ℓ∞-dist nets or more.
        data: For the median, training data in any form that `train` takes, on which the members' logits are brought
            to one level. By default the first run's own.

    Returns:
        A `linf_ensemble` on the CPU, in evaluation mode, with its own copy of the weights.

    Example:
        >>> both = linf_plugins.ensemble(["linf_dist_tiny.e01_fmnist", "linf_dist_mini.e01_fmnist_cpu"], "both")
        >>> linf_plugins.evaluate("both", attacks="none", limit=20)["eps"]
        0.1
    """
    if not isinstance(models, list | tuple) or len(models) < 2:
        raise UsageError("an ensemble needs a list of two models or more")
    if (median := parse_value("median", median, boolean)) and len(models) < 3:
        raise UsageError("a median needs three models or more; that of two is their mean")
    if data is not None and not median:
        raise UsageError("only a median needs data; give --median, or leave the data out")
    folder = Path(output).expanduser() if output else None
    if folder and folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise UsageError(f"{folder} exists, and would be overwritten")
    with load_models(models, None, EvalConfig(device="cpu")) as members:
        recipes = [_recipe(loaded) for loaded in members]
        description = shared_description([loaded.model for loaded in members])
        if len(classes := sorted({loaded.num_classes for loaded in members})) > 1:
            raise UsageError(f"an ensemble's members have different numbers of classes: {classes[0]} and {classes[1]}")
        for loaded in members:
            if median and not isinstance(loaded.model.head, DistanceHead):
                raise UsageError(f"a median is for nets that end in a distance layer, and {loaded.name} does not")
        channels, *sides = description.input_size or ()
        shape = {"in_chans": channels, "img_size": sides} if sides else {}
        model = create_model("linf_ensemble", members=recipes, median=median, num_classes=classes[0], **shape).eval()
        for loaded, member in zip(members, model.members, strict=True):
            _copy(loaded, member)
        if median:
            _level(model.members, training_inputs(members[0], data))
    set_description(model, description)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        write_model(folder, model, description)
    return model
