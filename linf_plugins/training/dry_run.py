"""Describe what a run will do, and estimate how long it will take on this device."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, count
from statistics import fmean, median_low
from typing import Any

import torch

from ..data import Batch
from ..utils.system import duration
from .distributed import max_over_processes
from .trainer import MEAN_EXAMPLES, CheckpointTimer, Trainer

_PHASES = 6
"""If a step's cost changes during the run, it is measured in this many equal parts of the schedule."""
_STEP_SECONDS = 3.0
"""The time to spend on measuring steps, unless the minimum number of steps takes longer."""
_MIN_SECONDS = 0.25
"""A measurement on part of the data that takes at least this long is extrapolated to all of it."""
_MIN_DISTANCE_ROWS = 64
"""The distance kernels process this many rows at once, so a smaller batch is no faster."""
_MAX_CLASSES_LISTED = 12
_ROLES = {"holdout": "held out from the training data", "test": "from its test set", "val": "from its validation set"}


def _describe_classes(trainer: Trainer) -> str:
    names = list(trainer.loaded.description.label_names or ())
    classes = f"{trainer.loaded.num_classes:,} classes"
    if not names:
        return classes
    if len(names) > _MAX_CLASSES_LISTED:
        names[_MAX_CLASSES_LISTED:] = ["…"]
    return f"{classes} ({', '.join(names)})"


def describe_run(trainer: Trainer) -> dict[str, str]:
    """Return one line each about a run's model, data and schedule."""
    config = trainer.config
    loaded = trainer.loaded
    held_out = trainer.held_out
    parameters = sum(weight.numel() for weight in loaded.model.parameters())

    kind = "images" if loaded.description.takes_images else "rows"
    size = " × ".join(map(str, loaded.description.input_size or ()))
    examples = f"{len(trainer.train_split):,} {kind} of {size} in {_describe_classes(trainer)}"
    role = _ROLES.get(held_out.role, f"from {held_out.dataset}")

    length = f"{config.total_epochs:,} epochs of {trainer.steps_per_epoch:,} updates, batch {config.batch_size}"
    method = [str(config.method)]
    for name, value in trainer.settings.method.summary().items():
        method.append(f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}")
    radius = "" if config.eps is None else f"; ε = {config.eps:.4g}"
    return {
        "model": f"{config.model or loaded.name}, {parameters:,} parameters, on {loaded.device}",
        "data": f"{loaded.description.dataset}, {examples}; evaluated on {len(held_out):,} {role}",
        "schedule": f"{length}, {config.opt} at {config.lr:.3g}; {', '.join(method)}{radius}",
    }


def _time(work: Callable[[], object], device: torch.device) -> float:
    """Return the seconds that `work` takes in the slowest process, so that all processes get the same value."""
    start = time.perf_counter()
    work()
    torch.ones(1, device=device).item()  # Wait for the device to finish.
    return max_over_processes(time.perf_counter() - start, device)


def _extrapolate(work: Callable[[int], object], total: int, first: int, device: torch.device) -> tuple[int, float]:
    """Time `work` on more and more examples. Return the number reached, and the estimated seconds for `total`."""
    size = min(first, total)
    work(size)  # The first call may compile kernels.
    while True:
        seconds = _time(partial(work, size), device)
        if size == total or seconds >= _MIN_SECONDS:
            return size, seconds * total / size
        size = min(4 * size, total)


class _StepTimer:
    """Time real training steps, on only part of each batch if whole batches would take too long."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.device = trainer.loaded.device
        self.batches = chain.from_iterable(map(trainer.batches, count()))
        self.rows = trainer.config.batch_size
        # A GPU's time is not proportional to the batch, and torch.compile would compile again for each size.
        if self.device.type == "cpu" and not trainer.config.torchcompile:
            first = _MIN_DISTANCE_ROWS if trainer.stepper.has_distances else 2
            self.rows, _ = _extrapolate(self._step, self.rows, first, self.device)

    def _shorten(self, rows: int) -> Iterator[Batch]:
        for images, target in self.batches:
            yield images[:rows], target[:rows]

    def _step(self, rows: int) -> None:
        self.trainer.step(self._shorten(rows), threading.Event())

    def seconds_at(self, progress: float, budget: float) -> float:
        """Return the seconds of one whole step at this point of the schedule."""
        trainer = self.trainer
        times: list[float] = []
        while len(times) < 2 or sum(times) < budget:
            trainer.progress.step = int(progress * trainer.steps)
            times.append(_time(lambda: self._step(self.rows), self.device))
        return median_low(times[1:])  # The first step of each phase may compile kernels.


def _training_seconds(trainer: Trainer) -> float:
    """Estimate the total training time from a few steps at evenly spaced points of the schedule."""
    timer = _StepTimer(trainer)
    phases = _PHASES if trainer.stepper.task.has_phases else 1
    seconds = fmean(timer.seconds_at((phase + 0.5) / phases, _STEP_SECONDS / phases) for phase in range(phases))
    if timer.rows < trainer.config.batch_size:
        # The optimiser's time does not grow with the batch.
        fixed = min(seconds, _time(lambda: trainer.stepper.update(trainer.progress.step), timer.device))
        seconds = fixed + (seconds - fixed) * trainer.config.batch_size / timer.rows
    return trainer.steps * seconds


def _validation_seconds(trainer: Trainer) -> float:
    """Estimate the time of one validation, which first recomputes the running means."""
    device = trainer.loaded.device
    first = _MIN_DISTANCE_ROWS if trainer.stepper.has_distances else 8
    joint_batch = trainer.config.batch_size * trainer.shard.world_size
    examples = min(MEAN_EXAMPLES, len(trainer.train_split))
    exact = trainer.exact_model(joint_batch)
    _, means = _extrapolate(trainer.exact_model, examples, joint_batch, device)

    def validate(size: int) -> None:
        trainer.validate(trainer.bind_held_out(exact, size))

    _, scores = _extrapolate(validate, len(trainer.held_out) or first, first, device)
    return means + scores


def dry_run(trainer: Trainer) -> dict[str, Any]:
    """Return a run's description, settings and estimated time. This trains the model briefly, so discard it after."""
    config = trainer.config
    with trainer.arithmetic():
        training = _training_seconds(trainer)
        validation = math.ceil(config.total_epochs / config.val_interval) * _validation_seconds(trainer)
    one_checkpoint = _time(lambda: torch.save(trainer.state_dict(), os.devnull), trainer.loaded.device)
    checkpoints = min(config.total_epochs * one_checkpoint, CheckpointTimer.budget(training + validation))
    seconds = training + validation + checkpoints
    estimate = (
        f"about {duration(seconds)}, including {duration(validation)} of validation and {duration(checkpoints)} of "
        "checkpoints, plus the attacks of the final evaluation"
    )
    return {**describe_run(trainer), "time": estimate, "seconds": seconds, "settings": trainer.settings.as_dict()}
