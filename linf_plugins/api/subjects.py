"""From a call's models and data to subjects and suites."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ..data import Source, Split, corruptions
from ..data.in_python import as_split
from ..errors import UsageError
from ..evaluation import Protocol, Subject, Suite, load_subject
from ..layers.borrowing import device_of, kept_modes
from ..models.normalized import normalizes_input
from ..options import spelled
from ..training.processes import choose_device
from .evaluation_settings import Loading, Measuring

if TYPE_CHECKING:
    from ..analysis import Sample

Model = str | os.PathLike | nn.Module
_PARALLEL = nn.parallel.DistributedDataParallel | nn.DataParallel
_FIGURE_IMAGES = 1000
_LARGE_FIGURE_IMAGES = 64


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def with_data_dir(settings: dict[str, Any], data: Any) -> dict[str, Any]:
    """A path given as the data is `data_dir`."""
    if data is not None and (settings.get("data_dir") or (settings.get("dataset") and not is_path(data))):
        raise UsageError("the data was given twice: as an argument, and as data_dir or dataset")
    return {**settings, "data_dir": data} if is_path(data) else settings


@dataclass(frozen=True)
class Loaded:
    subjects: list[Subject]
    settings: Loading
    given: Split | None
    """Data that was given in Python."""

    def suite(self, protocol: Protocol) -> Suite:
        names = "data_dir", "dataset", "dataset_download", "class_map", "split", "limit", "batch_size", "workers"
        suite = Suite(protocol, **{name: getattr(self.settings, name) for name in names}, given=self.given)
        if isinstance(self.settings, Measuring):
            return replace(
                suite, corrupt=self.settings.corrupt, severities=tuple(sorted(set(self.settings.severities)))
            )
        return suite


def _any_images(settings: Loading, given: Split | None) -> Split:
    """For a model that does not say what size it takes."""
    if given is not None:
        return given
    if places := corruptions.stored_corruptions(settings.data_dir):
        return next(corruptions.read_stored(places, corruptions.SEVERITIES))[2]
    return Source(settings.data_dir, settings.dataset, settings.dataset_download).for_evaluation(settings.split)


def _warn_of_ignored(settings: Loading, model: Model, subject: Subject) -> None:
    unused = []
    if normalizes_input(subject.bare) and subject.model is subject.bare:
        unused += [(name, "normalises its own input") for name in ("mean", "std")]
    if isinstance(model, nn.Module):
        unused += [(name, "is built already") for name in ("model_kwargs", "num_classes")]
    for name, why in unused:
        if getattr(settings, name):
            warnings.warn(f"{spelled(name)} has no effect on {subject.name}, which {why}", stacklevel=1)


@contextmanager
def _borrowed(model: nn.Module) -> Iterator[None]:
    device = device_of(model)
    with kept_modes(model):
        try:
            yield
        finally:
            model.to(device)


@contextmanager
def loaded(models: Sequence[Model], checkpoints: Sequence[Any], data: Any, settings: Loading) -> Iterator[Loaded]:
    """Inside, every model is in evaluation mode. A module goes back to its own modes and device afterwards."""
    # The values are checked against each model's domain as they are evaluated.
    given = None if data is None or is_path(data) else as_split(data, None, loaders=True)
    sizes = {key: getattr(settings, key) for key in ("input_size", "img_size", "in_chans", "crop_pct", "mean", "std")}
    kwargs = {"num_classes": settings.num_classes, **(settings.model_kwargs or {})}
    images, shape = partial(_any_images, settings, given), None if given is None else given.shape
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        subjects = []
        for model, checkpoint in zip(models, checkpoints, strict=True):
            if isinstance(model, nn.Module):
                stack.enter_context(_borrowed(model))
                device = choose_device(settings.device) if settings.device else device_of(model)
                source: str | nn.Module = model.module if isinstance(model, _PARALLEL) else model
            elif is_path(model):
                device, source = choose_device(settings.device), os.fspath(model)
            else:
                raise UsageError(f"a model is a timm name, a run folder or an nn.Module, not a {type(model).__name__}")
            subject = load_subject(source, device, checkpoint and os.fspath(checkpoint), sizes, images, shape, **kwargs)
            if settings.domain != "own":
                subject = replace(subject, record=replace(subject.record, domain=settings.domain))
            _warn_of_ignored(settings, model, subject)
            subjects.append(subject)
        yield Loaded(subjects, settings, given)


def sample_of(subject: Subject, suite: Suite, limit: int | None = None) -> "Sample":
    """Unless a limit is given, a figure takes 1,000 images at most, or 64 large ones."""
    from ..analysis import Sample

    most = _FIGURE_IMAGES if subject.takes_small_images else _LARGE_FIGURE_IMAGES
    suite = replace(suite, limit=limit or min(suite.limit or most, most))
    model, split = suite.images_for(subject)
    return Sample(subject, model, partial(suite.batches, subject, split))
