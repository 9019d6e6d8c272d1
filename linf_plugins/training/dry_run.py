"""`--dry-run`: what a run would do, and how long it would take on this device."""

import io
import math
import time
from collections.abc import Callable
from statistics import fmean
from typing import Any

import torch

from ..utils.system import duration
from .trainer import PHASES, Trainer

_SECONDS_OF_STEPS = 20
_IMAGES = 512
_ROLES = {"holdout": "held out from those", "test": "of its test set", "val": "of its validation set"}


def describe_run(trainer: Trainer) -> dict[str, str]:
    """The model, the data and the schedule, a line each."""
    config, loaded, held_out = trainer.config, trainer.loaded, trainer.evaluator.data
    parameters = sum(weight.numel() for weight in loaded.model.parameters())
    size = " × ".join(map(str, loaded.description.input_size or ()))
    examples = f"{len(trainer.loader.split):,} {'images' if loaded.description.takes_images else 'rows'} of {size}"
    role = _ROLES.get(held_out.role, f"of {held_out.dataset}")
    length = f"{config.total_epochs:,} epochs of {trainer.steps_per_epoch:,} updates, batch {config.batch_size}"
    method = [str(config.method)] + [
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in trainer.stepper.task.settled.items()
    ]
    radius = "" if config.eps is None else f"; ε = {config.eps:.4g}"
    return {
        "model": f"{config.model or loaded.name}, {parameters:,} parameters, on {loaded.device}",
        "data": f"{loaded.description.dataset}, {examples}; evaluated on {len(held_out):,} {role}",
        "schedule": f"{length}, {config.opt} at {config.lr:.3g}; {', '.join(method)}{radius}",
    }


def _seconds(work: Callable[[], Any]) -> float:
    """Of its second call, since the first may compile."""
    work()
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _seconds_between_epochs(trainer: Trainer) -> float:
    """Of all the validations and checkpoints. A validation is timed on some of the images."""
    config, exact, images = trainer.config, trainer.exact_model(), len(trainer.evaluator.data)
    validator = trainer.validator.changed(limit=_IMAGES)
    scale, validations = max(1, images / _IMAGES), math.ceil(config.total_epochs / config.val_interval)
    validation = _seconds(trainer.exact_model) + scale * _seconds(lambda: trainer.validate(exact, validator))
    checkpoint = _seconds(lambda: torch.save(trainer.stepper.state_dict(), io.BytesIO()))
    return validations * validation + config.total_epochs * checkpoint


def dry_run(trainer: Trainer) -> dict[str, Any]:
    """It trains the model for some steps, so that model is of no further use."""
    phases = PHASES if trainer.stepper.task.has_phases else 1
    with trainer.arithmetic():
        seconds = trainer.steps * fmean(trainer.step_seconds(phases, _SECONDS_OF_STEPS / phases))
        seconds += _seconds_between_epochs(trainer)
    estimate = f"about {duration(seconds)}, and then the attacks of the final evaluation"
    return {**describe_run(trainer), "time": estimate, "seconds": seconds, "settings": trainer.settings.as_dict()}
