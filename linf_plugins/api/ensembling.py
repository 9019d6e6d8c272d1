"""`ensemble`."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import UsageError, refusals_of
from ..evaluation import Subject
from ..models.family import family_of
from ..runs import Record, create_model
from ..runs.saved_model import timm_config, write_model
from .evaluation_settings import Loading
from .subjects import Model, loaded


def _recipe(subject: Subject) -> dict[str, Any]:
    """How `create_model` builds the member again."""
    with tempfile.TemporaryDirectory() as scratch:
        config = timm_config(subject.model, subject.config, Path(scratch)) if family_of(subject.model) else None
    if not config:
        raise UsageError(
            f"{subject.name} is not a timm model of a certifiable family; "
            "for networks of your own, use linf_plugins.layers.Ensemble"
        )
    return {"architecture": config["architecture"], **config.get("model_args", {})}


def _check_alike(first: Subject, other: Subject) -> None:
    facts = {
        "inputs": lambda subject: (tuple(subject.config["input_size"]), subject.record.domain),
        "numbers of classes": lambda subject: subject.num_classes,
    }
    if first.label_names and other.label_names:
        facts["classes"] = lambda subject: list(subject.label_names)
    for name, fact in facts.items():
        if fact(first) != fact(other):
            raise UsageError(f"{first.name} and {other.name} have different {name}: {fact(first)} and {fact(other)}")


@torch.no_grad()
def _copy(subject: Subject, member: nn.Module) -> None:
    refusal = f"{subject.name} has been changed since it was built, so timm cannot build it again"
    with refusals_of(refusal):
        member.load_state_dict(subject.model.state_dict())
    if str(member) != str(subject.model):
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
    with loaded(models, [None] * len(models), None, Loading(device="cpu")) as opened:
        first, *others = subjects = opened.subjects
        recipes = [_recipe(subject) for subject in subjects]
        for other in others:
            _check_alike(first, other)
        size = first.config["input_size"]
        shape = {"in_chans": size[0], "img_size": list(size[1:])} if len(size) == 3 else {}
        model = create_model("linf_ensemble", members=recipes, num_classes=first.num_classes, **shape).eval()
        for subject, member in zip(subjects, model.members, strict=True):
            _copy(subject, member)
    names = next((subject.label_names for subject in subjects if subject.label_names), None)
    eps = first.eps if all(other.eps == first.eps for other in others) else None
    model.made_for = Record(eps=eps, domain=first.record.domain)
    model.pretrained_cfg = {**model.pretrained_cfg, **(first.config if shape else {}), "label_names": names}
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        write_model(folder, model, first.config, names, model.made_for)
    return model
