"""The one training loop. It never asks which method it is running."""

import copy
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, count, islice
from statistics import median_low
from typing import Any

import numpy as np
import torch
from timm.utils import distribute_bn
from torch import distributed

from ..certification import is_certifiable
from ..data import Batch, Shard, Split
from ..evaluation import EvalConfig, Evaluator
from ..layers import MeanShift, recompute_means
from ..loading import LoadedModel
from ..models.discrete_vit import check_encoder
from ..runs import Run
from ..runs.saved_model import config_for
from ..utils.errors import UsageError
from ..utils.modules import eval_mode
from . import preparation
from .best_epochs import BestEpochs, loss_and_top5
from .distributed import fast_arithmetic
from .logging import Logger, check_installed
from .methods import ClassificationConfig
from .presets import Settings
from .schedules import learning_rates

_MEAN_IMAGES = 4096
"""Training images that the running means are recomputed from."""
PHASES = 10
"""A step's cost is measured in so many equal parts of a run."""
_MIN_REHEARSED = 500
"""A run of fewer steps is over before a rehearsal would pay."""


@dataclass
class _Progress:
    """All that a checkpoint holds besides tensors. Every schedule and every random draw follows from the step."""

    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    epoch_loss: float = 0.0
    epoch_seconds: float = 0.0
    epoch_measures: dict[str, float] = field(default_factory=dict)


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event, so that the step can end and be saved.

    The second acts as usual.
    """
    stop = threading.Event()
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.getsignal(number) for number in numbers}

    def defer(number: int, _: Any) -> None:
        stop.set()
        signal.signal(number, previous[signal.Signals(number)])

    for number in numbers:
        signal.signal(number, defer)
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class TimeLeft:
    """The time so far, scaled by what the steps to come cost beside those that are done."""

    def __init__(self, costs: list[float], steps: int, first_step: int) -> None:
        self.ends, self.totals = np.linspace(0, steps, len(costs) + 1), np.cumsum([0, *costs])
        self.first_step, self.start = first_step, time.perf_counter()

    def at(self, step: int) -> float:
        before, now = np.interp([self.first_step, step], self.ends, self.totals)
        return float((time.perf_counter() - self.start) * (self.totals[-1] - now) / (now - before))


class Trainer:
    """Creating one checks the settings against the data and the model, and writes nothing."""

    def __init__(
        self,
        settings: Settings,
        loaded: LoadedModel,
        train: Split,
        held_out: Split,
        shard: Shard,
        checkpoint: Any = None,
    ) -> None:
        config, self.loaded, self.shard = settings.config, loaded, shard
        check_installed(config)
        self.train_split = train
        self.loader = preparation.build_loader(config, loaded, train, shard)
        self.steps_per_epoch = len(self.loader) // config.grad_accum_steps
        self.steps = self.steps_per_epoch * config.total_epochs
        self.stepper = preparation.build_stepper(settings, loaded, self.steps, shard.world_size)
        preparation.reject_unused_flags(settings, loaded, self.stepper.task.settled)
        self.stepper.task.check_loop(settings.typed, config.batch_size * shard.world_size)
        self.settings, self.config = settings.changed(**self.stepper.task.settled), config
        self.labels = ClassificationConfig.from_mapping(settings.of_method)
        self.mixup = self.labels.create_mixup(loaded.num_classes, config.batch_size)
        self.set_learning_rates = learning_rates(self.stepper.optimizer, config, config.epochs, self.steps_per_epoch)
        self.progress, self.has_final_weights = _Progress(), False
        if checkpoint:
            self._restore(checkpoint)
        check_encoder(loaded.model)

        how = EvalConfig(attacks=config.attacks, workers=config.workers, batch_size=config.validation_batch_size)
        self.evaluator = Evaluator(how, held_out, shard)
        self.validator = self.evaluator.changed(batch_size=how.batch_size or config.batch_size)
        self.best_epochs = BestEpochs.of(settings, held_out, certifies=self._check_evaluation())
        self.saved_config = config_for(loaded.model, loaded.description)

    def _check_evaluation(self) -> bool:
        """Find a bad attack, file or label before training, and not after. Returns whether there will be proofs."""
        with eval_mode(self.loaded.model):
            pair = self.validator.pair(replace(self.loaded))
            self.evaluator.judge(pair, self.config.eps)
            batches = [images for n, (images, _) in enumerate(pair.batches()) if n == 0]
            self.validator.without_attacks().judge(pair, None).inspect(next(iter(batches), None), self.shard)
            return not pair.loaded.why_not_certifiable and self.config.eps is not None

    def _restore(self, checkpoint: dict[str, Any]) -> None:
        if checkpoint["steps"] != self.steps:
            raise UsageError(
                f"the run had {checkpoint['steps']} steps, and would now have {self.steps}: "
                "the data or the number of processes has changed"
            )
        self.stepper.load_state_dict(checkpoint)
        self.progress, self.has_final_weights = _Progress(**checkpoint["record"]), "has_final_weights" in checkpoint

    def fit(self, run: Run, logger: Logger) -> Any:
        """Train to the end, and return the bare model that the run keeps."""
        config, progress = self.config, self.progress
        is_rehearsed = self.stepper.task.has_phases and self.steps - progress.step >= _MIN_REHEARSED
        time_left = TimeLeft(self.rehearse() if is_rehearsed else [1.0], self.steps, progress.step)
        with self.arithmetic(), _deferred_interrupts() as stop, logger.progress(self.steps, progress.step) as advance:
            for epoch in range(progress.step // self.steps_per_epoch, config.total_epochs):
                done = progress.step % self.steps_per_epoch
                batches = self._batches(epoch, done * config.grad_accum_steps)
                for step in range(done + 1, self.steps_per_epoch + 1):
                    loss, schedules, stopping = self._step(batches, stop)
                    advance(epoch + 1, schedules, time_left.at(progress.step))
                    if self._is_due(config.log_interval):
                        logger.update(progress.step, self.steps, {"loss": loss, **schedules})
                    if step == self.steps_per_epoch:
                        row = self._end_epoch(run, epoch + 1, schedules)
                        self._save(run)
                        logger.epoch(row, config.total_epochs, progress.step, time_left.at(progress.step))
                    elif stopping or self._is_due(config.recovery_interval):
                        self._save(run)
                    if stopping:
                        raise KeyboardInterrupt
        final = self.stepper.task.averaged_model() if self.has_final_weights else self.exact_model()
        self.loaded.model.zero_grad()
        for layer in chain(final.modules(), self.loaded.model.modules()):
            if isinstance(layer, MeanShift):
                layer.synchronized = False
        return final.to(memory_format=torch.contiguous_format)

    def arithmetic(self) -> Any:
        return fast_arithmetic(self.loaded.device.type == "cuda" and not is_certifiable(self.loaded.model))

    def _is_due(self, interval: int | None) -> bool:
        return bool(interval and self.progress.step % interval == 0)

    def _batches(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        if self.mixup:
            self.mixup.mixup_enabled = not 0 < self.labels.mixup_off_epoch <= epoch
        for images, labels in self.loader.epoch(epoch, start):
            images, target = self.mixup(images, labels) if self.mixup else (images, labels)
            if self.config.channels_last and images.ndim == 4:
                images = images.contiguous(memory_format=torch.channels_last)
            yield images, target

    def _step(self, batches: Iterator[Batch], stop: threading.Event) -> tuple[float, dict[str, float], bool]:
        """The loss, what the schedules stand at, and whether to stop."""
        progress, stepper, start = self.progress, self.stepper, time.perf_counter()
        self.set_learning_rates(progress.step)
        schedules = stepper.task.before_step(progress.step / self.steps)
        loss = stepper.backward(islice(batches, self.config.grad_accum_steps))
        # Averaged over the processes, so that all stop at the same step. It is a step's only wait for the device.
        values = torch.stack([loss, torch.full_like(loss, stop.is_set()), *stepper.measures.values()])
        if self.shard.world_size > 1:
            distributed.all_reduce(values)
        mean_loss, stopping, *measured = (values / self.shard.world_size).tolist()
        if not math.isfinite(mean_loss):
            raise FloatingPointError(
                f"the loss is {mean_loss} at step {progress.step + 1}, so training has stopped; try a lower --lr"
            )
        stepper.update(progress.step)
        progress.step += 1
        progress.epoch_loss += mean_loss
        for name, value in zip(stepper.measures, measured, strict=True):
            progress.epoch_measures[name] = progress.epoch_measures.get(name, 0.0) + value
        progress.epoch_seconds += time.perf_counter() - start
        return mean_loss, {"lr": stepper.lr, **schedules}, bool(stopping)

    @contextmanager
    def _undone(self) -> Iterator[None]:
        state, progress = copy.deepcopy(self.stepper.state_dict()), self.progress
        self.progress = _Progress()
        try:
            yield
        finally:
            self.stepper.load_state_dict(state)
            self.progress = progress

    def step_seconds(self, phases: int = PHASES, seconds_each: float = 0.0) -> list[float]:
        """What a step takes in each of so many equal parts of the run. It trains, through the schedule in fast motion.

        Each part's first step compiles its kernels, and does not count.
        """
        batches, never = chain.from_iterable(map(self._batches, count())), threading.Event()
        medians = []
        for phase in range(phases):
            times: list[float] = []
            while len(times) < 3 or sum(times[1:]) < seconds_each:
                self.progress.step, start = int((phase + 0.5) / phases * self.steps), time.perf_counter()
                self._step(batches, never)
                times.append(time.perf_counter() - start)
            medians.append(median_low(times[1:]))
        return medians

    def rehearse(self) -> list[float]:
        """`step_seconds`, with the run left as it was. So the kernels are compiled before the clock starts."""
        with self._undone():
            return self.step_seconds()

    def _end_epoch(self, run: Run, epoch: int, schedules: dict[str, float]) -> dict[str, float]:
        progress, task = self.progress, self.stepper.task
        if self.shard.world_size > 1:
            for module in (task.model, task.averaged_model()) if task.has_ema() else (task.model,):
                distribute_bn(module, self.shard.world_size, reduce=True)
        task.after_epoch()
        means = {"loss": progress.epoch_loss, **progress.epoch_measures}
        row = {"epoch": epoch, **{f"train_{name}": total / self.steps_per_epoch for name, total in means.items()}}
        progress.history.append(row := row | schedules | {"seconds": progress.epoch_seconds})
        progress.epoch_loss, progress.epoch_seconds, progress.epoch_measures = 0.0, 0.0, {}
        is_last = epoch == self.config.total_epochs
        if is_last or epoch % self.config.val_interval == 0:
            exact = self.exact_model()
            row.update(self.validate(exact, self.validator))
            if self.shard.rank == 0:
                state = {"arch": self.config.model, "config": self.saved_config, "state_dict": exact.state_dict()}
                self.best_epochs.keep(run, state, progress.history)
            if is_last:
                task.averaged_model().load_state_dict(exact.state_dict())
                self.has_final_weights = True
        return row

    def validate(self, network: Any, validator: Evaluator) -> dict[str, float]:
        pair, plain = validator.pair(replace(self.loaded, model=network)), validator.without_attacks()
        scores = plain.verdicts(pair, plain.judge(pair, self.config.eps)).percentages()
        if self.best_epochs.metric in ("loss", "top5"):
            scores |= loss_and_top5(pair)
        return {f"eval_{name}": scores[name] for name in ("clean", "certified", "loss", "top5") if name in scores}

    def _save(self, run: Run) -> None:
        if self.shard.rank == 0:
            state = {**self.stepper.state_dict(), "config": self.saved_config, "steps": self.steps}
            final = {"has_final_weights": True} if self.has_final_weights else {}
            run.write_checkpoint({**state, "record": asdict(self.progress), **final})
            run.write_summary(self.progress.history)

    def exact_model(self) -> Any:
        """A copy of the weights to be kept, in evaluation mode, with running means that belong to p = ∞."""
        exact = replace(self.loaded, model=copy.deepcopy(self.stepper.task.averaged_model()))
        batches = math.ceil(_MEAN_IMAGES / (self.config.batch_size * self.shard.world_size))
        recompute_means(
            exact.on_pixels, (images for images, _ in islice(self.loader.epoch(self.config.total_epochs), batches))
        )
        return exact.model.to(memory_format=torch.contiguous_format)
