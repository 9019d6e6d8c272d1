"""Combine trained networks into one model that can be saved, evaluated and certified like any other."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from .data import eval_batches
from .data.holdout import extend_record
from .evaluation import EvalConfig, load_models, training_split
from .layers import DistanceHead, SparseDistanceHead
from .loading import LoadedModel, Model
from .models.creation import create_model
from .models.description import Description, Json, set_description, shared_description
from .models.ensemble import EnsembleNet
from .models.family import family_of
from .models.recognition import remember_weights
from .runs import check_new_folder, new_model_folder
from .runs.saved_model import timm_config, write_model
from .utils.errors import UsageError
from .utils.values import boolean, parse_value

BATCH_SIZE = 1000


def _member_args(loaded: LoadedModel) -> Json:
    """Return the architecture and the arguments from which timm rebuilds a member."""
    config = timm_config(loaded.model, loaded.description) if family_of(loaded.on_pixels) else {}
    if not config:
        raise UsageError(
            f"{loaded.name} is not a timm model of a certifiable family, or has been changed since it was built; "
            "for networks of your own, use linf_plugins.layers.Ensemble"
        )
    return {"architecture": config["architecture"], **config.get("model_args", {})}


def _build_ensemble(members: Sequence[LoadedModel], median: bool) -> tuple[EnsembleNet, Description]:
    """Return an ensemble that has its own copy of the members' weights, and its description."""
    member_args = [_member_args(loaded) for loaded in members]
    description = shared_description([loaded.model for loaded in members])
    counts = sorted({loaded.num_classes for loaded in members})
    if len(counts) > 1:
        raise UsageError(f"an ensemble's members have different numbers of classes: {counts[0]} and {counts[1]}")
    for loaded in members:
        if median and not isinstance(loaded.model.head, DistanceHead | SparseDistanceHead):
            raise UsageError(f"a median is for nets that end in a distance layer, and {loaded.name} does not")

    channels, *sides = description.input_size or ()
    shape: Json = {"in_chans": channels, "img_size": sides} if sides else {}
    model = create_model("linf_ensemble", members=member_args, median=median, num_classes=counts[0], **shape)
    for loaded, member in zip(members, model.members, strict=True):
        member.load_state_dict(loaded.model.state_dict())
    return model.eval(), description


@torch.no_grad()
def _centre_logits(model: EnsembleNet, batches: Iterable[Tensor]) -> None:
    """Add a constant to each member's logits, so that their mean is 0. No member's predictions change.

    Adding a constant to all logits does not change the loss, so their mean differs from run to run. Without centring,
    the median would always come from the same member.
    """
    totals = torch.zeros(len(model.members), dtype=torch.float64)
    count = 0
    for batch in batches:
        totals += torch.stack([member(batch).double().mean(1).sum() for member in model.members])
        count += len(batch)
    for member, total in zip(model.members, totals, strict=True):
        member.head.bias += total / count  # a logit is −(distance + bias)


def ensemble(
    models: Sequence[Model], output: str | os.PathLike | None = None, *, median: bool = False, data: object = None
) -> nn.Module:
    """Combine trained networks into one model whose logits are their mean or median, as `linf ensemble` does.

    Args:
        models: Run folders, timm names or timm models of certifiable families, with the same inputs and classes.
        output: A new folder to save the ensemble in, for `evaluate` and `timm.create_model("local-dir:...")`.
        median: Take the median of each class's logit, which certifies more. It needs at least three plain ℓ∞-dist nets.
        data: For a median, the training data on which the members' logits are centred, in any form that `train`
            accepts. The default is the first run's data. The ensemble counts as trained on it.

    Returns:
        A `linf_ensemble` on the CPU, in evaluation mode, with its own copy of the weights.

    Examples:
        >>> both = linf_plugins.ensemble(["linf_dist_tiny.e01_fmnist", "linf_dist_mini.e01_fmnist_cpu"], "both")
        >>> linf_plugins.evaluate("both", attacks="none", limit=20)["eps"]
        0.1
    """
    if not isinstance(models, list | tuple) or len(models) < 2:
        raise UsageError("an ensemble needs a list of two models or more")
    median = parse_value("median", median, boolean)
    if median and len(models) < 3:
        raise UsageError("a median needs three models or more; the median of two is their mean")
    if data is not None and not median:
        raise UsageError("only a median needs data; give --median, or leave the data out")
    folder = Path(output).expanduser() if output else None
    if folder:
        check_new_folder(folder)

    with load_models(models, None, EvalConfig(device="cpu")) as members:
        model, description = _build_ensemble(members, median)
        if median:
            split = training_split(members[0], data)
            _centre_logits(model, (inputs for inputs, _ in eval_batches(split, description.data_config, BATCH_SIZE)))
            description = description.with_changes(training_data=extend_record(description.training_data, split))
    set_description(model, description)
    remember_weights(model, description)
    if folder:
        with new_model_folder(folder):
            write_model(folder, model, description)
    return model
