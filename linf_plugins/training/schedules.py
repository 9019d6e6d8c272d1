"""What changes over a run, as pure functions of how far it has come."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from timm.scheduler import create_scheduler_v2
from torch.optim import Optimizer

from ..ops import fast_order
from ..utils.errors import UsageError
from .optimizers import OptimizerConfig


@dataclass(frozen=True)
class Tightening:
    """Three phases: the first relaxation, an exponential approach to the last, and the exact network."""

    relaxed_fraction: float
    exact_fraction: float

    def is_exact(self, progress: float) -> bool:
        return progress >= 1 - self.exact_fraction

    def elapsed(self, progress: float) -> float:
        """The share of the middle phase that has passed."""
        if self.is_exact(progress) or progress <= self.relaxed_fraction:
            return float(self.is_exact(progress))
        return (progress - self.relaxed_fraction) / (1 - self.relaxed_fraction - self.exact_fraction)

    def between(self, start: float, end: float, progress: float) -> float:
        return start * (end / start) ** self.elapsed(progress)

    def temperature(self, start: float, end: float, share: float, progress: float) -> float | None:
        """It rises over the first `share` of the middle phase. After that there is none."""
        elapsed = self.elapsed(progress) / share
        return start * (end / start) ** elapsed if elapsed < 1 else None

    def p(self, start: float, end: float, progress: float, device: torch.device) -> float:
        """Rounded to a p at which the device's kernels are fast."""
        return math.inf if self.is_exact(progress) else fast_order(self.between(start, end, progress), device)


def warm_up(fraction: float, progress: float) -> float:
    return min(1.0, progress / fraction) if fraction else 1.0


def rise_and_fall(warmup: float, cooldown: float, progress: float) -> float:
    """From 0 up to 1 over the first share of the run, and down to 0 over the last."""
    return max(0.0, min(warm_up(warmup, progress), warm_up(cooldown, 1 - progress)))


def learning_rates(
    optimizer: Optimizer, config: OptimizerConfig, epochs: int, steps_per_epoch: int
) -> Callable[[int], None]:
    """A function that sets the learning rates for a step: the warm-up, the hold, and then timm's scheduler."""
    steps = epochs * steps_per_epoch
    hold = int(config.lr_hold * steps)
    warmup = round(
        config.warmup_fraction * steps if config.warmup_epochs is None else config.warmup_epochs * steps_per_epoch
    )
    if config.sched == "rsqrt" and not warmup:
        raise UsageError("--sched rsqrt takes its time scale from the warm-up; give --warmup-epochs")
    decay = config.decay_epochs or (0.2 if config.sched in ("wsd", "rsqrt") else 90)
    scheduler, _ = create_scheduler_v2(
        optimizer,
        "constant" if config.sched == "none" else config.sched,
        num_epochs=steps - hold,  # each of timm's epochs is one update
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
