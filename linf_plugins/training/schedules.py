"""Schedules, as pure functions of `progress`: the fraction of the run that is done."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from timm.scheduler import create_scheduler_v2
from torch.optim import Optimizer

from ..utils.errors import UsageError
from .optimizers import OptimizerConfig


@dataclass(frozen=True)
class Tightening:
    """The three phases of a relaxation: constant, tightening exponentially, and exact.

    Args:
        relaxed_fraction: The fraction of the run in the first phase.
        exact_fraction: The fraction of the run in the last phase.
    """

    relaxed_fraction: float
    exact_fraction: float

    def is_exact(self, progress: float) -> bool:
        return progress >= 1 - self.exact_fraction

    def elapsed(self, progress: float) -> float:
        """Return the fraction of the middle phase that has passed."""
        if self.is_exact(progress):
            return 1.0
        if progress <= self.relaxed_fraction:
            return 0.0
        return (progress - self.relaxed_fraction) / (1 - self.relaxed_fraction - self.exact_fraction)

    def between(self, start: float, end: float, progress: float) -> float:
        """Interpolate geometrically from `start` to `end` over the middle phase."""
        return start * (end / start) ** self.elapsed(progress)

    def temperature(self, start: float, end: float, fraction: float, progress: float) -> float | None:
        """Return the log-sum-exp temperature over the first `fraction` of the middle phase, and None after that."""
        elapsed = self.elapsed(progress) / fraction
        return start * (end / start) ** elapsed if elapsed < 1 else None

    def p(self, start: float, end: float, progress: float) -> float:
        """Return the order of the ℓp norm, rounded because the kernels are fastest at whole numbers."""
        return math.inf if self.is_exact(progress) else float(round(self.between(start, end, progress)))


def warm_up(fraction: float, progress: float) -> float:
    """Return a factor that rises linearly from 0 to 1 over the first `fraction` of the run."""
    return min(1.0, progress / fraction) if fraction else 1.0


def rise_and_fall(warmup: float, cooldown: float, progress: float) -> float:
    """Return a factor that rises to 1 over the first `warmup` of the run, and falls to 0 over the last `cooldown`."""
    return max(0.0, min(warm_up(warmup, progress), warm_up(cooldown, 1 - progress)))


def learning_rates(
    optimizer: Optimizer, config: OptimizerConfig, epochs: int, steps_per_epoch: int
) -> Callable[[int], None]:
    """Return a function that sets the learning rates for a step: a warm-up, a hold, and then timm's scheduler."""
    steps = epochs * steps_per_epoch
    hold = int(config.lr_hold * steps)
    if config.warmup_epochs is None:
        warmup = round(config.warmup_fraction * steps)
    else:
        warmup = round(config.warmup_epochs * steps_per_epoch)
    if config.sched == "rsqrt" and not warmup:
        raise UsageError("--sched rsqrt takes its time scale from the warm-up; add --warmup-epochs")
    decay = config.decay_epochs or (0.2 if config.sched in ("wsd", "rsqrt") else 90)
    scheduler, _ = create_scheduler_v2(
        optimizer,
        "constant" if config.sched == "none" else config.sched,
        num_epochs=steps - hold,  # timm's scheduler counts epochs, but is stepped once per update here.
        warmup_epochs=0 if config.sched == "none" else warmup,
        warmup_lr=config.warmup_lr,
        min_lr=config.min_lr,
        decay_epochs=decay if decay < 1 and config.sched != "step" else decay * steps_per_epoch,
        decay_milestones=[int(epoch * steps_per_epoch) - hold for epoch in config.decay_milestones or (90, 180, 270)],
        decay_rate=config.decay_rate,
        noise=config.lr_noise,  # type: ignore[arg-type]
        noise_pct=config.lr_noise_pct,
        noise_std=config.lr_noise_std,
    )
    return lambda step: scheduler.step(max(min(step, warmup), step - hold))
