"""A run's data: opening it, checking it, and fitting the settings to it."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from ..data import Shard, Source, Split, describe_images, eval_batches
from ..data.in_python import count_labels, within
from ..data.loaders import check_labels
from ..data.sources import DEFAULT_HOLDOUT, divide, fixed_subset, numbered_alike
from ..errors import UsageError
from ..runs.record import is_stand_in
from .defaults import family_behind
from .display import Callback
from .settings import Settings

_MOST_MEANS = 1024
"""Rows with more features share one mean, so that `args.yaml` stays small."""


@dataclass(frozen=True)
class Given:
    """What a caller holds in Python, in place of names in the settings."""

    model: nn.Module | None = None
    train: Split | None = None
    held_out: Split | None = None
    callback: Callback | None = None

    def check(self, settings: Settings) -> None:
        """A run that began with objects goes on only with them."""
        names = settings.model, settings.dataset, settings.val_data_dir
        for name, thing in zip(names, (self.model, self.train, self.held_out), strict=True):
            if is_stand_in(name) and thing is None:
                raise UsageError(
                    f"the run was given {name} in Python; pass it again, to linf_plugins.train(resume=...)"
                )


def _open(settings: Settings, given: Given) -> tuple[Split, Split]:
    val_data_dir = None if given.held_out else settings.val_data_dir
    source = Source(
        settings.data_dir,
        settings.dataset,
        settings.dataset_download,
        settings.holdout,
        val_data_dir,
        settings.class_map,
    )
    stream = {"batch_size": settings.batch_size, "seed": settings.seed}
    if given.train is None and given.held_out is None:
        return source.for_training(
            settings.train_split, settings.val_split, samples=settings.train_num_samples, **stream
        )
    train = given.train or source.training_images(
        settings.train_split, num_samples=settings.train_num_samples, **stream
    )
    if given.train and not train.num_classes:
        train = replace(train, num_classes=count_labels(train))
    if settings.holdout or not (given.held_out or val_data_dir):
        return divide(train, settings.holdout or DEFAULT_HOLDOUT)
    return train, numbered_alike(given.held_out or source.elsewhere().held_out_images(settings.val_split), train)


def open_data(settings: Settings, given: Given) -> tuple[Split, Split]:
    """The training images and the held-out ones."""
    train, held_out = (within(split, settings.domain) for split in _open(settings, given))
    return fixed_subset(train, settings.train_subset) if settings.train_subset else train, held_out


def check_held_out(split: Split, config: dict[str, Any], settings: Settings, shard: Shard) -> None:
    """Read all of it now, so that a bad file or label is found before training, and not after."""
    for _, labels in eval_batches(split, config, settings.batch_size, workers=settings.workers, shard=shard):
        check_labels(labels, settings.num_classes or 0, split)


def _channels_last(example: Any, channels: int) -> np.ndarray:
    """(positions, channels). The features of a row are its channels."""
    if isinstance(example, Tensor):
        values = example.double().numpy().reshape(len(example), -1).T
        return values if len(example) == channels else values.mean(1, keepdims=True)
    return np.asarray(example.convert("L" if channels == 1 else "RGB")).reshape(-1, 1 if channels == 1 else 3) / 255


def _statistics(split: Split, channels: int) -> tuple[list[float], list[float]]:
    """A mean for each channel, and one std for all, so that the ℓ∞ ball keeps its shape."""
    examples = (_channels_last(example, channels) for example in split.examples(1024))
    mean, square = np.mean([(values.mean(0), (values**2).mean(0)) for values in examples], 0)
    spread = float(np.sqrt(np.abs(square - mean**2).mean()))
    if len(mean) > _MOST_MEANS:
        mean = mean.mean(keepdims=True)
    return mean.round(4).tolist(), [max(0.01, round(spread, 4))]


def _with_batch_size(settings: Settings, train: Split, shard: Shard) -> Settings:
    if train.streamed and not len(train):
        raise UsageError("the streamed dataset does not say how long it is; give --train-num-samples")
    fitting = len(train) // (settings.grad_accum_steps * (1 if train.streamed else shard.world_size))
    batch_size = min(settings.batch_size, fitting - fitting % 2)
    if not batch_size:
        raise UsageError(f"{len(train)} training image(s) are too few for one update")
    return replace(settings, batch_size=batch_size)


def with_classes(settings: Settings, train: Split, classes: int | None) -> Settings:
    if not classes:
        raise UsageError("the dataset does not say how many classes it has; give --num-classes")
    if not isinstance(classes, int) or classes < max(2, train.num_classes or 0):
        raise UsageError(
            f"the data has {train.num_classes} class(es), and the model {classes}: it needs one for each, "
            "and two at least"
        )
    return replace(settings, num_classes=classes)


def _with_input(settings: Settings, train: Split) -> Settings:
    """A family's model takes its input's shape and normalisation from the data."""
    kwargs, size = settings.model_kwargs or {}, settings.input_size
    channels, *sides = size or describe_images(train)
    if not sides:
        settings = replace(settings, model_kwargs={**kwargs, "in_features": channels})
    elif not size:
        side = settings.img_size or kwargs.get("img_size") or sides
        channels = settings.in_chans or kwargs.get("in_chans") or channels
        settings = replace(settings, input_size=[channels, *(side if isinstance(side, list) else (side, side))])
    if settings.mean and settings.std:
        return settings
    mean, std = _statistics(train, channels)
    return replace(settings, mean=settings.mean or mean, std=settings.std or std)


def fit_to_data(settings: Settings, train: Split, shard: Shard) -> Settings:
    """Fill in what the flags leave to the data. A module that is built already has its classes and its input."""
    settings = _with_batch_size(settings, train, shard)
    if is_stand_in(settings.model):
        return settings
    classes = settings.num_classes or (settings.model_kwargs or {}).get("num_classes") or train.num_classes
    settings = with_classes(settings, train, classes)
    if not family_behind(settings.model) or settings.pretrained or settings.model.startswith("local-dir:"):
        return settings
    return _with_input(settings, train)
