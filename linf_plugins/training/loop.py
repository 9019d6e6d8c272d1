"""The one training loop."""

import copy
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any

import torch
from timm.utils import distribute_bn, unwrap_model
from torch import Tensor, distributed

from ..data import Shard, Source, eval_batches
from ..errors import UsageError
from ..evaluation import Protocol, evaluate
from ..layers import recompute_means
from ..models import ChainNet, with_normalization
from ..runs import Run
from . import assembly
from .display import Display
from .schedules import learning_rates
from .settings import Settings

_MEAN_IMAGES = 4096
"""Training images that the running means are recomputed from."""


@dataclass
class _Record:
    """All that a checkpoint holds besides tensors. Every schedule and every random draw follows from the step."""

    step: int = 0
    history: list[dict[str, float]] = field(default_factory=list)
    epoch_loss: float = 0.0
    epoch_seconds: float = 0.0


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


class Trainer:
    """Creating one checks the settings against the data and the model, and writes nothing."""

    def __init__(
        self, settings: Settings, device: torch.device, shard: Shard, checkpoint: dict[str, Any] | None = None
    ) -> None:
        source = Source(settings.data_dir, settings.dataset, settings.dataset_download, settings.holdout)
        train, self.held_out = source.for_training(
            settings.train_split, settings.val_split, settings.batch_size, settings.seed, settings.train_num_samples
        )
        self.settings = settings = assembly.fit_to_data(settings, train, shard)
        self.protocol = Protocol(
            settings.eps, [name for name in settings.attacks or () if name != "none"], seed=settings.seed
        )
        self.device, self.shard, self.names = device, shard, train.names
        model = assembly.build_model(settings, load_weights=checkpoint is None)
        self.protocol.check(model)
        self.config = assembly.data_config(model, settings)
        self.stepper = assembly.build_stepper(model, settings, self.config, device, shard)
        self.loader = assembly.build_loader(settings, train, self.config, device, shard)
        self.mixup = assembly.build_mixup(settings)
        self.steps_per_epoch = len(self.loader) // settings.grad_accum_steps
        self.steps = self.steps_per_epoch * settings.epochs
        self.set_learning_rates = learning_rates(
            self.stepper.optimizer, settings, settings.epochs, self.steps_per_epoch
        )
        self.record = _Record()
        if checkpoint:
            if checkpoint["steps"] != self.steps:
                raise UsageError(
                    f"the run had {checkpoint['steps']} steps, and would now have {self.steps}: "
                    "the data or the number of processes has changed"
                )
            self.stepper.load_state_dict(checkpoint)
            self.record = _Record(**checkpoint["record"])

    def fit(self, run: Run, display: Display) -> None:
        with _deferred_interrupts() as stop, display.progress(self.steps, self.record.step) as advance:
            for epoch in range(self.record.step // self.steps_per_epoch, self.settings.epochs):
                done = self.record.step % self.steps_per_epoch
                batches = self._batches(epoch, done * self.settings.grad_accum_steps)
                for step in range(done + 1, self.steps_per_epoch + 1):
                    logged, stopping = self._step(islice(batches, self.settings.grad_accum_steps), stop)
                    advance(epoch + 1, logged)
                    interval = self.settings.recovery_interval
                    if step == self.steps_per_epoch:
                        display.epoch(self._end_epoch(epoch + 1, logged), self.settings.epochs)
                    if stopping or step == self.steps_per_epoch or (interval and self.record.step % interval == 0):
                        self._save(run)
                    if stopping:
                        raise KeyboardInterrupt

    def _batches(self, epoch: int, start: int) -> Iterator[tuple[Tensor, Tensor]]:
        for images, labels in self.loader.epoch(epoch, start):
            images, target = self.mixup(images, labels) if self.mixup else (images, labels)
            yield (
                images.contiguous(memory_format=torch.channels_last) if self.settings.channels_last else images,
                target,
            )

    def _step(self, batches: Iterator[tuple[Tensor, Tensor]], stop: threading.Event) -> tuple[dict[str, float], bool]:
        record, start = self.record, time.perf_counter()
        self.set_learning_rates(record.step)
        logged = self.stepper.task.before_step(record.step / self.steps)
        loss = self.stepper.backward(batches)
        shared = torch.stack([loss / self.shard.world_size, loss.new_tensor(stop.is_set())])
        if self.shard.world_size > 1:  # all must stop at the same step
            distributed.all_reduce(shared)
        mean_loss, stopping = shared.tolist()
        if not math.isfinite(mean_loss):
            raise FloatingPointError(
                f"the loss is {mean_loss} at step {record.step + 1}, so training has stopped; try a lower --lr"
            )
        self.stepper.update(record.step)
        record.step += 1
        record.epoch_loss += mean_loss
        record.epoch_seconds += time.perf_counter() - start
        return {"lr": self.stepper.lr, **logged}, bool(stopping)

    def _end_epoch(self, epoch: int, logged: dict[str, float]) -> dict[str, float]:
        record, task = self.record, self.stepper.task
        if self.shard.world_size > 1:
            for module in filter(None, (task.model, task.get_trainable_module(ema=True))):
                distribute_bn(module, self.shard.world_size, reduce=True)
        task.after_epoch()
        row = {
            "epoch": epoch,
            "train_loss": record.epoch_loss / self.steps_per_epoch,
            **logged,
            "seconds": record.epoch_seconds,
        }
        if epoch % self.settings.val_interval == 0 or epoch == self.settings.epochs:
            results = self.evaluate(self.exact_model(), Protocol(self.settings.eps))
            row |= {f"eval_{name}": results[name] for name in ("clean", "certified") if name in results}
        record.history.append(row)
        record.epoch_loss = record.epoch_seconds = 0.0
        return row

    def _save(self, run: Run) -> None:
        if self.shard.rank == 0:
            run.write_checkpoint({**self.stepper.state_dict(), "steps": self.steps, "record": asdict(self.record)})
            run.write_summary(self.record.history)

    def exact_model(self) -> Any:
        """A copy of the weights to be kept, in evaluation mode, with running means that belong to p = ∞."""
        task = self.stepper.task
        model = copy.deepcopy(unwrap_model(task.get_trainable_module(ema=task.has_ema())))
        count = math.ceil(_MEAN_IMAGES / (self.settings.batch_size * self.shard.world_size))
        recompute_means(model, (images for images, _ in islice(self.loader.epoch(self.settings.epochs), count)))
        return model.to(memory_format=torch.contiguous_format)

    def evaluate(self, model: Any, protocol: Protocol) -> dict[str, Any]:
        if not isinstance(model, ChainNet):
            model = with_normalization(model, self.config["mean"], self.config["std"])
        size = self.settings.validation_batch_size or self.settings.batch_size
        batches = eval_batches(
            self.held_out, self.config, size, device=self.device, workers=self.settings.workers, shard=self.shard
        )
        outcomes = evaluate(model, batches, protocol)
        return {"eps": protocol.eps, **outcomes.results(self.device)}
